"""Where bytes become text, and where text is made safe to show."""

import json


def decode(data: bytes) -> str:
    """A file's text, from UTF-8, UTF-16, UTF-32 or a Windows code page, without its byte order mark."""
    if data.isascii() and b"\0" not in data:  # spares the import, and the library's complaint about an empty file
        return data.decode()
    from bs4.dammit import UnicodeDammit  # it goes by what decodes; statistical detectors misread tables of numbers

    return UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252", "latin-1"]).unicode_markup or ""


def from_c(data: bytes | bytearray | None) -> str:
    """A string that a driver, a compiler or an object holds: UTF-8, up to its NUL."""
    return (data or b"").partition(b"\0")[0].decode(errors="replace")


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
