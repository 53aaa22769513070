"""A guard's runs on a CPU device: the first has every check, and each later one another order of warps and blocks."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rawconv.cpu.machine import watch
from rawconv.text import counted
from rawconv.verify import emulated
from rawconv.verify.findings import Finding


@dataclass(frozen=True)
class Request:
    waivers: tuple[str, ...] = ()
    blocks: tuple[tuple[int, ...], ...] | None = None


class Runs:
    def __init__(self, request: Request, extents: dict[int, int]) -> None:
        """`extents` has the address and size of each buffer, which lies between canaries in its allocation."""
        self._extents = extents
        self._request = request
        self._found: list[watch.Found] = []
        self._waived: list[watch.Found] = []
        self.chosen = emulated.ChosenBlocks() if request.blocks else None

    @contextlib.contextmanager
    def watch(self, number: int) -> Iterator[None]:
        changes: dict[str, Any] = (
            {"level": "none", "seed": number} if number else {"level": "thorough", "found": self._found}
        )
        if self.chosen:
            changes |= {"blocks": self._request.blocks, "written": None if number else self.chosen.twins}
        with watch.watching(self._request.waivers, waived=self._waived, extents=self._extents, **changes):
            yield

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in emulated.distinct(self._found) if finding.kind != watch.STRAY]

    @property
    def notes(self) -> Iterator[str]:
        if watch.current().level == "none":
            yield "RAWCONV_CPU_RACES=0 turned the CPU device's checks off"
        for stray in emulated.distinct(self._found):  # the canaries judge these
            if stray.kind == watch.STRAY:
                yield ", ".join(stray.message.split("\n  "))
        if waived := emulated.distinct(self._waived):
            yield f"{counted(len(waived), 'finding')} waived: {', '.join(dict.fromkeys(each.kind for each in waived))}"
        if self._request.blocks:
            yield "only the chosen blocks ran, so only what they wrote was judged"
