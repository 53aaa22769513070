"""What only the CPU devices can do for a launch: check it thoroughly, and run some of its blocks."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv.cpu.machine import watch
from rawconv.errors import ArgumentError, KernelError, VerificationError
from rawconv.runtime.array import as_device_array
from rawconv.verify.findings import Finding

Blocks = int | Iterable[int | Sequence[int]]


class FaultyKernelError(VerificationError, KernelError):
    """Findings that a plain launch would raise as a KernelError, and a guard as a VerificationError."""


@contextlib.contextmanager
def sanitize(*, waive: str | Iterable[str] = (), check: bool = True) -> Iterator[list[Finding]]:
    """Turn on every check for the launches that this thread makes on CPU devices. A GPU's launches are not seen.

    The list is filled when the block ends. Findings then raise KernelError, unless `check` is false. `waive` lists
    kinds of finding, or source lines such as "kernel.cu:12".
    """
    __tracebackhide__ = True
    findings: list[Finding] = []
    found: list[watch.Found] = []
    with watch.watching(watch.check_waivers(waive), level="thorough", found=found, launched=[]) as watched:
        try:
            yield findings
        finally:
            findings += distinct(found)
    if not watched.launched:
        raise ArgumentError('nothing was checked: sanitize() saw no launch on a CPU device, such as Device("cpu")')
    if check and findings:
        raise FaultyKernelError("\n".join(map(str, findings)))


def distinct(found: Iterable[watch.Found]) -> list[Finding]:
    """A kernel that is launched many times makes the same mistake each time."""
    firsts: dict[Any, Finding] = {}
    for each in found:
        firsts.setdefault(each.key, Finding(each.kind, each.message))
    return list(firsts.values())


class ChosenBlocks:
    """What the launches within `only_blocks` wrote."""

    def __init__(self) -> None:
        self.twins: dict[Any, Any] = {}

    def written(self, array: Any) -> NDArray[np.bool_]:
        """A mask of the array's elements, for `compare(..., where=)`."""
        view = as_device_array(array)
        low, high = view.extent
        marks = self.written_bytes(low, high - low)
        return np.ndarray(view.shape, bool, marks, view.address - low, view.strides).copy()

    def written_bytes(self, address: int, size: int) -> NDArray[np.bool_]:
        for allocation, twin in self.twins.items():
            if 0 <= (start := address - allocation.start) <= allocation.size - size:
                return np.asarray(twin.data[0, start : start + size] != 0)
        return np.zeros(size, bool)


@contextlib.contextmanager
def only_blocks(blocks: Blocks) -> Iterator[ChosenBlocks]:
    """Run only these blocks of each launch that this thread makes on a CPU device. A GPU runs them all.

    A block is its number, with x running fastest, or its coordinates. Negative ones count from the end.
    """
    chosen = ChosenBlocks()
    with watch.watching(blocks=watch.check_blocks(blocks), written=chosen.twins):
        yield chosen
