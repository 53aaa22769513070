"""An array that works as NumPy's do, and knows how far from its values a right kernel's may be."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from rawconv.errors import ArgumentError, ProblemError
from rawconv.numerics.rounding import Array, Floats
from rawconv.numerics.types import FLOATS, NumberType, type_name
from rawconv.problems import fields
from rawconv.reference.arrays import host_array, number_type
from rawconv.reference.bounded import rules
from rawconv.reference.bounded.rules import Axes, Number
from rawconv.reference.epilogue import round_float
from rawconv.reference.expected import Expected
from rawconv.reference.sums import Estimate

_WORKING_TYPES = ("fp32", "fp16", "bf16", "fp64")
_erf = rules.monotonic(np.vectorize(math.erf, otypes=[float]), absolute=True)
_sqrt = rules.monotonic(np.sqrt, lowest=0)


def _matmul(a: Number, b: Number, form: NumberType) -> Number:
    if a.value.ndim == 1:
        product = _matmul(a.rearranged(lambda part: part[np.newaxis]), b, form)
        return product.rearranged(lambda part: part.squeeze(-1 if b.value.ndim == 1 else -2))
    if b.value.ndim == 1:
        return rules.matmul(a, b.rearranged(lambda part: part[:, np.newaxis]), form).rearranged(
            lambda part: part[..., 0]
        )
    return rules.matmul(a, b, form)


def _power(x: Number, exponent: Number, form: NumberType) -> Number:
    if not exponent.is_exact or exponent.value.ndim:
        return rules.exp(rules.multiply(_UFUNCS[np.log](x, form), exponent, form), form)
    power = float(exponent.value)
    if power == 2:
        return rules.square(x, form)
    return rules.monotonic(lambda values: values**power, -math.inf if power.is_integer() else 0)(x, form)


_UFUNCS: dict[np.ufunc, Callable[..., Number]] = {
    np.add: rules.add,
    np.subtract: rules.subtract,
    np.multiply: rules.multiply,
    np.divide: rules.divide,
    np.matmul: _matmul,
    np.power: _power,
    np.negative: rules.negative,
    np.positive: lambda x, form: x,
    np.absolute: lambda x, form: x._replace(value=np.abs(x.value)),
    np.maximum: rules.maximum,
    np.minimum: lambda a, b, form: rules.negative(rules.maximum(rules.negative(a), rules.negative(b), form)),
    np.square: rules.square,
    np.reciprocal: lambda x, form: rules.divide(Number.exact(1), x, form),
    np.sqrt: _sqrt,
    np.exp: rules.exp,
    np.exp2: rules.monotonic(np.exp2),
    np.expm1: rules.monotonic(np.expm1, absolute=True),
    np.log: rules.monotonic(np.log, lowest=0, absolute=True),
    np.log2: rules.monotonic(np.log2, lowest=0, absolute=True),
    np.log1p: rules.monotonic(np.log1p, lowest=-1, absolute=True),
    np.tanh: rules.monotonic(np.tanh, absolute=True),
    np.sin: rules.periodic(np.sin),
    np.cos: rules.periodic(np.cos),
}
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
_METHODS = {np.sum: "sum", np.mean: "mean", np.var: "var", np.max: "max", np.min: "min", np.clip: "clip"}
_REARRANGEMENTS = (
    *(np.reshape, np.transpose, np.swapaxes, np.moveaxis, np.expand_dims, np.squeeze, np.broadcast_to),
    *(np.repeat, np.tile, np.take, np.flip, np.roll, np.tril, np.triu),
)


class Bounded(NDArrayOperatorsMixin):
    """An exact input of a kernel that works in the type `compute`. Arithmetic on it gives more of its kind.

    Each has the exact `value`, the `bound` on a right kernel's error, and `rms`, a model of the typical one. Other
    arrays and numbers in an expression count as exact. `rawconv.compare` takes one as its expectation.
    """

    def __init__(self, x: Any, compute: str = "fp32") -> None:
        self._form = FLOATS[fields.choice("compute", type_name(compute), _WORKING_TYPES)]
        self._number = _number_of(x)
        self._rounded_from: tuple[Number, str] | None = None

    def _with(self, number: Number) -> "Bounded":
        result = object.__new__(Bounded)
        result._form, result._number, result._rounded_from = self._form, number, None
        return result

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
    def T(self) -> "Bounded":
        return self.transpose()

    @property
    def mT(self) -> "Bounded":
        return self.swapaxes(-1, -2)

    def __repr__(self) -> str:
        return f"Bounded(shape={self.shape}, compute={self._form})"

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, index: Any) -> "Bounded":
        return self._rearranged(lambda part: part[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise ArgumentError("a Bounded would lose its errors as a plain array: take its .value if that is meant")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = (), **options: Any) -> Any:
        # `a += b` rebinds a, and changes no array in place.
        rebinds = len(out) == 1 and out[0] is operands[0] is self
        if method != "__call__" or options or (out and not rebinds) or ufunc not in (*_UFUNCS, *_COMPARISONS):
            raise _no_rule(
                ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}",
                [*options, *["out"] * len(out)],
            )
        numbers = [_number_of(operand) for operand in operands]
        if ufunc in _COMPARISONS:
            return ufunc(*(number.value for number in numbers))
        with np.errstate(all="ignore"):
            return self._with(_UFUNCS[ufunc](*numbers, self._form))

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if function in _METHODS:
            return getattr(args[0], _METHODS[function])(*args[1:], **options)
        if function in _REARRANGEMENTS:
            return self._rearranged(lambda part: function(part, *args[1:], **options))
        if function is np.where:
            condition = _number_of(args[0]).value != 0
            return self._with(
                Number(*(np.where(condition, *pair) for pair in zip(*map(_number_of, args[1:]), strict=True)))
            )
        if function in (np.concatenate, np.stack):
            parts = zip(*map(_number_of, args[0]), strict=True)
            return self._with(Number(*(function(part, *args[1:], **options) for part in parts)))
        if function in (np.shape, np.ndim, np.size):
            return function(self.value, *args[1:], **options)
        raise _no_rule(function.__name__)

    def reshape(self, *shape: Any) -> "Bounded":
        return self._rearranged(lambda part: part.reshape(*shape))

    def transpose(self, *axes: Any) -> "Bounded":
        return self._rearranged(lambda part: part.transpose(*axes))

    def swapaxes(self, first: int, second: int) -> "Bounded":
        return self._rearranged(lambda part: part.swapaxes(first, second))

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> "Bounded":
        with np.errstate(all="ignore"):
            return self._with(rules.total(self._number, axis, keepdims, self._form))

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> "Bounded":
        total = self.sum(axis, keepdims=keepdims)
        result: Bounded = total / (self.value.size // max(total.value.size, 1))
        return result

    def var(self, axis: Axes = None, *, keepdims: bool = False) -> "Bounded":
        """In two passes, or by Welford's method."""
        squares: Bounded = (self - self.mean(axis, keepdims=True)) ** 2
        return squares.mean(axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "Bounded":
        return self._with(rules.largest(self._number, axis, keepdims))

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "Bounded":
        return self._with(rules.negative(rules.largest(rules.negative(self._number), axis, keepdims)))

    def clip(self, lowest: Any = None, highest: Any = None) -> "Bounded":
        result: Any = self if lowest is None else np.maximum(self, lowest)
        return self._with(_number_of(result if highest is None else np.minimum(result, highest)))

    def erf(self) -> "Bounded":
        with np.errstate(all="ignore"):
            return self._with(_erf(self._number, self._form))

    def rounded(self, dtype: Any, *, any_scale: bool = False) -> "Bounded":
        """After the kernel rounds it to a float type. `any_scale` if it rounds some multiple, and divides later."""
        name = fields.choice("a rounding's type", type_name(dtype), FLOATS)
        with np.errstate(all="ignore"):
            result = self._with(rules.rounding(self._number, FLOATS[name], any_scale))
        result._rounded_from = None if any_scale else (self._number, name)
        return result

    astype = rounded

    def expected(self, dtype: Any = None) -> Expected:
        """As a kernel's output of that type; by default, the one that it was last rounded to, or else `compute`."""
        number, last = self._rounded_from or (self._number, self._form.name)
        name = fields.choice("the output's type", type_name(dtype or last), FLOATS)
        value, bound, variance = (np.array(part, ndmin=1) for part in (number if name == last else self._number))
        with np.errstate(all="ignore"):
            values, estimate = round_float(Estimate(value, bound, np.sqrt(variance)), name)
        exact, bound, rms = (part.reshape(self.shape) for part in estimate)
        return Expected(values.reshape(self.shape), exact, bound, rms, self.shape)


def _number_of(x: Any) -> Number:
    if isinstance(x, Bounded):
        return x._number
    host = host_array(x)
    if host.dtype != bool:
        number_type("an operand's type", host.dtype)
    with np.errstate(invalid="ignore"):
        return Number.exact(host.astype(np.float64))


def _no_rule(name: str, keywords: Sequence[str] = ()) -> ProblemError:
    known = sorted([*(ufunc.__name__ for ufunc in _UFUNCS), *_METHODS.values()])
    given = f" with {', '.join(keywords)}=" if keywords else ""
    return ProblemError(f"Bounded has no rule for the error of np.{name}{given}. It has {', '.join(known)} and where")
