"""What a caller asks of the emulated launches that it makes, and what they tell it."""

import contextlib
import contextvars
import operator
import os
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rawconv.errors import ArgumentError

KINDS = (
    *("shared-race", "global-race", "async-race", "proxy-fence", "accumulator", "wgmma-fence", "byte-count"),
    *("uninitialised", "shared-overrun", "warp-mask", "divergent-barrier", "exited-block", "missing-waitcnt"),
)

STRAY = "stray-access"  # outside one of `Watch.extents`, though inside its allocation

_SOURCE_LINE = re.compile(r"[^:]+(:[^:]+)?:\d+|PTX line \d+")


class Found(NamedTuple):
    kind: str
    message: str
    key: Hashable  # the same for the same mistake in another launch


@dataclass(frozen=True)
class Watch:
    level: str | None = None  # "none", "quick" or "thorough"; by default the environment decides
    waivers: tuple[str, ...] = ()
    found: list[Found] | None = None  # None: a launch raises its findings
    waived: list[Found] = field(default_factory=list)
    launched: list[str] | None = None  # filled in with the kernels' names
    blocks: tuple[tuple[int, ...], ...] | None = None  # the coordinates of those to run
    written: dict[Any, Any] | None = None  # filled in with what they wrote
    extents: dict[int, int] = field(default_factory=dict)  # the sizes of buffers that are parts of allocations
    seed: int | None = None  # of another order of warps and blocks

    def waives(self, kind: str, places: Iterable[str]) -> bool:
        """`places` describe the instructions that a finding is about."""
        lines = [rf"(^|[(/\\ ]){re.escape(waiver)}(?!\d)" for waiver in self.waivers if waiver not in KINDS]
        return kind in self.waivers or any(re.search(line, place) for line in lines for place in places)


_current: contextvars.ContextVar[Watch | None] = contextvars.ContextVar("watch", default=None)


def current() -> Watch:
    watch = _current.get() or Watch()
    if os.environ.get("RAWCONV_CPU_RACES") == "0":
        return replace(watch, level="none")
    return replace(watch, level=watch.level or ("thorough" if os.environ.get("RAWCONV_CPU_CHECKS") == "1" else "quick"))


@contextlib.contextmanager
def watching(waivers: tuple[str, ...] = (), **changes: Any) -> Iterator[Watch]:
    """Within another, it changes only the given fields, and adds to the waivers."""
    outer = _current.get() or Watch()
    watch = replace(outer, waivers=outer.waivers + waivers, **changes)
    token = _current.set(watch)
    try:
        yield watch
    finally:
        _current.reset(token)


def check_blocks(blocks: Any) -> tuple[tuple[int, ...], ...]:
    try:
        chosen = tuple(
            tuple(map(operator.index, block if isinstance(block, Iterable) else (block,)))
            for block in (blocks if isinstance(blocks, Iterable) else (blocks,))
        )
    except TypeError:
        chosen = ()
    if not chosen or not all(1 <= len(block) <= 3 for block in chosen):
        raise ArgumentError(f"blocks must list numbers or coordinates, such as [0, -1, (2, 5)]; got {blocks!r}")
    return chosen


def check_waivers(waive: str | Iterable[str]) -> tuple[str, ...]:
    waivers = tuple(waive) if isinstance(waive, Iterable) and not isinstance(waive, str) else (waive,)
    for waiver in waivers:
        if not isinstance(waiver, str) or not (waiver in KINDS or _SOURCE_LINE.fullmatch(waiver)):
            raise ArgumentError(
                f'cannot waive {waiver!r}: expected a source line such as "kernel.cu:12" or "PTX line 80", '
                f"or one of the kinds {', '.join(KINDS)}"
            )
    return waivers
