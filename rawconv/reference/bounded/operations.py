"""The references for softmax, the norms and attention: their formulas, worked out a few rows at a time."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from rawconv.errors import ProblemError
from rawconv.numerics.dtypes import resolve
from rawconv.numerics.rounding import Array
from rawconv.numerics.types import FLOATS, type_name
from rawconv.problems import fields
from rawconv.reference.arrays import host_array, one_number
from rawconv.reference.bounded import formulas
from rawconv.reference.bounded.array import Bounded
from rawconv.reference.expected import Expected
from rawconv.reference.hardware import flushes_operands
from rawconv.reference.sampling import Indices, sample_positions

_ELEMENTS_AT_ONCE = 1 << 15
_MOST_THREADS = 8
_FEWEST_QUERIES = 96  # at once, since each block of them goes through all the keys
_PARTS = ("values", "exact", "bound", "rms")


def softmax(x: Any, axis: int = -1, *, out_dtype: Any = None) -> Expected:
    """exp(x) / sum(exp(x)) along an axis, for a kernel that works in fp32."""
    x = _floats("x", x)
    if not isinstance(axis, int | np.integer) or not -x.ndim <= axis < x.ndim:
        raise ProblemError(f"x has shape {x.shape}, and so no axis {fields.quote(axis)}")
    last = _by_rows(formulas.softmax, np.moveaxis(x, axis, -1), 1, out_dtype)
    return _rearranged(last, lambda part: np.moveaxis(part, -1, axis))


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out_dtype: Any = None) -> Expected:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis, or as many as the weight has."""
    x = _floats("x", x)
    axes, (weight, bias) = _affine(x, weight=weight, bias=bias)
    return _by_rows(lambda rows: formulas.layer_norm(rows, weight, bias, one_number("eps", eps)), x, axes, out_dtype)


def rms_norm(x: Any, weight: Any = None, eps: float | None = None, *, out_dtype: Any = None) -> Expected:
    """x / sqrt(mean(x^2) + eps) * weight, over axes as in `layer_norm`. As in PyTorch, `eps` defaults to fp32's."""
    x = _floats("x", x)
    axes, (weight,) = _affine(x, weight=weight)
    epsilon = 2 * FLOATS[_working_type(x)].roundoff if eps is None else one_number("eps", eps)
    return _by_rows(lambda rows: formulas.rms_norm(rows, weight, epsilon), x, axes, out_dtype)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | str = False,
    mask: Any = None,
    scale: float | None = None,
    probabilities: Any = None,
    scores: Any = None,
    precision: str | None = None,
    out_dtype: Any = None,
    sample: int | None = None,
    device: Any = None,
) -> Expected:
    """softmax(q @ k.mT * scale + mask) @ v, on arrays (..., heads, length, depth). k and v may have fewer heads.

    `causal` lines the first query up with the first key, and "bottom_right" the last with the last. A boolean `mask` is
    true where a key is seen, and another is added. A query that sees no key gives zeros. `probabilities` is the type
    that the kernel rounds them to, by default v's, and `scores` likewise, for a kernel that is not fused.
    """
    q, k, v = _floats("q", q), _floats("k", k), _floats("v", v)
    leading, group = _attention_batch(q, k, v)
    (queries, depth), keys, shape = q.shape[-2:], k.shape[-2], (*leading, q.shape[-2], v.shape[-1])
    if causal not in (False, True, "top_left", "bottom_right"):
        raise ProblemError(f"causal must be true, false, 'top_left' or 'bottom_right'; got {fields.quote(causal)}")
    tf32 = precision is not None and fields.choice("precision", precision, ("fp32", "tf32")) == "tf32"
    held = type_name(probabilities or ("tf32" if tf32 else v.dtype))
    factor, ahead = (
        1 / math.sqrt(depth) if scale is None else one_number("scale", scale),
        (causal == "bottom_right") * (keys - queries),
    )
    masks = None if mask is None else _broadcast_mask(mask, (*leading, queries, keys))
    rows = np.arange(math.prod(shape[:-1]))
    if sample is not None:
        rows = sample_positions(shape[:-1], -(-fields.integer("sample", sample) // shape[-1]))

    flushes = flushes_operands(device, type_name(v.dtype))

    def operand(array: Array) -> Bounded:
        exact = Bounded(array, _working_type(q))
        return exact.rounded("tf32") if tf32 else exact.flushed(array.dtype) if flushes else exact

    def attend(some: Indices) -> Any:
        index, chosen = tuple(map(int, np.unravel_index(some[0] // queries, leading))), some % queries
        shared = (*index[:-1], index[-1] // group) if index else ()
        seen = int(np.clip(chosen[-1] + ahead + 1, 1, keys)) if causal else keys
        added = None if masks is None else _additive(masks[index][chosen, :seen])
        if causal:
            added = _additive(np.arange(seen) <= chosen[:, np.newaxis] + ahead) + (0 if added is None else added)
        parts = map(operand, (_matrix(q, index)[chosen], _matrix(k, shared)[:seen], _matrix(v, shared)[:seen]))
        result = formulas.attention(
            *parts, scale=factor, mask=added, scores_type=scores, probabilities_type=held, flushes=flushes
        )
        return result if added is None else np.where((added == -np.inf).all(-1, keepdims=True), 0, result)

    heads = np.split(rows, np.flatnonzero(np.diff(rows // queries)) + 1)
    step = max(_ELEMENTS_AT_ONCE // keys, _FEWEST_QUERIES)
    expected = _collected(attend, [run for head in heads for run in _runs(head, step)], shape, out_dtype or q.dtype)
    expected.bound[np.isinf(expected.exact)] = np.inf  # an infinity in v gives NaN where a probability underflows
    return expected


def _floats(name: str, given: Any) -> Array:
    array = host_array(given)
    if type_name(array.dtype) not in FLOATS:
        raise ProblemError(f"{name} must hold floats, got {array.dtype}")
    if not array.ndim or not array.size:
        raise ProblemError(f"{name} must have at least one axis and one element, but its shape is {array.shape}")
    return array


def _working_type(x: Array) -> str:
    return "fp64" if x.dtype == np.float64 else "fp32"


def _affine(x: Array, **given: Any) -> tuple[int, list[Any]]:
    """How many axes are normalised, and the weight and the bias as flat arrays or plain numbers."""
    arrays = {name: _floats(name, array) for name, array in given.items() if array is not None}
    axes = max((array.ndim for array in arrays.values()), default=1)
    for name, array in arrays.items():
        if array.shape != x.shape[-axes:]:
            raise ProblemError(f"{name} has shape {array.shape}, but x's last axes have {x.shape[-axes:]}")
    return axes, [arrays[name].reshape(-1) if name in arrays else float(name == "weight") for name in given]


def _by_rows(formula: Callable[[Bounded], Bounded], x: Array, axes: int, out_dtype: Any) -> Expected:
    rows = x.reshape(-1, math.prod(x.shape[-axes:]))
    runs = _runs(np.arange(len(rows)), max(_ELEMENTS_AT_ONCE // rows.shape[1], 1))
    flat = _collected(
        lambda some: formula(Bounded(rows[some], _working_type(x))), runs, rows.shape, out_dtype or x.dtype
    )
    return _rearranged(flat, lambda part: part.reshape(x.shape))


def _rearranged(expected: Expected, function: Callable[[Array], Array]) -> Expected:
    values, exact, bound, rms = (function(getattr(expected, name)) for name in _PARTS)
    return Expected(values, exact, bound, rms, values.shape)


def _runs(rows: Indices, length: int) -> list[Indices]:
    return [rows[start : start + length] for start in range(0, len(rows), length)]


def _collected(
    formula: Callable[[Indices], Bounded], runs: Sequence[Indices], shape: tuple[int, ...], dtype: Any
) -> Expected:
    """From the formula's result for each run of rows, in order, on several cores. The runs may be a sample."""
    name, rows = fields.choice("out_dtype", type_name(dtype), FLOATS), np.concatenate(runs)
    parts = [np.empty((len(rows), shape[-1]), each) for each in (resolve(name), *[np.dtype(float)] * 3)]

    def fill(run: Indices) -> None:
        expected, start = formula(run).expected(name), np.searchsorted(rows, run[0])
        for part, attribute in zip(parts, _PARTS, strict=True):
            part[start : start + len(run)] = getattr(expected, attribute)

    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        list(pool.map(fill, runs))
    is_whole = len(rows) == math.prod(shape[:-1])
    indices = None if is_whole else (rows[:, np.newaxis] * shape[-1] + np.arange(shape[-1])).reshape(-1)
    values, exact, bound, rms = (part.reshape(shape if is_whole else -1) for part in parts)
    return Expected(values, exact, bound, rms, shape, indices)


def _attention_batch(q: Array, k: Array, v: Array) -> tuple[tuple[int, ...], int]:
    """The output's leading axes, and how many of its heads share one of k and v."""
    shapes = f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}"
    if not 2 <= q.ndim == k.ndim == v.ndim:
        raise ProblemError(f"{shapes}, but each must be (..., length, depth), with as many axes as the others")
    if q.shape[-1] != k.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        raise ProblemError(f"{shapes}: q and k must have one depth, and k and v may differ only in theirs")
    if q.ndim == 2:
        return (), 1
    if q.shape[-3] % k.shape[-3] or any(own not in (1, of_q) for own, of_q in zip(k.shape[:-3], q.shape, strict=False)):
        raise ProblemError(f"{shapes}: k's heads must divide q's, and its batch must be q's or 1")
    return q.shape[:-2], q.shape[-3] // k.shape[-3]


def _matrix(array: Array, index: tuple[int, ...]) -> Array:
    """An axis of one serves every index."""
    matrix: Array = array[tuple(place % extent for place, extent in zip(index, array.shape, strict=False))]
    return matrix


def _broadcast_mask(given: Any, shape: tuple[int, ...]) -> Array:
    mask = host_array(given)
    if mask.dtype != bool and type_name(mask.dtype) not in FLOATS:
        raise ProblemError(f"mask must be boolean, or floats to add to the scores; got {mask.dtype}")
    try:
        return np.broadcast_to(mask, shape)
    except ValueError:
        raise ProblemError(f"mask has shape {mask.shape}, which does not broadcast to the scores' {shape}") from None


def _additive(mask: Array) -> Array:
    return np.where(mask, 0.0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)
