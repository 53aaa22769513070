"""What a reference returns."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv.errors import ArgumentError
from rawconv.numerics.rounding import Floats
from rawconv.numerics.types import FLOATS, type_name


@dataclass(frozen=True, eq=False, repr=False)
class Expected:
    """The right result, and how far from it a right kernel may be.

    The four arrays have the output's `shape`. For a sample they are flat, and `indices` says where each element lies.
    """

    values: NDArray[Any]  # `exact`, rounded once to the output's type
    exact: Floats
    bound: Floats  # on |result - exact|, for any order of summation; 0 where only `values` will do
    rms: Floats  # a model of the typical error, far below the bound in long sums
    shape: tuple[int, ...]
    indices: NDArray[np.int64] | None = None  # sorted positions in the flattened output
    axes: tuple[str, ...] | None = None
    hardware: str | None = None  # the chip whose bits `values` are; `exact` is then its result before the last rounding

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def checked(self) -> int:
        """How many outputs it covers."""
        return int(self.values.size)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self.indices is not None:
            raise ArgumentError(
                f"this reference holds a sample of {self.checked} of {math.prod(self.shape)} outputs, so it is no "
                "array: use .values with .indices, or compute it without sample="
            )
        return np.array(self.values, dtype, copy=copy)

    def __repr__(self) -> str:
        sampled = "" if self.indices is None else f", sampled={self.checked}"
        hardware = f", hardware={self.hardware}" if self.hardware else ""
        return f"Expected(shape={self.shape}, dtype={self.dtype}{sampled}{hardware})"

    def accepts(self, result: Any) -> NDArray[np.bool_]:
        """For each covered element of a whole output, whether it is within the bound."""
        whole = np.asarray(result)
        if whole.shape != self.shape:
            raise ArgumentError(f"the result has shape {whole.shape}, but the reference {self.shape}")
        with np.errstate(invalid="ignore", over="ignore"):
            got = (whole if self.indices is None else whole.reshape(-1)[self.indices]).astype(np.float64)
            values = self.values.astype(np.float64)
            good = got == values
            good |= (np.abs(got - self.exact) <= self.bound) & np.isfinite(got) & np.isfinite(self.exact)
            # An infinite input may come out as NaN from a kernel that splits its operands.
            good |= np.isnan(got) & (np.isnan(values) | np.isinf(self.bound))
            if form := FLOATS.get(type_name(self.dtype)):
                reach = np.sign(got) * self.exact + self.bound
                good |= np.isinf(got) & np.isfinite(self.exact) & (reach / 2 >= 2.0**form.max_exponent)
        return np.asarray(good)
