"""Text from a file, made safe to show."""


def printable(text: str) -> str:
    """The text with control and formatting characters escaped, so that it cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def shortened(text: str, limit: int = 120) -> str:
    """Printable text of at most `limit` characters, with the middle left out if need be."""
    text = printable(text)
    if len(text) <= limit:
        return text
    tail = limit // 3
    return f"{text[: limit - tail - 3]}...{text[-tail:]}"


def counted(count: int, noun: str) -> str:
    number = str(count) if noun == "byte" else f"{count:,}"  # sizes stand beside offsets, and get typed in
    return f"{number} {noun}" if count == 1 else f"{number} {noun}s"
