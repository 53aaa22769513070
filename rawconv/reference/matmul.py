"""The reference for matrix products: batches, any number types, and scaled operands."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rawconv.errors import ProblemError
from rawconv.numerics.order import Order
from rawconv.numerics.rounding import Array, Floats
from rawconv.numerics.types import FLOATS, TYPES
from rawconv.problems import fields
from rawconv.reference.arrays import host_array, number_type
from rawconv.reference.epilogue import Epilogue
from rawconv.reference.evaluation import Task
from rawconv.reference.expected import Expected
from rawconv.reference.products import Gathered, Product
from rawconv.reference.quantized import FORMATS, Quantized
from rawconv.reference.sampling import Indices
from rawconv.reference.sums import Arithmetic, sums_type

_HOPPER_FP8 = ("e4m3", "e5m2")


class _Operand(NamedTuple):
    values: Array  # (..., rows or columns, depth)
    type: str
    block_scaled: bool = False


def gemm(
    a: Any,
    b: Any,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    precision: str | None = None,
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: Any = None,
    device: Any = None,
    stream: Any = None,
    accumulate: str | None = None,
    sample: int | None = None,
    hardware: Any = None,
    order: Order | None = None,
) -> Expected:
    """The reference for `rawconv.gemm`, and for any other kernel's a @ b + bias.

    Leading axes are batches, and broadcast. Each operand is an array of any number type, or `Quantized`. Its scale is
    one number, or an array of its rank with one number for each row, column or block, as it is stored.
    """
    return gemm_task(locals()).expected(sample, device, hardware, order)


def gemm_task(given: Mapping[str, Any]) -> Task:
    """From the arguments of `gemm`."""
    a = _operand("a", given["a"], depth_last=not fields.flag("trans_a", given["trans_a"]))
    b = _operand("b", given["b"], depth_last=fields.flag("trans_b", given["trans_b"]))
    (m, depth), (n, rows) = a.values.shape[-2:], b.values.shape[-2:]
    if rows != depth:
        raise ProblemError(f"cannot multiply {m} x {depth} by {rows} x {n}: the inner sizes differ")
    try:
        batch = np.broadcast_shapes(a.values.shape[:-2], b.values.shape[:-2])
    except ValueError:
        raise ProblemError(f"the batches {a.values.shape[:-2]} and {b.values.shape[:-2]} do not broadcast") from None
    if not math.prod((*batch, m, n, depth)):
        raise ProblemError(f"the product is empty: m, n and k are {m}, {n} and {depth}, and the batch is {batch}")

    types, count = _math_types(a.type, b.type, given["precision"]), math.prod(batch)
    scales = [None if given[name] is None else host_array(given[name]) for name in ("scale_a", "scale_b")]
    for name, scale in zip(("scale_a", "scale_b"), scales, strict=True):
        if scale is not None:
            number_type(f"{name}'s type", scale.dtype)
    out_dtype = _out_type(given["out_dtype"], a.type, b.type, any(scale is not None for scale in scales))
    held = np.float64 if "fp64" in types else np.float32
    factors = [scale.astype(held).item() for scale in scales if scale is not None and scale.size == 1]
    left = _scaled("scale_a", a.values, scales[0], transposed=bool(given["trans_a"]))
    right = _scaled("scale_b", b.values, scales[1], transposed=not given["trans_b"])
    epilogue = Epilogue(
        out_dtype,
        scale=np.full(count * n, float(held(math.prod(factors)))) if factors else None,
        bias=None if given["bias"] is None else np.tile(_bias(given["bias"], n, held), count),
    )

    block_scaled, scaled = a.block_scaled or b.block_scaled, left is not a.values or right is not b.values
    is_integer = not scaled and not any(name in FLOATS for name in types)
    widest = max(types, key=lambda name: TYPES[name].precision)
    usual_sums = "fp22" if set(types) <= set(_HOPPER_FP8) and not block_scaled else "fp32"
    math_type = "int8" if is_integer else widest if widest in FLOATS else "fp32"
    arithmetic = Arithmetic(math_type, sums_type(given["accumulate"], math_type, usual_sums))
    product = _batched_product(left, right, batch)
    return Task(product, (*batch, m, n), arithmetic, epilogue, types=None if scaled or block_scaled else types)


def _operand(name: str, given: Any, *, depth_last: bool) -> _Operand:
    if isinstance(given, Quantized):
        values = given.dequantize()
        operand = _Operand(values, FORMATS[given.format].element, block_scaled=True)
        if values.ndim >= 2 and given.axis != (depth_axis := values.ndim - 2 + depth_last):
            raise ProblemError(f"{name} is quantized along axis {given.axis}, but summed over along axis {depth_axis}")
    else:
        values = host_array(given)
        operand = _Operand(values, number_type(f"{name}'s type", values.dtype))
        if operand.type not in FLOATS and values.itemsize > 1:
            raise ProblemError(f"{name} is {values.dtype}; convert it to a float type, int8 or uint8")
    if values.ndim < 2:
        raise ProblemError(f"a and b must be matrices, or batches of them, but {name} has shape {values.shape}")
    return operand if depth_last else operand._replace(values=values.swapaxes(-1, -2))


def _math_types(a: str, b: str, precision: str | None) -> tuple[str, str]:
    if precision is None or fields.choice("precision", precision, ("fp32", "tf32")) == "fp32":
        return a, b
    if not {a, b} <= {"fp32", "fp64"}:
        raise ProblemError(f"precision tf32 is for fp32 inputs, and these are {a if a == b else f'{a} and {b}'}")
    return "tf32", "tf32"


def _out_type(given: Any, a: str, b: str, scaled: bool) -> str:
    if given is not None:
        return number_type("out_dtype", given)
    wide = {name for name in (a, b) if name in FLOATS and FLOATS[name].bits > 8}
    if len(wide) == 1 or "fp64" in wide:
        return "fp64" if "fp64" in wide else wide.pop()
    return "fp32" if scaled or a in FLOATS or b in FLOATS else "int32"


def _scaled(name: str, values: Array, scale: Array | None, *, transposed: bool) -> Array:
    """One number for the whole operand is left to the epilogue."""
    if scale is None or scale.size == 1:
        return values
    stored = values.swapaxes(-1, -2) if transposed else values
    if not 2 <= scale.ndim <= stored.ndim or not scale.size:
        raise ProblemError(
            f"{name} must be one number or have its operand's rank, as (m, 1) or (1, n); got {scale.shape}"
        )
    spread = scale.astype(np.float64)
    for axis in range(-scale.ndim, 0):
        extent, count = stored.shape[axis], scale.shape[axis]
        block = extent // count if extent % count == 0 else 1 << (-(-extent // count) - 1).bit_length()
        if -(-extent // block) != count:
            raise ProblemError(f"{name} of shape {scale.shape} does not divide shape {stored.shape} into blocks")
        if count > 1:
            spread = spread.take(np.arange(extent) // block, axis)
    result: Array = stored.astype(np.float64) * spread
    return result.swapaxes(-1, -2) if transposed else result


def _bias(given: Any, n: int, held: type[np.floating[Any]]) -> Floats:
    bias = host_array(given)
    if bias.shape != (n,):
        raise ProblemError(f"bias must have one number for each of the {n} columns, got shape {bias.shape}")
    return bias.astype(held).astype(np.float64)


def _batched_product(a: Array, b: Array, batch: tuple[int, ...]) -> Product:
    """Each matrix of the batch is a group."""
    rows, columns = (np.broadcast_to(side, (*batch, *side.shape[-2:])).reshape(-1, *side.shape[-2:]) for side in (a, b))

    def gather(positions: Indices, groups: slice) -> Gathered:
        return rows[groups, positions].swapaxes(0, 1).reshape(len(positions), 1, -1), None

    axes = (*["batch"] * len(batch), "m", "n")
    return Product((rows.shape[1],), columns[:, :, np.newaxis], gather, 1, columns.shape[1], axes)
