"""An array that works as NumPy's do, and knows how far from its values a right kernel's may be."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from rawconv.errors import ArgumentError, ProblemError
from rawconv.numerics.rounding import Array, Floats
from rawconv.numerics.types import FLOATS, NumberType, type_name
from rawconv.problems import fields
from rawconv.reference.arrays import host_array, number_type
from rawconv.reference.bounded import contractions, rules
from rawconv.reference.bounded.rules import Axes, Number
from rawconv.reference.bounded.ufuncs import UFUNCS, erf
from rawconv.reference.epilogue import round_float, round_integer
from rawconv.reference.expected import Expected
from rawconv.reference.sums import Estimate

_WORKING_TYPES = ("fp32", "fp16", "bf16", "fp64")
_METHODS: dict[Any, str] = {
    **{function: function.__name__ for function in (np.sum, np.mean, np.var, np.std, np.cumsum, np.max, np.min)},
    **{np.amax: "max", np.amin: "min", np.dot: "dot", np.copy: "copy"},
}
_REARRANGEMENTS = (
    *(np.reshape, np.ravel, np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis, np.expand_dims, np.squeeze),
    *(np.broadcast_to, np.repeat, np.tile, np.take, np.take_along_axis, np.flip, np.roll, np.tril, np.triu),
    *(np.diagonal, np.lib.stride_tricks.sliding_window_view),
)
_JOINS = (np.concatenate, np.stack, np.hstack, np.vstack)
_SPLITS = (np.split, np.array_split)
_OF_THE_VALUES = (np.shape, np.ndim, np.size, np.argmax, np.argmin, np.argsort, np.isneginf, np.isposinf)
_LIKES = (np.zeros_like, np.ones_like, np.full_like)
_PADDINGS = ("constant", "edge", "reflect", "symmetric", "wrap")


class Bounded(NDArrayOperatorsMixin):
    """An exact input of a kernel that works in the type `compute`. Arithmetic on it gives more of its kind.

    Each has the exact `value`, the `bound` on a right kernel's error, and `rms`, a model of the typical one. Other
    arrays and numbers in an expression count as exact, and another reference's result brings its errors along.
    `rawconv.compare` takes one as its expectation.
    """

    def __init__(self, x: Any, compute: str = "fp32") -> None:
        self._form = _working_type("compute", compute)
        self._number = _number_of(x)
        self._rounded_from: tuple[Number, str] | None = None

    def _with(self, number: Number) -> "Bounded":
        result = object.__new__(Bounded)
        result._form, result._number, result._rounded_from = self._form, number, None
        return result

    def _like(self, x: Any) -> "Bounded":
        return x if isinstance(x, Bounded) else self._with(_number_of(x))

    def _rearranged(self, function: Callable[[Floats], Any]) -> "Bounded":
        result = self._with(self._number.rearranged(function))
        if self._rounded_from:
            result._rounded_from = self._rounded_from[0].rearranged(function), self._rounded_from[1]
        return result

    @property
    def value(self) -> Floats:
        return self._number.value

    @property
    def bound(self) -> Floats:
        return self._number.bound

    @property
    def rms(self) -> Floats:
        return np.sqrt(self._number.variance)

    @property
    def values(self) -> Array:
        """Rounded, as in `expected()`."""
        return self.expected().values

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def size(self) -> int:
        return self.value.size

    @property
    def T(self) -> "Bounded":
        return self.transpose()

    @property
    def mT(self) -> "Bounded":
        return self.swapaxes(-1, -2)

    def __repr__(self) -> str:
        return f"Bounded(shape={self.shape}, compute={self._form})"

    def __len__(self) -> int:
        return len(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __getitem__(self, index: Any) -> "Bounded":
        return self._rearranged(lambda part: part[_plain_index(index)])

    def __setitem__(self, index: Any, given: Any) -> None:
        """It changes this array alone: what was sliced from it is a copy."""
        parts = [np.array(part) for part in self._number]
        for part, new in zip(parts, _number_of(given), strict=True):
            part[_plain_index(index)] = new
        self._number, self._rounded_from = Number(*parts), None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise ArgumentError("a Bounded would lose its errors as a plain array: take its .value if that is meant")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = (), **options: Any) -> Any:
        # `a += b` rebinds a, and changes no array in place.
        rebinds = len(out) == 1 and out[0] is operands[0] is self
        if method != "__call__" or options or (out and not rebinds) or ufunc not in UFUNCS:
            raise _no_rule(
                ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}",
                [*options, *["out"] * len(out)],
            )
        with np.errstate(all="ignore"):
            return self._with(UFUNCS[ufunc](*map(_number_of, operands), self._form))

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if not args:
            raise ArgumentError(f"np.{function.__name__} takes a Bounded only by position")
        first, *rest = args
        with np.errstate(all="ignore"):
            if function in _METHODS:
                return getattr(self._like(first), _METHODS[function])(*rest, **options)
            if function in _REARRANGEMENTS:
                return self._like(first)._rearranged(lambda part: function(part, *rest, **options))
            if function in _JOINS:
                parts = zip(*map(_number_of, first), strict=True)
                return self._with(Number(*(function(part, *rest, **options) for part in parts)))
            if function in _SPLITS:
                pieces = zip(*(function(part, *rest, **options) for part in self._number), strict=True)
                return [self._with(Number(*piece)) for piece in pieces]
            if function in _OF_THE_VALUES:
                return function(self.value, *rest, **options)
            if function in _LIKES:
                return self._like(function(self.value, *rest, **options))
            if function is np.where and len(args) == 3:
                return self._with(rules.choice(*map(_number_of, args)))
            if function is np.einsum:
                return self._with(contractions.einsum(first, list(map(_number_of, rest)), self._form))
            if function is np.clip:
                return self._like(first).clip(*rest, **{name.removeprefix("a_"): options[name] for name in options})
            if function is np.pad:
                return self._padded(*rest, **options)
        raise _no_rule(function.__name__)

    def _padded(self, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> "Bounded":
        if fields.choice("a padding's mode", mode, _PADDINGS) != "constant":
            return self._rearranged(lambda part: np.pad(part, pad_width, cast(Any, mode)))
        parts = zip(self._number, (constant_values, 0, 0), strict=True)
        return self._with(Number(*(np.pad(part, pad_width, constant_values=filling) for part, filling in parts)))

    def copy(self) -> "Bounded":
        return self._rearranged(lambda part: part)

    def ravel(self) -> "Bounded":
        return self.reshape(-1)

    flatten = ravel

    def squeeze(self, axis: Axes = None) -> "Bounded":
        return self._rearranged(lambda part: part.squeeze(axis))

    def repeat(self, repeats: Any, axis: int | None = None) -> "Bounded":
        return self._rearranged(lambda part: part.repeat(repeats, axis))

    def reshape(self, *shape: Any) -> "Bounded":
        return self._rearranged(lambda part: part.reshape(*shape))

    def transpose(self, *axes: Any) -> "Bounded":
        return self._rearranged(lambda part: part.transpose(*axes))

    def swapaxes(self, first: int, second: int) -> "Bounded":
        return self._rearranged(lambda part: part.swapaxes(first, second))

    def sum(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> "Bounded":
        """`dtype` is that of the running sum, if not the working type."""
        with np.errstate(all="ignore"):
            return self._with(rules.total(self._number, axis, keepdims, self._sums_type(dtype)))

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> "Bounded":
        terms = self.ravel() if axis is None else self
        with np.errstate(all="ignore"):
            return self._with(rules.running_total(terms._number, axis or 0, self._sums_type(dtype)))

    def _sums_type(self, dtype: Any) -> NumberType:
        return self._form if dtype is None else _working_type("a sum's dtype", dtype)

    def mean(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> "Bounded":
        total = self.sum(axis, dtype, keepdims=keepdims)
        result: Bounded = total / (self.size // max(total.size, 1))
        return result

    def var(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> "Bounded":
        """In two passes, or by Welford's method."""
        squares: Bounded = (self - self.mean(axis, keepdims=True)) ** 2
        total = squares.sum(axis, keepdims=keepdims)
        result: Bounded = total / (self.size // max(total.size, 1) - ddof)
        return result

    def std(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> "Bounded":
        result: Bounded = self.var(axis, ddof=ddof, keepdims=keepdims) ** 0.5
        return result

    def dot(self, other: Any) -> "Bounded":
        right = self._like(other)
        if not self.ndim or right.ndim not in (1, 2):
            raise ProblemError("dot takes vectors and matrices here: write others with *, @ or np.einsum")
        result: Bounded = self @ right
        return result

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "Bounded":
        return self._with(rules.largest(self._number, axis, keepdims))

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "Bounded":
        return self._with(rules.negative(rules.largest(rules.negative(self._number), axis, keepdims)))

    def clip(self, min: Any = None, max: Any = None) -> "Bounded":
        result: Any = self if min is None else np.maximum(self, min)
        return self._like(result if max is None else np.minimum(result, max))

    def erf(self) -> "Bounded":
        with np.errstate(all="ignore"):
            return self._with(erf(self._number, self._form))

    def rounded(self, dtype: Any, *, any_scale: bool = False) -> "Bounded":
        """After the kernel rounds it to a float type. `any_scale` if it rounds some multiple, and divides later."""
        name = fields.choice("a rounding's type", type_name(dtype), FLOATS)
        with np.errstate(all="ignore"):
            result = self._with(rules.rounding(self._number, FLOATS[name], any_scale))
        result._rounded_from = None if any_scale else (self._number, name)
        return result

    astype = rounded

    def flushed(self, dtype: Any) -> "Bounded":
        """For a kernel that may take the subnormal numbers of a float type as zero."""
        with np.errstate(all="ignore"):
            return self._with(rules.flushing(self._number, FLOATS[fields.choice("dtype", type_name(dtype), FLOATS)]))

    def expected(self, dtype: Any = None) -> Expected:
        """As a kernel's output of that type; by default, the one that it was last rounded to, or else `compute`."""
        number, last = self._rounded_from or (self._number, self._form.name)
        name = number_type("the output's type", dtype or last)
        value, bound, variance = (np.array(part, ndmin=1) for part in (number if name == last else self._number))
        with np.errstate(all="ignore"):
            before = Estimate(value, bound, np.sqrt(variance))
            values, estimate = round_float(before, name) if name in FLOATS else round_integer(before, name)
        estimate.bound[np.isinf(estimate.value)] = 0  # a NaN will not do for a mask's minus infinity
        exact, bound, rms = (part.reshape(self.shape) for part in estimate)
        return Expected(values.reshape(self.shape), exact, bound, rms, self.shape)


def _working_type(what: str, dtype: Any) -> NumberType:
    return FLOATS[fields.choice(what, type_name(dtype), _WORKING_TYPES)]


def _plain_index(index: Any) -> Any:
    """A condition selects by its exact values."""
    if isinstance(index, tuple):
        return tuple(map(_plain_index, index))
    return index.value != 0 if isinstance(index, Bounded) else index


def _number_of(x: Any) -> Number:
    if isinstance(x, Bounded):
        return x._number
    if isinstance(x, Expected):
        values = np.asarray(x).astype(np.float64)
        uncertain = (x.bound > 0) & np.isfinite(values)
        errors = (np.where(uncertain, error, 0) for error in (x.bound, np.square(x.rms)))
        return Number(np.where(uncertain, x.exact, values), *errors)
    host = host_array(x)
    if host.dtype != bool:
        number_type("an operand's type", host.dtype)
    with np.errstate(invalid="ignore"):
        return Number.exact(host.astype(np.float64))


def _no_rule(name: str, keywords: Sequence[str] = ()) -> ProblemError:
    given = f" with {', '.join(keywords)}=" if keywords else ""
    known = ", ".join(sorted({*(ufunc.__name__ for ufunc in UFUNCS), *_METHODS.values(), "clip", "einsum", "where"}))
    return ProblemError(f"Bounded has no rule for the error of np.{name}{given}. It has {known} and rearrangements")
