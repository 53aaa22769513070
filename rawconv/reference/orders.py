"""Finding the order of summation that gives a kernel's bits."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rawconv.errors import ArgumentError, ProblemError
from rawconv.numerics.order import Order, Terms
from rawconv.numerics.rounding import Array, spacing
from rawconv.numerics.types import FLOATS, type_name
from rawconv.problems import fields
from rawconv.reference import api, matmul
from rawconv.reference.arrays import host_array
from rawconv.reference.evaluation import Task, gather_rows
from rawconv.reference.expected import Expected
from rawconv.reference.hardware import Hardware, chip_of
from rawconv.reference.sampling import Indices
from rawconv.reference.sums import Estimate

# Each reference, and what makes a task of its arguments.
_OPERATIONS: dict[str, tuple[Callable[..., Expected], Callable[[Mapping[str, Any]], Task]]] = {
    "gemm": (matmul.gemm, matmul.gemm_task),
    "conv": (api.conv, api.conv_task),
}
_CHIPS = ("sm_90", "sm_80", "sm_89", "sm_100", "gfx942", "sm_70", "gfx90a", "gfx908")  # one of each kind
_RARE_CHIPS = _CHIPS[-3:]  # with the less usual blocks, tried only in one chain unless a chip is named
_CHANNEL_BLOCKS = (64, 32, 128, 16, 8)
_STEPS = (64, 32, 128, 16, 256, 8)
_SPLITS = (*range(2, 33), 48, 64)
_FIRST_PROBES, _PROBES = 3, 48
_CHECKED_PRODUCTS = 1 << 28  # that confirming an order may take


@dataclass(frozen=True)
class OrderReport:
    """True if an order gives the bits. Then the reference gives them too, with this `hardware` and `order`."""

    hardware: str | None
    order: Order | None
    checked: int  # outputs
    within_bound: bool  # they all are, for a kernel that keeps its sums in the usual type
    message: str

    def __bool__(self) -> bool:
        return self.order is not None

    def __str__(self) -> str:
        return self.message


class _Probes(NamedTuple):
    """A few outputs, each as a product of one row and one column."""

    rows: Array
    columns: Array
    positions: Indices
    channels: Indices
    wanted: Array

    def first(self, count: int) -> "_Probes":
        return _Probes(*(part[:count] for part in self))


def find_order(result: Any, x: Any, w: Any, *, op: str | None = None, **options: Any) -> OrderReport:
    """Which of the usual chips, orders, splits and roundings gives `result` from these operands, if any does.

    `op` is "gemm", the default for two matrices, or "conv", and `options` are its reference's. `hardware` narrows the
    search to one chip. The simplest order that fits is the one reported.
    """
    got = host_array(result)
    op = fields.choice("op", op or ("gemm" if len(np.shape(x)) == 2 else "conv"), _OPERATIONS)
    reference, make_task = _OPERATIONS[op]
    try:
        arguments = inspect.signature(reference).bind(x, w, **{"out_dtype": got.dtype, **options})
    except TypeError as error:
        raise ArgumentError(f"the reference of {op} {error}") from None
    arguments.apply_defaults()
    task = make_task(arguments.arguments)
    if got.shape != task.shape or type_name(got.dtype) != task.epilogue.out_dtype:
        raise ArgumentError(f"expected {task.epilogue.out_dtype} of shape {task.shape}, got {got.dtype} of {got.shape}")
    if task.types is None or not all(name in FLOATS for name in task.types):
        raise ProblemError("orders are searched only for float operands with no expressions and no scales but a number")

    depth = math.prod(task.product.weights.shape[2:])
    sample = options.get("sample") or max(_CHECKED_PRODUCTS // depth // 8, 1)
    usual = task.expected(sample)
    within_bound, probes = bool(usual.accepts(got).all()), _probes(task, usual, got)
    chips = _CHIPS if options.get("hardware") is None else (chip_of(options["hardware"]),)
    tried, nearest = 0, (math.inf, "")
    for candidates in _candidates(task, task.types, chips, required=len(chips) == 1):
        tried += len(candidates)
        for candidate in _matching(task, _matching(task, candidates, probes.first(_FIRST_PROBES)), probes):
            differing = int(np.count_nonzero(~task.on(candidate).expected(sample).accepts(got)))
            if not differing:
                return _found(candidate, usual, within_bound, np.array_equal(usual.values, _covered(usual, got)))
            nearest = min(nearest, (differing, _describe(candidate)))
    return _not_found(tried, usual.checked, within_bound, nearest)


def _covered(expected: Expected, got: Array) -> Array:
    return got if expected.indices is None else got.reshape(-1)[expected.indices]


def _probes(task: Task, usual: Expected, got: Array) -> _Probes:
    """Those that tell orders apart best: where the typical error spans the most steps of the output's type.

    Outputs that are not the correctly rounded sum come first, since only the right order explains them.
    """
    covered, exact = _covered(usual, got).reshape(-1), usual.exact.reshape(-1)
    with np.errstate(all="ignore"):
        step = spacing(exact, task.epilogue.out_dtype) if task.epilogue.out_dtype in FLOATS else 1.0
        telling = np.nan_to_num(usual.rms.reshape(-1) / step, posinf=0)
    ranked = np.lexsort((-telling, covered == usual.values.reshape(-1), ~np.isfinite(exact)))[:_PROBES]
    positions, channels = task.product.places(ranked if usual.indices is None else usual.indices[ranked])
    rows, columns = [], []
    for position, channel in zip(positions, channels, strict=True):
        group, within = divmod(int(channel), task.product.weights.shape[1])
        rows.append(gather_rows(task.product, position[np.newaxis], slice(group, group + 1), task.wideners[0])[0])
        columns.append(task.wideners[1](task.product.weights[group, within]).reshape(-1, 1))
    return _Probes(np.array(rows), np.array(columns), positions, channels, covered[ranked].astype(np.float64))


def _cores(types: tuple[str, str], chips: Sequence[str], required: bool) -> list[Hardware]:
    """Each distinct way to add a block of these products."""
    narrow = [name for name in ("fp16", "bf16") if name in types] or ["fp16"]
    kinds = [(cores, sums) for sums in ("fp32", narrow[0]) for cores in ("matrix", "mma", "scalar")]
    found: dict[Any, Hardware] = {}
    for (cores, sums), chip in itertools.product(kinds, chips):
        for tf32 in ("even", "away", "truncate") if types[0] in ("fp32", "tf32") and cores != "scalar" else ("even",):
            try:
                hardware = Hardware.of(chip, Order(cores=cores, sums=sums, tf32=tf32), types)
            except ProblemError:
                if required and not found:
                    raise
                continue
            unit = dataclasses.replace(hardware.unit, evidence="published")
            found.setdefault((unit, tf32 if unit.a.name == "tf32" else ""), hardware)
    return list(found.values())


def _walks(taps: int, inputs: int) -> Iterator[dict[str, Any]]:
    yield {}
    if taps > 1:
        yield {"channels": 1}
        yield from ({"channels": block} for block in _CHANNEL_BLOCKS if block < inputs)
        yield from ({"pad": pad} for pad in (1, 4, 8, 32, 64) if inputs % max(pad, 16))
    if taps * inputs % 16:
        yield from ({"pad": 1, "remainder_first": True, "step": step} for step in _STEPS[:3])


def _divisions(depth: int, narrow: str | None) -> Iterator[list[dict[str, Any]]]:
    """From the simplest to the least so."""
    yield [{}]
    totals = [{}, {"total": narrow}] if narrow else [{}]
    yield [{"promote": count} | total for total in totals for count in (128, 64, 32, 16, 256, 512) if count < depth]
    splits = [
        {"splits": count, "step": step, "division": division}
        for count in _SPLITS
        for step in _STEPS
        for division in ("ceil", "even", "interleaved")[: 3 if count <= 8 else 2]
        if (count - 1) * step < depth
    ]
    yield [split | rounding for rounding in totals + [{"partials": narrow}] * bool(narrow) for split in splits]


def _candidates(task: Task, types: tuple[str, str], chips: Sequence[str], required: bool) -> Iterator[list[Hardware]]:
    """In batches that share a unit and a walk over the taps."""
    taps, inputs = task.product.weights.shape[2:]
    cores = _cores(types, chips, required)
    if types == ("fp32", "fp32") and chips[0] != "sm_70":  # it may have used tf32 unasked
        cores += _cores(("tf32", "tf32"), chips, required=False)
    narrow = next((name for name in (task.epilogue.out_dtype, *types) if name in ("fp16", "bf16")), None)
    for stage, divisions in enumerate(_divisions(taps * inputs, narrow)):
        for base, walk in itertools.product(cores, _walks(taps, inputs)):
            is_rare = base.chip in _RARE_CHIPS or walk.get("channels") in _CHANNEL_BLOCKS[2:]
            if stage and (base.order.sums != "fp32" or (is_rare and not required)):
                continue
            fitting = [each for each in divisions if (walk | each).get("step") == (each | walk).get("step")]
            if base.unit.a.bits == 8 and stage == 2:
                fitting += [each | {"promote": 128} for each in fitting]
            yield [dataclasses.replace(base, order=dataclasses.replace(base.order, **walk | each)) for each in fitting]


def _matching(task: Task, candidates: Sequence[Hardware], probes: _Probes) -> list[Hardware]:
    """Those that give every probe's bits. Chains that several share are summed once."""
    if not candidates:
        return []
    first = candidates[0]
    taps, inputs = task.product.weights.shape[2:]
    terms = first.order.sequence(taps, inputs, first.unit.block)
    chains: dict[bytes, Terms] = {}
    divided = []
    for candidate in candidates:
        parts = candidate.order.chains(terms)
        keys = [[chain.tobytes() for chain in part] for part in parts]
        chains.update(zip(itertools.chain(*keys), itertools.chain(*parts), strict=True))
        divided.append(keys)
    with np.errstate(all="ignore"):
        sums = dict(zip(chains, first.sum_chains(probes.rows, probes.columns, list(chains.values())), strict=True))
        totals = np.array(
            [
                candidate.combine([[sums[key] for key in part] for part in keys]).reshape(-1)
                for candidate, keys in zip(candidates, divided, strict=True)
            ]
        )
        values, result = task.on(first).epilogue.apply(Estimate.certain(totals), probes.positions, probes.channels)
        same = (values.astype(np.float64) == probes.wanted) | (np.abs(result.value - probes.wanted) <= result.bound)
    same |= np.isnan(result.value) & np.isnan(probes.wanted)
    return list(itertools.compress(candidates, same.all(1)))


def _describe(hardware: Hardware) -> str:
    order, unit = hardware.order, hardware.unit
    words = ["plain multiply-adds" if unit.rule == "fma" else f"{hardware.chip}'s matrix cores"]
    words += [f"operands rounded to tf32 ({order.tf32})"] * (unit.a.name == "tf32")
    words += [f"sums kept in {order.sums}"] * (order.sums != "fp32")
    words += [f"{order.channels} channel(s) at a time through all the taps"] * bool(order.channels)
    words += [f"added to a total in {order.total} every {order.promote} products"] * bool(order.promote)
    if order.splits > 1:
        words.append(f"split in {order.splits} parts, which are held in {order.partials} and added in {order.total}")
    elif not order.promote:
        words.append("in one chain")
    precision = "precision='tf32', " if unit.a.name == "tf32" else ""
    return f"{', '.join(words)}: {precision}hardware={hardware.chip!r}, order={order}"


def _found(hardware: Hardware, usual: Expected, within_bound: bool, correctly_rounded: bool) -> OrderReport:
    message = f"only rounding: all {usual.checked:,} checked outputs are the bits of {_describe(hardware)}"
    if correctly_rounded:
        message += "\nThey are also the correctly rounded sums, so other orders may give them too."
    elif not within_bound:
        message += "\nThat is less accurate than the reference's bound allows."
    return OrderReport(hardware.chip, hardware.order, usual.checked, within_bound, message)


def _not_found(tried: int, checked: int, within_bound: bool, nearest: tuple[float, str]) -> OrderReport:
    message = f"none of {tried:,} usual orders gives these bits. "
    if within_bound:
        message += f"All {checked:,} checked outputs are within the bound for any order, so it may be an unusual one."
    else:
        message += "Some outputs are outside the bound for any order: rc.compare says which."
    if nearest[1]:
        message += f"\nAll but {nearest[0]:,} of {checked:,} checked outputs are the bits of {nearest[1]}"
    return OrderReport(None, None, checked, within_bound, message)
