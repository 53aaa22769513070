"""Names of element types, as NumPy and ml_dtypes dtypes. ml_dtypes is slow to import, so it waits until needed."""

import functools
from typing import Any

import numpy as np

from rawconv.errors import ArgumentError
from rawconv.numerics.types import TYPES

_ML_DTYPES_PREFIXES = ("bfloat", "float8_", "float6_", "float4_")
_ML_DTYPES_INTEGERS = ("int2", "int4", "uint2", "uint4")


def resolve(dtype: Any) -> np.dtype[Any]:
    """The dtype for anything that NumPy takes, an ml_dtypes name, a name in the table of types, or a PyTorch dtype."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        found = _named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except (TypeError, ValueError, AttributeError, SyntaxError):
        raise ArgumentError(f"{dtype!r} is not a NumPy or ml_dtypes type") from None
    if found.hasobject or not found.itemsize:
        raise ArgumentError(f"a device cannot hold elements of type {found}")
    return found if found.isnative else found.newbyteorder("=")


@functools.lru_cache(maxsize=256)
def _named(name: str) -> np.dtype[Any]:
    name = TYPES[name].numpy if name in TYPES else name
    if name.startswith(_ML_DTYPES_PREFIXES) or name in _ML_DTYPES_INTEGERS:
        import ml_dtypes

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return found
    return np.dtype(name)


@functools.lru_cache(maxsize=256)
def name_of(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, which NumPy works out afresh each time."""
    return dtype.name


def is_float(dtype: np.dtype[Any] | str) -> bool:
    return (dtype if isinstance(dtype, str) else name_of(dtype)).startswith(("float", "bfloat"))


def is_integer(dtype: np.dtype[Any] | str) -> bool:
    return (dtype if isinstance(dtype, str) else name_of(dtype)).startswith(("int", "uint"))
