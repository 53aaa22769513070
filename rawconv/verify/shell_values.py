"""Kernel arguments as they are written on a command line."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv import host_memory
from rawconv.abi.signature import Param
from rawconv.abi.types import Array, Enumeration, Pointer, Scalar, Struct, Type, Vector
from rawconv.errors import ArgumentError, FormatError, OutOfMemoryError
from rawconv.numerics import dtypes
from rawconv.storage import atomic_writer

Shape = tuple[int, ...]

INTEGER_RANGE = 4  # generated integers are this small, so that sums of their products are exact
_NAMED = re.compile(r"([A-Za-z_][\w.]*)=(.*)", re.DOTALL)
_FILE = re.compile(r"(.*\.npy)(?::(\w+))?", re.DOTALL)
_SHORT_TYPE = re.compile(r"([fiu])(8|16|32|64)")
_TYPE_PREFIXES = {"f": "float", "i": "int", "u": "uint"}
_WORDS = {"null": None, "true": True, "false": False}
_GENERATORS: dict[str, Callable[[np.random.Generator, Shape], NDArray[Any]]] = {
    "out": lambda random, shape: np.zeros(shape, np.uint8),
    "zeros": lambda random, shape: np.zeros(shape, np.uint8),
    "ones": lambda random, shape: np.ones(shape, np.uint8),
    "arange": lambda random, shape: np.arange(math.prod(shape)).reshape(shape),
    "random": lambda random, shape: random.standard_normal(shape, np.float32),
    "integers": lambda random, shape: random.integers(-INTEGER_RANGE, INTEGER_RANGE + 1, shape, np.int8),
}


class ShellArguments:
    """`args` and `kwargs` for a launch, and the buffers among them that were written as `out:`."""

    def __init__(self, params: Sequence[Param], words: Sequence[str], seed: int = 0) -> None:
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.outputs: list[NDArray[Any]] = []
        self._random = np.random.default_rng(seed)
        for word in words:
            if named := _NAMED.fullmatch(word):
                self._add_named(params, named[1], named[2])
            elif self.kwargs:
                raise ArgumentError(f"{word!r} has no name, but follows an argument that has one")
            else:
                self.args.append(
                    self._value(word, params[len(self.args)].type if len(self.args) < len(params) else None)
                )

    def _add_named(self, params: Sequence[Param], path: str, text: str) -> None:
        first, *fields = path.split(".")
        kind = next((param.type for param in params if param.name == first), None)
        holder, name = self.kwargs, first
        for field in fields:
            members = kind.fields if isinstance(kind, Struct) else ()
            kind = next((member.type for member in members if member.name == field), None)
            holder, name = holder.setdefault(name, {}), field
            if not isinstance(holder, dict):
                break
        if not isinstance(holder, dict) or name in holder:
            raise ArgumentError(f"{path} is given twice")
        holder[name] = self._value(text, kind)

    def _value(self, text: str, kind: Type | None) -> Any:
        pointee = kind.pointee if isinstance(kind, Pointer) else None
        pointee = pointee.element if isinstance(pointee, Vector) else pointee
        element = dtypes.resolve(pointee.dtype) if isinstance(pointee, Scalar) else None
        head, _, rest = text.partition(":")
        if _FILE.fullmatch(text):
            return load(text, element)
        if text in _WORDS:
            return _WORDS[text]
        if head in _GENERATORS:
            return self._generate(head, rest, element)
        if head == "hex":
            try:
                return bytes.fromhex(rest)
            except ValueError:
                raise ArgumentError(f"{text!r}: expected pairs of hexadecimal digits") from None
        if isinstance(kind, Enumeration) and text.isidentifier():
            return text
        if isinstance(kind, Array | Vector):
            return [self._value(item, kind.element) for item in text.split(",")]
        return _typed_number(_dtype(head), rest) if rest else _number(text)

    def _generate(self, generator: str, text: str, element: np.dtype[Any] | None) -> NDArray[Any]:
        type_name, _, size = text.rpartition(":")
        dtype = _dtype(type_name) if type_name else element
        if dtype is None or not re.fullmatch(r"\d{1,18}([x,]\d{1,18}){0,15}", size):
            raise ArgumentError(f"'{generator}:{text}' needs a type and a shape, as in {generator}:float32:64x128")
        shape = tuple(map(int, re.split("[x,]", size)))
        if math.prod(filter(None, shape)) * dtype.itemsize > host_memory.capacity():
            raise OutOfMemoryError(f"'{generator}:{text}' is larger than this machine's memory")
        if generator == "random" and not dtypes.is_float(dtype):
            generator = "integers"
        values = _GENERATORS[generator](self._random, shape)
        array = (np.abs(values) if dtype.name.startswith("uint") else values).astype(dtype)
        if generator == "out":
            self.outputs.append(array)
        return array


def load(text: str, element: np.dtype[Any] | None = None) -> NDArray[Any]:
    """`file.npy` or `file.npy:TYPE`. The format has no name for ml_dtypes' types, so those take TYPE, or `element`."""
    match = _FILE.fullmatch(text)
    path, stated = (match[1], match[2]) if match else (text, None)
    try:
        array: NDArray[Any] = np.array(np.lib.format.open_memmap(path, "r"), order="C")
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, SyntaxError, OverflowError) as error:
        raise FormatError(f"{path} is not a .npy file of numbers: {error}") from None
    untyped = array.dtype.kind == "V" and array.dtype.names is None
    wanted = _dtype(stated) if stated else element if untyped else None
    if wanted is not None and wanted.itemsize != array.itemsize:
        raise FormatError(f"{path} has elements of {array.itemsize} bytes, so they are not {wanted}")
    return array if wanted is None else array.view(wanted)


def save(path: str, array: NDArray[Any]) -> None:
    foreign = array.dtype.type.__module__.startswith("ml_dtypes")
    with atomic_writer(path) as file:
        np.save(file, array.view(f"V{array.itemsize}") if foreign else array, allow_pickle=False)


def _dtype(name: str) -> np.dtype[Any]:
    """Here f32 and i8 count bits, as GPU programmers do and NumPy does not."""
    short = _SHORT_TYPE.fullmatch(name)
    return dtypes.resolve(
        _TYPE_PREFIXES[short[1]] + short[2] if short else {"float": "float32", "int": "int32"}.get(name, name)
    )


def _number(text: str) -> int | float | complex:
    for parse in (lambda: int(text), lambda: int(text, 0), lambda: float(text), lambda: complex(text)):
        try:
            number: int | float | complex = parse()
        except ValueError:
            continue
        return number
    raise ArgumentError(
        f"cannot make an argument of {text!r}: expected a number, TYPE:NUMBER, FILE.npy, null, hex:BYTES, "
        f"or one of {', '.join(_GENERATORS)} followed by :TYPE:SHAPE"
    )


def _typed_number(dtype: np.dtype[Any], text: str) -> Any:
    number = _number(text)
    is_inexact = dtype.kind == "c" or (dtypes.is_float(dtype) and not isinstance(number, complex))
    if isinstance(number, complex) and not is_inexact:
        raise ArgumentError(f"{text} does not fit {dtype}")
    try:
        with np.errstate(over="ignore"):
            value = np.array(number).astype(dtype)[()] if is_inexact else np.array(number, dtype)[()]
        fits = np.isfinite(value) == np.isfinite(complex(number)) if is_inexact else value == number
    except (OverflowError, ValueError, TypeError):
        fits = False
    if not fits:
        raise ArgumentError(f"{text} does not fit {dtype}")
    return value
