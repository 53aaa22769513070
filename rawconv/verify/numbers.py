"""Arithmetic that works alike on every NumPy and ml_dtypes type."""

import functools
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rawconv.errors import ArgumentError

Values = NDArray[Any]
Family = Literal["integer", "float", "complex", "other"]
Block = tuple[int | slice, ...]

_NUMPY_FAMILIES: dict[str, Family] = {"b": "integer", "i": "integer", "u": "integer", "f": "float", "c": "complex"}
_ML_FAMILIES: dict[str, Family] = {
    "int": "integer",
    "uint": "integer",
    "float": "float",
    "bfloat": "float",
    "complex": "complex",
    "bcomplex": "complex",
}


def is_ml_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__.startswith("ml_dtypes")


def family(dtype: np.dtype[Any]) -> Family:
    if is_ml_dtype(dtype):
        return next((found for prefix, found in _ML_FAMILIES.items() if dtype.name.startswith(prefix)), "other")
    return _NUMPY_FAMILIES.get(dtype.kind, "other")


def float_info(dtype: np.dtype[Any]) -> Any:
    if not is_ml_dtype(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


def to_host(value: Any) -> Values:
    """A NumPy array of anything array-like, wherever it lives."""
    if isinstance(value, np.ndarray | np.generic | int | float | complex | list | tuple):
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ArgumentError(f"cannot compare this {type(value).__name__}: {error}") from None
    else:
        from rawconv.runtime.array import as_device_array
        from rawconv.runtime.interop import foreign

        on_device = foreign.describe(value) is not None
        array = as_device_array(value).numpy() if on_device else np.asarray(value)
    if array.dtype.hasobject:
        raise ArgumentError(f"cannot compare a {type(value).__name__}: expected an array of numbers")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def bits(values: Values) -> Values:
    """The same memory as unsigned integers, or as opaque records where no integer is that wide."""
    size = values.dtype.itemsize
    return values.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def working_type(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """The narrowest NumPy float in which differences between those types lose nothing that matters."""
    widest = np.result_type(np.float32, *(np.float32 if is_ml_dtype(dtype) else dtype for dtype in dtypes))
    if any(family(dtype) == "complex" for dtype in dtypes):
        return np.result_type(widest, np.complex128)
    if any(family(dtype) == "float" for dtype in dtypes) and any(dtype in ("i8", "u8") for dtype in dtypes):
        return np.dtype(np.longdouble)
    return widest if all(dtype.itemsize <= 2 for dtype in dtypes) else np.result_type(widest, np.float64)


@functools.cache
def _every_value(dtype: np.dtype[Any], wide: np.dtype[Any]) -> Values:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(wide)


def widen(values: Values, wide: np.dtype[Any]) -> Values:
    # NumPy converts small floats in software, which a table beats several times over.
    if values.dtype.itemsize <= 2 and family(values.dtype) == "float":
        return np.asarray(_every_value(values.dtype, wide).take(bits(values), mode="wrap"))
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return values.astype(wide, copy=False)


def integer_distance(first: Values, second: Values) -> Values:
    """|first - second| without wrapping, and never 0 for two 64-bit values that differ."""
    common = np.result_type(*(np.int8 if is_ml_dtype(side.dtype) else side.dtype for side in (first, second)), np.int8)
    if first.dtype == second.dtype == np.uint64:
        common = first.dtype
    if common.kind == "f":  # uint64 against a signed type: only Python's integers hold both
        return np.asarray(np.abs(first.astype(object) - second.astype(object)), np.float64)
    first, second = first.astype(common, copy=False), second.astype(common, copy=False)
    return bits(np.maximum(first, second) - np.minimum(first, second)).astype(np.float64)


def ulp_distance(first: Values, second: Values) -> Values:
    """How many representable values apart two float arrays of one type are. Meaningless for NaN."""
    if first.dtype.itemsize > 8:  # long double has padding bits, so count in spacings
        return np.asarray(np.abs(first - second) / np.spacing(np.minimum(np.abs(first), np.abs(second))))
    info = float_info(first.dtype)
    if float(info.min) >= 0:  # a scale type, with no sign bit
        return integer_distance(bits(first), bits(second))
    sign = bits(first).dtype.type(1 << (info.bits - 1))
    first_size, second_size = bits(first) & (sign - 1), bits(second) & (sign - 1)
    same_side = np.maximum(first_size, second_size) - np.minimum(first_size, second_size)
    opposite = (bits(first) ^ bits(second)) >= sign
    return np.asarray(np.where(opposite, first_size + second_size, same_side))


def blocks(shape: tuple[int, ...], limit: int) -> Iterator[tuple[int, Block]]:
    """Cut an array into runs of at most `limit` elements in C order: each run's flat start, and its index.

    Indexing, unlike reshaping, never copies a strided or broadcast array whole.
    """
    axis, inner = len(shape) - 1, 1
    while axis > 0 and inner * shape[axis] <= limit:
        inner *= shape[axis]
        axis -= 1
    step = max(1, limit // max(inner, 1))
    for number, outer in enumerate(np.ndindex(*shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (number * shape[axis] + start) * inner, (*outer, slice(start, start + step))
