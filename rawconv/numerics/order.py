"""The order in which a kernel adds up the products of one output."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv.errors import ProblemError

Terms = NDArray[np.int64]  # each is tap * channels + channel, or ZERO
ZERO = -1  # a product of padding

_SUM_TYPES = ("fp32", "fp16", "bf16")
_CHOICES = {
    "division": ("ceil", "even", "interleaved"),
    "sums": _SUM_TYPES,
    "partials": _SUM_TYPES,
    "total": _SUM_TYPES,
    "cores": ("matrix", "mma", "scalar"),
}
_TF32 = ("even", "away", "truncate", "split")
_LARGEST_COUNT = 1 << 24


@dataclass(frozen=True, kw_only=True, repr=False)
class Order:
    """The default is one chain of matrix instructions over every channel of the first tap, then of the next."""

    channels: int | None = None  # taken through all the taps before the next ones; 1 is the order of NCHW weights
    pad: int | None = None  # zeros fill each tap's channels to a multiple of this; by default, of an instruction
    reversed_taps: bool = False  # from the last tap to the first
    splits: int = 1  # parts that are summed apart, then added from first to last
    step: int = 64  # products in a turn of the main loop; a part is a whole number of turns
    division: str = "ceil"  # parts are equal but for the last, or as "even" as can be, or take turns: "interleaved"
    remainder_first: bool = False  # the turn that is not full comes first, as in CUTLASS 2
    promote: int | None = None  # products after which the chain is added to the total and starts again
    sums: str = "fp32"  # the type of a chain's accumulator
    partials: str = "fp32"  # the type that each part is rounded to
    total: str = "fp32"  # the type in which parts and promoted chains are added
    tf32: str | tuple[str, str] = "even"  # how fp32 operands become tf32, or each of the two
    cores: str = "matrix"  # "mma" where that instruction differs from wgmma; "scalar" for plain multiply-adds
    # For orders that the fields above cannot state: the products in turn, and for each output position where among
    # them the parts after the first begin.
    terms: Terms | None = field(default=None, compare=False)
    cuts: Callable[[NDArray[np.int64]], NDArray[np.int64]] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        for name in ("channels", "pad", "splits", "step", "promote"):
            value = getattr(self, name)
            is_count = isinstance(value, int | np.integer) and 1 <= value <= _LARGEST_COUNT
            if not is_count and (value is not None or name in ("splits", "step")):
                raise ProblemError(f"an order's {name} must be a whole number from 1 to 2^24, got {value!r}")
        wanted = [(name, getattr(self, name), choices) for name, choices in _CHOICES.items()]
        for name, value, choices in (*wanted, *(("tf32", way, _TF32) for way in self.tf32_of_each)):
            if value not in choices:
                raise ProblemError(f"an order's {name} must be one of {', '.join(choices)}; got {value!r}")

    def __repr__(self) -> str:
        changed: dict[str, Any] = {
            each.name: repr(value) if each.compare else "..."
            for each in fields(self)
            if (value := getattr(self, each.name)) is not each.default and (not each.compare or value != each.default)
        }
        return f"Order({', '.join(f'{name}={value}' for name, value in changed.items())})"

    @property
    def tf32_of_each(self) -> tuple[str, str]:
        return self.tf32 if isinstance(self.tf32, tuple) else (self.tf32, self.tf32)

    def sequence(self, taps: int, channels: int, instruction_depth: int) -> Terms:
        """The products in turn."""
        terms = self._forward(taps, channels, instruction_depth)
        if self.reversed_taps:
            return np.where(terms == ZERO, ZERO, (taps - 1 - terms // channels) * channels + terms % channels)
        return terms

    def _forward(self, taps: int, channels: int, instruction_depth: int) -> Terms:
        if self.terms is not None:
            given = np.asarray(self.terms)
            if given.ndim != 1 or not np.array_equal(np.sort(given[given != ZERO]), np.arange(taps * channels)):
                raise ProblemError(f"an order's terms must list each of the {taps * channels} products once")
            return given
        usual_pad = 1 if self.channels == 1 else instruction_depth
        terms = walk(taps, channels, self.channels, self.pad or usual_pad)
        if self.remainder_first:
            real = len(terms) - int(np.argmax(terms[::-1] != ZERO))
            return np.insert(terms[:real], real % self.step, np.full(-real % self.step, ZERO))
        return terms

    def chains(self, terms: Terms, cuts: NDArray[np.int64] | None = None) -> list[list[Terms]]:
        """For each part, its chains of instructions."""
        turns = -(-len(terms) // self.step)
        if cuts is not None:
            parts = np.split(terms, cuts)
        elif self.division == "interleaved":
            owners = np.arange(len(terms)) // self.step % self.splits
            parts = [terms[owners == number] for number in range(min(self.splits, turns))]
        else:
            numbers = range(min(self.splits, turns) + 1)
            each, count = -(-turns // self.splits), numbers[-1]
            edges = [number * each if self.division == "ceil" else turns * number // count for number in numbers]
            parts = [terms[start * self.step : stop * self.step] for start, stop in itertools.pairwise(edges)]
        length = self.promote or len(terms)
        return [[part[start : start + length] for start in range(0, len(part), length)] for part in parts if len(part)]


def walk(taps: int, channels: int, at_once: int | None, pad: int) -> Terms:
    """Blocks of `at_once` channels, each through every tap, with zeros that fill each block to a multiple of `pad`."""
    at_once = min(at_once or channels, channels)
    block, tap, within = np.ogrid[: -(-channels // at_once), :taps, : -(-at_once // pad) * pad]
    channel = block * at_once + within
    terms: Terms = np.where((within < at_once) & (channel < channels), tap * channels + channel, ZERO)
    # The last block may need less padding than the others.
    needed = np.minimum(at_once, channels - block * at_once)
    return np.extract(np.broadcast_to(within < -(-needed // pad) * pad, terms.shape), terms)
