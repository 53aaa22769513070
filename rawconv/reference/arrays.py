"""Taking in arrays of any library and any number type."""

from typing import Any

import numpy as np

from rawconv.errors import ProblemError
from rawconv.numerics.dtypes import resolve
from rawconv.numerics.rounding import Array, odd_sum, round_to
from rawconv.numerics.types import FLOATS, TYPES, type_name
from rawconv.problems import fields

_ROUNDINGS = ("even", "away", "rn", "rna", "rz", "rm", "rp")


def host_array(array: Any) -> Array:
    """A NumPy array with the contents of any array, wherever it lives. PyTorch's pairs of fp4 come as bytes."""
    if hasattr(array, "detach"):
        import torch

        tensor = array.detach().cpu()
        if tensor.is_floating_point() and tensor.itemsize <= 2:  # torch hands few of these to NumPy
            bits = np.asarray(tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16).numpy())
            return bits if str(tensor.dtype).endswith("_x2") else bits.view(resolve(tensor.dtype))
        return np.asarray(tensor.numpy())
    if hasattr(array, "numpy"):
        return np.asarray(array.numpy())
    return np.asarray(array.get() if type(array).__module__.startswith("cupy") else array)


def number_type(what: str, dtype: Any) -> str:
    """Its name in the table of types."""
    if (name := type_name(dtype)) not in TYPES:
        raise ProblemError(f"{what} must be one of {', '.join(TYPES)}; got {fields.quote(name)}")
    return name


def one_number(what: str, given: Any) -> float:
    """From a number, or any library's array that holds one."""
    host = host_array(given)
    if host.size != 1 or type_name(host.dtype) not in TYPES:
        raise ProblemError(f"{what} must be a number, got {fields.quote(given)}")
    return float(host.item())


def convert(x: Any, dtype: Any, rounding: str = "even", *, saturate: bool | None = None) -> Array:
    """x in another type, rounded once, as PTX's `cvt` gives it.

    `rounding` is "even", "away", or one of PTX's "rz", "rm" and "rp". `saturate` is `.satfinite`: what is too large
    becomes the largest number. It is the default for floats of 8 bits and fewer, and integers always saturate.
    """
    host = host_array(x)
    number_type("x's type", host.dtype)
    name, mode = number_type("dtype", dtype), fields.choice("rounding", rounding, _ROUNDINGS)
    if host.dtype.kind in "iu" and name not in FLOATS:
        source, target = np.iinfo(host.dtype), np.iinfo(name)
        return np.asarray(host.clip(max(source.min, target.min), min(source.max, target.max))).astype(name)
    with np.errstate(invalid="ignore"):
        wide = host.astype(np.float64)
    if host.dtype.kind in "iu" and host.itemsize == 8 and name != "fp64":  # float64 would round these a first time
        low = host & host.dtype.type(0xFFFFFFFF)
        wide = odd_sum(np.asarray(host - low, np.float64), np.asarray(low, np.float64))
    return with_one_nan(round_to(wide, name, mode, saturate=saturate), np.isnan(wide))


def with_one_nan(values: Array, is_nan: Array) -> Array:
    """In place, the one NaN that NVIDIA's chips give: every bit set but the sign."""
    if type_name(values.dtype) in ("fp32", "fp16", "bf16", "e4m3", "e5m2"):
        bits = values.view(f"i{values.itemsize}")
        bits[is_nan] = np.iinfo(bits.dtype).max
    return values
