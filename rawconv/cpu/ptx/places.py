"""Say where an instruction is in the user's own source, through inlined calls and real ones."""

import functools
import itertools
import re
import threading

from rawconv.cpu.machine.checks.history import CALLS_SHIFT
from rawconv.cpu.ptx.syntax import Unit
from rawconv.text import printable, shortened

IN_THE_KERNEL = 1 << CALLS_SHIFT  # the calls of a thread that has made none

# The files of the toolkits and of Triton, into which nobody can put a repair.
_LIBRARY = re.compile(
    r"/(nvidia/[^/]+|cuda[-_.\w]*|targets/[^/]+)(/bin/\.\.)?/include/|^/usr/include/|/triton/language/"
    r"|/include/(cutlass|cute|cub|thrust)/|/cooperative_groups[./]|/crt/"
    r"|(^|/)(__nv_\w+|sm_\d+_\w+|mma|(device|math|vector)_\w*functions|cuda_(pipeline|awbarrier|bf16|fp\d)\w*)\.h(pp)?$"
)
_MOST_LIBRARY_LINES = 4  # where a kernel is all a library's
_MOST_CALLS = 3
_LONGEST_SHOWN = 200  # a wgmma lists up to 128 registers


@functools.lru_cache(maxsize=1024)
def _is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file.replace("\\", "/")))


class Places:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._calls: list[tuple[int, ...]] = [(), ()]  # by number: the sites of the user's latest calls
        self._after: dict[tuple[int, int], int] = {}
        self._lock = threading.Lock()

    def after_call(self, calls: int, site: int) -> int:
        """What a thread's calls become when it makes one more."""
        with self._lock:
            if (calls, site) not in self._after:
                sites = self._calls[calls >> CALLS_SHIFT]
                if self._lines(site, own=True):
                    sites = (site, *sites)[:_MOST_CALLS]
                if sites not in self._calls:
                    self._calls.append(sites)
                self._after[calls, site] = self._calls.index(sites, 1) << CALLS_SHIFT
            return self._after[calls, site]

    def describe(self, site: int) -> str:
        calls, site = divmod(site, 1 << CALLS_SHIFT)
        frames = [lines for each in (site, *self._calls[calls]) if (lines := self._lines(each, own=True))]
        frames = frames or [self._lines(site, own=False)[:_MOST_LIBRARY_LINES]]
        source = ", called at ".join(", inlined at ".join(lines) for lines in frames)
        instruction = self._unit.instructions[site]
        text = shortened(str(instruction), _LONGEST_SHOWN)
        return printable(f"PTX line {instruction.line}{f' ({source})' if source else ''}: {text}")

    def _lines(self, site: int, own: bool) -> list[str]:
        files, source = self._unit.files, self._unit.instructions[site].source
        lines = [
            f"{files[file]}:{line}" for file, line in source if file in files and not (own and _is_library(files[file]))
        ]
        if own and not lines and self._unit.is_debug_build:
            return self._calling_line(site)
        return lines

    def _calling_line(self, site: int) -> list[str]:
        """A debug build does not say where it inlined a function, but keeps the order: it is the last line before."""
        files, bodies = self._unit.files, (function.body for function in self._unit.functions.values())
        body = next(body for body in bodies if body and body[0].site <= site <= body[-1].site)
        places = (place for earlier in body[site - body[0].site :: -1] for place in earlier.source)
        own = (f"{files[file]}:{line}" for file, line in places if file in files and not _is_library(files[file]))
        return list(itertools.islice(own, 1))
