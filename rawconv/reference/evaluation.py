"""Working through a product block by block, so that the memory needed beyond the result stays bounded."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rawconv.errors import ProblemError
from rawconv.numerics.dtypes import resolve
from rawconv.numerics.order import Order
from rawconv.numerics.rounding import Floats
from rawconv.numerics.types import FLOATS
from rawconv.problems import fields
from rawconv.reference.arrays import with_one_nan
from rawconv.reference.epilogue import Epilogue
from rawconv.reference.expected import Expected
from rawconv.reference.hardware import Hardware, chip_of, chosen, flushes_operands
from rawconv.reference.products import Array, Product
from rawconv.reference.sampling import Indices, sample_positions
from rawconv.reference.sums import Arithmetic, Estimate, Weights, sum_products

Widen = Callable[[Array], Floats]

_WEIGHT_BLOCK = 1 << 21  # elements
_ROW_BLOCK = 1 << 20
_OUTPUT_BLOCK = 1 << 17
_LARGEST_BLOCK = 1 << 23
_FEWEST_WORTH_MULTIPLYING = 16


def widen(values: Array) -> Floats:
    return values.astype(np.float64, order="C")


class Task(NamedTuple):
    """A reference that is ready to be worked out."""

    product: Product
    shape: tuple[int, ...]
    arithmetic: Arithmetic
    epilogue: Epilogue
    wideners: tuple[Widen, Widen] = (widen, widen)
    types: tuple[str, str] | None = None  # that the cores multiply; None if their operands are not the arrays' own
    hardware: Hardware | None = None

    def on(self, hardware: Hardware) -> "Task":
        return self._replace(hardware=hardware, epilogue=dataclasses.replace(self.epilogue, fused=True))

    def expected(
        self, sample: int | None = None, device: Any = None, hardware: Any = None, order: Order | None = None
    ) -> Expected:
        task, count = self, None if sample is None else fields.integer("sample", sample)
        if hardware is not None or order is not None:
            device = getattr(hardware, "device", hardware)
            task = self._with_bits(hardware, order)
        # RDNA's matrix instructions are reported to be inexact even on small integers.
        if device is not None and chip_of(device).startswith(("gfx11", "gfx12")):
            task = task._replace(arithmetic=dataclasses.replace(self.arithmetic, exact_on_integers=False))
        if flushes_operands(device, self.arithmetic.math):
            task = task._replace(arithmetic=dataclasses.replace(self.arithmetic, flushes_operands=True))
        return _evaluate(task, count)

    def _with_bits(self, hardware: Any, order: Order | None) -> "Task":
        """Itself where the sums are exact anyway, or where nobody has published how the chip forms them."""
        if self.arithmetic.math == "int8" and hardware is not None:
            return self
        chip, order = chosen(hardware, order, self.arithmetic.accumulate)
        if self.types is None or not all(name in FLOATS for name in self.types):
            raise ProblemError(
                "hardware= gives the bits only for float operands as they are stored: not with input_op or weight_op, "
                "nor with scales for rows or blocks"
            )
        if plan_problem := getattr(hardware, "problem", None):
            own = (self.types[0], math.prod(self.shape), math.prod(self.product.weights.shape[2:]))
            if own != (plan_problem.math, math.prod(plan_problem.output.shape), plan_problem.depth):
                raise ProblemError(f"the plan is for another problem: {plan_problem.label} in {plan_problem.math}")
        found = Hardware.of(chip, order, self.types)
        return self if found.unit.evidence == "assumed" else self.on(found)


def _at_once(block: int, length: int) -> int:
    """How many rows of this length to take. A weight gradient's are so long that a usual block would hold too few."""
    return max(block // length, min(_FEWEST_WORTH_MULTIPLYING, _LARGEST_BLOCK // length), 1)


def _weight_blocks(groups: int, channels: int, depth: int) -> Iterator[tuple[slice, slice]]:
    """Several whole groups, or a part of one: either way a run of output channels."""
    channel_step = _at_once(_WEIGHT_BLOCK, depth)
    group_step = max(1, _WEIGHT_BLOCK // (channels * depth))
    for group in range(0, groups, group_step):
        for channel in range(0, channels, channel_step):
            yield slice(group, min(group + group_step, groups)), slice(channel, min(channel + channel_step, channels))


def gather_rows(product: Product, positions: Indices, groups: slice, widen: Widen) -> Floats:
    gathered, outside = product.gather(positions, groups)
    rows = widen(gathered)
    if outside is not None:
        rows[outside] = 0
    count, taps, _ = rows.shape
    by_group = rows.reshape(count, taps, groups.stop - groups.start, -1).transpose(2, 0, 1, 3)
    return by_group.reshape(len(by_group), count, -1)


def _sum_blocks(task: Task, product: Product, positions: Indices) -> Iterator[tuple[slice, slice, Estimate]]:
    """The sums for a run of the positions and a run of the channels, as (positions, channels)."""
    group_count, per_group, taps, inputs = product.weights.shape
    for groups, channels in _weight_blocks(group_count, per_group, taps * inputs):
        widened = task.wideners[1](product.weights[groups, channels])
        weights = Weights(widened) if task.hardware is None else None
        run = slice(groups.start * per_group + channels.start, (groups.stop - 1) * per_group + channels.stop)
        row_size = (groups.stop - groups.start) * taps * inputs
        step = min(_at_once(_ROW_BLOCK, row_size), max(_OUTPUT_BLOCK // (run.stop - run.start), 1))
        for start in range(0, len(positions), step):
            block = positions[start : start + step]
            rows = gather_rows(product, block, groups, task.wideners[0])
            if weights is not None:
                sums = sum_products(rows, weights, task.arithmetic)
            elif task.hardware is not None:
                sums = Estimate.certain(task.hardware.sum_products(rows, widened, block))
            by_position = Estimate(*(part.transpose(1, 0, 2).reshape(len(block), -1) for part in sums))
            yield slice(start, start + step), run, by_position


def _evaluate(task: Task, sample: int | None) -> Expected:
    product, shape, epilogue = task.product, task.shape, task.epilogue
    k, total = math.prod(product.weights.shape[:2]), math.prod(product.grid)
    depth = math.prod(product.weights.shape[2:])
    positions = np.arange(total) if sample is None else sample_positions(product.grid, -(-sample // k), depth)
    dtypes: list[Any] = [resolve(epilogue.out_dtype), float, float, float]
    results = [np.empty((len(positions), k), dtype) for dtype in dtypes]

    parts = product.parts(positions) if product.parts else [(np.arange(len(positions)), product)]
    with np.errstate(all="ignore"):
        for members, part in parts:
            for block, channels, sums in _sum_blocks(task, part, positions[members]):
                rounded, estimate = epilogue.apply(sums, positions[members[block]], channels)
                for result, values in zip(results, (rounded, *estimate), strict=True):
                    result[members[block], channels] = values

    inner, lanes = total // product.outer, product.lanes
    indices = None
    if len(positions) < total:
        outer, position = np.divmod(positions[:, np.newaxis], inner)
        vector, lane = np.divmod(np.arange(k), lanes)
        indices = (((outer * (k // lanes) + vector) * inner + position) * lanes + lane).reshape(-1)
        order = np.argsort(indices, kind="stable")
        indices = indices[order]
    for number, result in enumerate(results):
        if indices is None:
            in_layout = result.reshape(product.outer, inner, k // lanes, lanes).transpose(0, 2, 1, 3)
            results[number] = np.ascontiguousarray(in_layout).reshape(shape)
        else:
            results[number] = result.reshape(-1)[order]
    values, exact, bound, rms = results
    chip = None if task.hardware is None else task.hardware.chip
    if chip and chip.startswith("sm_"):
        with_one_nan(values, np.isnan(exact))
    return Expected(values, exact, bound, rms, shape, indices, product.axes, chip)
