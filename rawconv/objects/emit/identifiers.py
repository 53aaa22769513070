"""Names from a file as identifiers that are safe in generated code."""

import re
from collections.abc import Iterable

_MAX_LENGTH = 80


class Identifiers:
    """Hands out ASCII identifiers, each once, and none that is reserved."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = set(reserved)
        self._repeats: dict[str, int] = {}

    def claim(self, wanted: str, fallback: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted)[:_MAX_LENGTH].strip("_") or fallback
        if stem[0].isdigit():
            stem = f"{fallback}_{stem}"
        name = stem
        while name in self._taken:
            self._repeats[stem] = self._repeats.get(stem, 1) + 1
            name = f"{stem}_{self._repeats[stem]}"
        self._taken.add(name)
        return name
