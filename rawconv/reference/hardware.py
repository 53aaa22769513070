"""Sums as one chip's cores form them, in a stated order."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rawconv.errors import ProblemError
from rawconv.numerics import matrix_cores
from rawconv.numerics.order import ZERO, Order, Terms
from rawconv.numerics.rounding import Array, rounded
from rawconv.numerics.types import FLOATS
from rawconv.problems.fields import quote
from rawconv.reference.sampling import Indices

_TF32_MODES = {"even": "rn", "away": "rna", "truncate": "rz"}
_TF32_INSTRUCTION = 8  # products


@dataclass(frozen=True)
class Hardware:
    chip: str
    order: Order
    unit: matrix_cores.Unit

    @classmethod
    def of(cls, chip: str, order: Order, types: tuple[str, str]) -> "Hardware":
        if order.cores == "scalar":
            wider = max(types, key=lambda name: FLOATS[name].precision).replace("tf32", "fp32")
            return cls(chip, order, matrix_cores.scalar_unit(wider, "fp64" if wider == "fp64" else order.sums))
        if "split" in order.tf32_of_each and types[0] == "fp32":
            types = ("tf32", "tf32")
        sums = "fp64" if types[0] == "fp64" else order.sums
        return cls(chip, order, matrix_cores.unit(chip, *types, sums, "mma" if order.cores == "mma" else None))

    def sum_products(self, rows: Array, weights: Array, positions: Indices) -> Array:
        """rows (groups, positions, depth) times weights (groups, channels, taps, inputs)."""
        groups, channels, taps, inputs = weights.shape
        terms = self.order.sequence(taps, inputs, self.unit.block)
        columns = weights.reshape(groups, channels, -1).swapaxes(1, 2)
        if self.order.cuts is None:
            return self._sum(rows, columns, self.order.chains(terms))
        result = np.empty((groups, len(positions), channels))
        distinct, kinds = np.unique(self.order.cuts(positions), axis=0, return_inverse=True)
        for kind, cuts in enumerate(distinct):
            members = kinds.reshape(-1) == kind
            result[:, members] = self._sum(rows[:, members], columns, self.order.chains(terms, cuts))
        return result

    def _sum(self, rows: Array, columns: Array, parts: list[list[Terms]]) -> Array:
        sums = iter(self.sum_chains(rows, columns, [chain for part in parts for chain in part]))
        return self.combine([[next(sums) for _ in part] for part in parts])

    def sum_chains(self, rows: Array, columns: Array, chains: Sequence[Terms]) -> list[Array]:
        """Each chain's sum from zero, for rows (..., m, depth) and columns (..., depth, n)."""
        dtype = np.float64 if self.unit.a.name == "fp64" else np.float32
        left, right = (_depth_first(side, axis, dtype) for side, axis in ((rows, -1), (columns, -2)))
        ways = self.order.tf32_of_each if self.unit.a.name == "tf32" else None
        if ways and "split" not in ways:
            left, right = (_to_tf32(side, way) for side, way in zip((left, right), ways, strict=True))
        sums: dict[int, Array] = {}
        by_length = sorted(range(len(chains)), key=lambda number: len(chains[number]))
        for _, alike in itertools.groupby(by_length, lambda number: (len(chains[number]) - 1).bit_length()):
            numbers = list(alike)
            terms = np.full((len(numbers), len(chains[numbers[-1]])), ZERO)
            for row, number in zip(terms, numbers, strict=True):
                row[: len(chains[number])] = chains[number]
            a, b = left[terms], right[terms]
            if ways and "split" in ways:
                a, b = _three_products(a, b)
            products = matrix_cores.multiply_add(np.moveaxis(a, 1, -1), np.moveaxis(b, 1, -2), None, self.unit)
            sums.update(zip(numbers, products, strict=True))
        return [sums[number] for number in range(len(chains))]

    def combine(self, parts: Sequence[Sequence[Array]]) -> Array:
        totals = [_add_up(chains, self.order.total) for chains in parts]
        if len(totals) > 1:
            totals = [_add_up([_held_in(total, self.order.partials) for total in totals], self.order.total)]
        return totals[0].astype(np.float64)


def chosen(hardware: Any, order: Order | None, accumulate: str | None) -> tuple[str, Order]:
    """The chip and the order that a reference's keywords ask for. `hardware` is a name, a device or a plan."""
    if order is not None and not isinstance(order, Order):
        raise ProblemError(f"order must be an rc.reference.Order, got {quote(order)}")
    if hardware is None:
        raise ProblemError("an order needs hardware= too, such as 'sm_90': chips differ in how they add")
    if hasattr(hardware, "problem"):
        if order is None and (order := hardware.order) is None:
            raise ProblemError(
                f"{hardware.kernel} does not state its order of summation. Check it against the bound, with no "
                "hardware=, or try rc.reference.find_order"
            )
        hardware = hardware.device
    order = order or Order()
    return chip_of(hardware), dataclasses.replace(order, sums=accumulate) if accumulate in ("fp16", "bf16") else order


def chip_of(device: Any) -> str:
    """Of a device, its `info`, or a name such as "sm_90" or "cpu:gfx1100". Anything else is named as it prints."""
    target = getattr(getattr(device, "info", device), "target", device)
    return str(target).strip().lower().removeprefix("cpu:").partition(":")[0]


def flushes_operands(device: Any, math_type: str) -> bool:
    """Whether its matrix instructions take subnormal factors as zero."""
    return device is not None and chip_of(device) == "gfx90a" and math_type in ("fp16", "bf16")


def _depth_first(values: Array, axis: int, dtype: type[np.floating[Any]]) -> Array:
    """With a zero after the last term, where ZERO points."""
    moved = np.moveaxis(values, axis, 0)
    return np.concatenate([moved, np.zeros_like(moved[:1])], dtype=dtype)


def _to_tf32(values: Array, way: str) -> Array:
    return rounded(values, FLOATS["tf32"], _TF32_MODES[way]).astype(np.float32)


def _three_products(a: Array, b: Array) -> tuple[Array, Array]:
    """fp32 factors [chain, depth, ...] as high and low tf32 parts: the small products first, and then high by high."""

    def halves(values: Array) -> tuple[Array, Array]:
        padding = [(0, 0), (0, -values.shape[1] % _TF32_INSTRUCTION), *[(0, 0)] * (values.ndim - 2)]
        slices = np.pad(values, padding).reshape(len(values), -1, _TF32_INSTRUCTION, *values.shape[2:])
        high = np.nan_to_num(_to_tf32(slices, "away"), posinf=0, neginf=0)
        return high, slices - high

    def in_turn(first: Array, second: Array, last: Array) -> Array:
        shape = (len(first), -1, *first.shape[3:])
        return np.concatenate([np.stack([first, second], 2).reshape(shape), last.reshape(shape)], 1)

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    return in_turn(a_low, a_high, a_high), in_turn(b_high, _to_tf32(b_low, "away"), b_high)


def _held_in(values: Array, name: str) -> Array:
    return values if name == "fp32" else rounded(values, FLOATS[name]).astype(np.float32)


def _add_up(values: Sequence[Array], name: str) -> Array:
    if len(values) == 1:
        return values[0]
    total = np.zeros_like(values[0])
    for value in values:
        total = _held_in(total + value, name)
    return total
