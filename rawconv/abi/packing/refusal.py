"""How an encoder says no. The packer adds the kernel and the argument, and raises an ArgumentError."""

import ctypes
import reprlib
from typing import Any

import numpy as np

_LONGEST_INTEGER_BITS = 256
CTYPES_DATA = (ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._SimpleCData)


class Refusal(Exception):
    def __init__(self, got: str, expected: str, advice: str = "") -> None:
        """`advice` may say {name} for the argument's name."""
        self.got, self.expected, self.advice = got, expected, advice
        self.path = ""  # where inside the argument: ".shape[2]"

    def message(self, subject: str, name: str) -> str:
        field = f", at {name}{self.path}" if self.path else ""
        advice = "\n  " + self.advice.replace("{name}", name + self.path) if self.advice else ""
        return f"{subject}{field}: got {self.got}, expected {self.expected}.{advice}"


def with_article(noun: str) -> str:
    return f"{'an' if noun[:1].lower() in 'aeio' else 'a'} {noun}"


def mention(value: Any) -> str:
    """A value as a message names it."""
    if isinstance(value, int) and value.bit_length() > _LONGEST_INTEGER_BITS:
        return f"an int of {value.bit_length()} bits"
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, np.ndarray):
        return f"a NumPy {value.dtype} array of shape {value.shape}, in host memory"
    if isinstance(value, np.generic):
        return f"the {value.dtype.name} {value}"
    if isinstance(value, int | float | complex | str):
        return f"the {type(value).__name__} {reprlib.repr(value)}"
    if isinstance(value, bytes | bytearray):
        return f"{len(value)} bytes"
    if isinstance(value, CTYPES_DATA):
        return f"{with_article(type(value).__name__)} of {ctypes.sizeof(value)} bytes"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return with_article(type(value).__name__)
