"""The rule for each of NumPy's universal functions that has one."""

import math
from collections.abc import Callable

import numpy as np

from rawconv.numerics.types import NumberType
from rawconv.reference.bounded import contractions, rules
from rawconv.reference.bounded.rules import Number

erf = rules.monotonic(np.vectorize(math.erf, otypes=[float]), absolute=True)
_log = rules.monotonic(np.log, lowest=0, absolute=True)


def _absolute(x: Number, form: NumberType) -> Number:
    return x._replace(value=np.abs(x.value))


def _minimum(a: Number, b: Number, form: NumberType) -> Number:
    return rules.negative(rules.maximum(rules.negative(a), rules.negative(b), form))


def _reciprocal(x: Number, form: NumberType) -> Number:
    return rules.divide(Number.exact(1), x, form)


def _power(x: Number, exponent: Number, form: NumberType) -> Number:
    if not exponent.is_exact or exponent.value.ndim:
        size = rules.exp(rules.multiply(_log(_absolute(x, form), form), exponent, form), form)
        return size._replace(value=np.power(x.value, exponent.value))
    power = float(exponent.value)
    if power < 0:  # as a quotient, which knows of the pole at zero
        return _reciprocal(_power(x, Number.exact(-power), form), form)
    if power == 2:
        return rules.square(x, form)
    return rules.monotonic(lambda values: values**power, -math.inf if power.is_integer() else 0)(x, form)


def _log_add_exp(a: Number, b: Number, form: NumberType) -> Number:
    larger = rules.maximum(a, b, form)
    rest = UFUNCS[np.log1p](rules.exp(rules.subtract(_minimum(a, b, form), larger, form), form), form)
    return rules.add(larger, rest, form)._replace(value=np.logaddexp(a.value, b.value))


def _property(test: np.ufunc) -> Callable[[Number, NumberType], Number]:
    return lambda x, form: Number.exact(test(x.value))


# These give zeros and ones.
_CONDITIONS: dict[np.ufunc, Callable[..., Number]] = {
    **{
        test: rules.comparison(test)
        for test in (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
    },
    **{test: _property(test) for test in (np.isfinite, np.isinf, np.isnan)},
    **dict.fromkeys((np.bitwise_and, np.logical_and), lambda a, b, form: rules.choice(a, b, Number.exact(0))),
    **dict.fromkeys((np.bitwise_or, np.logical_or), lambda a, b, form: rules.choice(a, Number.exact(1), b)),
    **dict.fromkeys((np.invert, np.logical_not), lambda x, form: rules.choice(x, Number.exact(0), Number.exact(1))),
}
UFUNCS: dict[np.ufunc, Callable[..., Number]] = {
    np.add: rules.add,
    np.subtract: rules.subtract,
    np.multiply: rules.multiply,
    np.divide: rules.divide,
    np.matmul: contractions.matmul,
    np.power: _power,
    np.negative: rules.negative,
    np.positive: lambda x, form: x,
    np.absolute: _absolute,
    np.maximum: rules.maximum,
    np.minimum: _minimum,
    np.square: rules.square,
    np.reciprocal: _reciprocal,
    np.sqrt: rules.monotonic(np.sqrt, lowest=0),
    np.exp: rules.exp,
    np.exp2: rules.monotonic(np.exp2),
    np.expm1: rules.monotonic(np.expm1, absolute=True),
    np.log: _log,
    np.log2: rules.monotonic(np.log2, lowest=0, absolute=True),
    np.log10: rules.monotonic(np.log10, lowest=0, absolute=True),
    np.log1p: rules.monotonic(np.log1p, lowest=-1, absolute=True),
    np.logaddexp: _log_add_exp,
    np.tanh: rules.monotonic(np.tanh, absolute=True),
    np.sin: rules.periodic(np.sin),
    np.cos: rules.periodic(np.cos),
    **{function: rules.stepwise(function) for function in (np.sign, np.floor, np.ceil, np.trunc, np.rint)},
    **_CONDITIONS,
}
