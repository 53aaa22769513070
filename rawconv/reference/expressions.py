"""Evaluating a user's C expression in `v` over a NumPy array."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from rawconv.errors import ProblemError
from rawconv.problems.fields import quote

Function = Callable[[Any], Any]

_LONGEST = 400  # tokens, which also bounds the depth of recursion
_TOKEN = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?[fF]?|\w+|[<>=!]=|&&|\|\||\S")
_FUNCTIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    **{name: (1, getattr(np, name)) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: (1, getattr(np, name)) for name in ("sin", "cos", "tan", "tanh", "floor", "ceil", "trunc", "rint")},
    **{name: (2, getattr(np, name)) for name in ("fmin", "fmax", "fmod", "copysign")},
    "fabs": (1, np.abs),
    "abs": (1, np.abs),
    "min": (2, np.fmin),
    "max": (2, np.fmax),
    "pow": (2, np.power),
    "fma": (3, lambda a, b, c: a * b + c),
    "rsqrt": (1, lambda a: 1 / np.sqrt(a)),
    "round": (1, lambda a: np.trunc(a) + np.trunc(2 * (a - np.trunc(a)))),
    "erf": (1, np.vectorize(math.erf, otypes=[float])),
}


def _divide(a: Any, b: Any) -> Any:
    quotient = np.true_divide(a, b)
    whole = all(np.asarray(operand).dtype.kind == "i" for operand in (a, b))
    return np.trunc(quotient).astype(np.int64) if whole else quotient


def _truth(test: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: np.asarray(test(*operands)).astype(np.int64)


# From the loosest binding to the tightest.
_BINARY: tuple[dict[str, Callable[..., Any]], ...] = (
    {"||": _truth(np.logical_or)},
    {"&&": _truth(np.logical_and)},
    {"==": _truth(np.equal), "!=": _truth(np.not_equal)},
    {"<": _truth(np.less), "<=": _truth(np.less_equal), ">": _truth(np.greater), ">=": _truth(np.greater_equal)},
    {"+": np.add, "-": np.subtract},
    {"*": np.multiply, "/": _divide},
)
_UNARY: dict[str, Callable[..., Any]] = {"-": np.negative, "+": np.positive, "!": _truth(np.logical_not)}
_CASTS: dict[str, Callable[..., Any]] = {
    "float": lambda a: np.asarray(a, np.float64),
    "double": lambda a: np.asarray(a, np.float64),
    "int": lambda a: np.trunc(a).astype(np.int64),
}


def _applied(operation: Callable[..., Any], *operands: Function) -> Function:
    return lambda v: operation(*(operand(v) for operand in operands))


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens: list[str] = _TOKEN.findall(text)[::-1]

    def refusal(self, cause: str) -> ProblemError:
        return ProblemError(
            f"the reference cannot evaluate {quote(self.text)}: {cause}. Give it a Python function of an array instead"
        )

    def peek(self) -> str:
        return self.tokens[-1] if self.tokens else ""

    def expect(self, token: str) -> None:
        if self.peek() != token:
            raise self.refusal(f"expected {token or 'the end'}, found {self.peek() or 'the end'}")
        del self.tokens[-1:]

    def conditional(self) -> Function:
        condition = self.binary(0)
        if self.peek() != "?":
            return condition
        self.expect("?")
        chosen = self.conditional()
        self.expect(":")
        return _applied(np.where, condition, chosen, self.conditional())

    def binary(self, level: int) -> Function:
        if level == len(_BINARY):
            return self.operand()
        result = self.binary(level + 1)
        while self.peek() in _BINARY[level]:
            result = _applied(_BINARY[level][self.tokens.pop()], result, self.binary(level + 1))
        return result

    def operand(self) -> Function:
        if not self.tokens:
            raise self.refusal("it ends early")
        token = self.tokens.pop()
        if token in _UNARY:
            return _applied(_UNARY[token], self.operand())
        if token == "v":
            return lambda v: v
        if token != "(":
            return self.number(token) if re.match(r"\.?[0-9]", token) else self.call(token)
        if self.peek() in _CASTS:
            cast = _CASTS[self.tokens.pop()]
            self.expect(")")
            return _applied(cast, self.operand())
        inner = self.conditional()
        self.expect(")")
        return inner

    def number(self, token: str) -> Function:
        value: float = float(token.rstrip("fF"))
        if token.isdigit():
            if token.startswith("0") and value:
                raise self.refusal(f"{token} is octal")
            value = int(token)
        elif token[-1] in "fF":
            value = float(np.float32(value))
        return lambda _: value

    def call(self, name: str) -> Function:
        plain = name.removeprefix("__")
        known = (
            (1, _CASTS[name]) if name in _CASTS else _FUNCTIONS.get(plain) or _FUNCTIONS.get(plain.removesuffix("f"))
        )
        if known is None:
            raise self.refusal(f"it does not know {quote(name)}")
        count, function = known
        operands = []
        for separator in "(" + "," * (count - 1):
            self.expect(separator)
            operands.append(self.conditional())
        self.expect(")")
        return _applied(function, *operands)


def as_function(expression: str | Function) -> Function:
    """A function from a float64 array to one of the same shape."""
    if callable(expression):
        function = expression
    else:
        parser = _Parser(expression)
        if len(parser.tokens) > _LONGEST or parser.tokens.count("(") > _LONGEST // 8:
            raise parser.refusal("it is too long")
        function = parser.conditional()
        parser.expect("")
    return lambda v: np.broadcast_to(np.asarray(function(v), np.float64), v.shape)
