"""What differs between the NVIDIA chips that the CPU device stands for."""

from dataclasses import dataclass

MULTIPROCESSORS = 4  # few, so that kernels which size their grid by it stay quick
MOST_ARGUMENT_BYTES = 32764

_HOPPER = 90
# From which SM number on: where the arguments start in their constant bank, and a block's KiB of shared memory.
_GENERATIONS = ((120, 0x380, 99), (100, 0x380, 227), (_HOPPER, 0x210, 227), (0, 0x160, 163))


@dataclass(frozen=True)
class Chip:
    number: int

    @property
    def target(self) -> str:
        return f"sm_{self.number}"

    @property
    def has_clusters(self) -> bool:
        return self.number >= _HOPPER

    @property
    def bank_start(self) -> int:
        """An argument is aligned by its place in the bank, not in the buffer."""
        return next(start for first, start, _ in _GENERATIONS if self.number >= first)

    @property
    def max_shared(self) -> int:
        return next(size for first, _, size in _GENERATIONS if self.number >= first) << 10


AMPERE = Chip(80)
CHIPS = {chip.target: chip for chip in (AMPERE, Chip(_HOPPER))}
