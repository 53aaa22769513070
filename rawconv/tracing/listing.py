"""A launch as one line. A program may launch every few microseconds, so each kernel's format is worked out once."""

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence

from rawconv.abi.signature import Signature
from rawconv.abi.types import Array, Integer, Opaque, Pointer, Scalar, Struct, TensorMapType, Type, Vector, members
from rawconv.objects.explain import values as argument_values
from rawconv.text import counted, printable, shortened
from rawconv.tracing.function import PLAIN, Extras, Values

_LONGEST_NAME = 160
_LONGEST_VALUE = 600
_ITEMS_SHOWN = 16
_WORDS_SHOWN = 4
_REMEMBERED_VALUES = 16  # of each parameter
_LARGEST_PLAIN_NUMBER = 1 << 24  # untyped bytes above this are more likely a float or an address

Show = Callable[[bytes], str]


class Format:
    def __init__(self, device: str, signature: Signature) -> None:
        self._is_shown = [not param.is_automatic for param in signature.explicit]
        self._params = list(itertools.compress(signature.explicit, self._is_shown))
        self._writers = [functools.lru_cache(_REMEMBERED_VALUES)(_writer(param.type)) for param in self._params]
        names = (f"{printable(param.name)}=" if param.name else "" for param in self._params)
        head = f"{device} {shortened(signature.short_name, _LONGEST_NAME)}".replace("%", "%%")
        self._template = f"{head}[%s]({', '.join(name.replace('%', '%%') + '%s' for name in names)})"

    def line(self, shape: Sequence[int], stream: int, values: Values, extras: Extras) -> str:
        settings, shown = _settings(*shape, stream), itertools.compress(values, self._is_shown)
        if extras is not PLAIN:
            settings += _rare_settings(*extras[:4])
            if extras.labels:
                pairs = zip(self._params, shown, strict=True)
                return self._template % (settings, *(_show(param.type, value, extras.labels) for param, value in pairs))
        return self._template % (settings, *map(operator.call, self._writers, shown))


@functools.lru_cache(maxsize=1024)
def _settings(x: int, y: int, z: int, across: int, down: int, deep: int, shared: int, stream: int) -> str:
    text = f"grid={x, y, z}, block={across, down, deep}"
    return text + (f", shared={shared}" if shared else "") + (f", stream={stream:#x}" if stream else "")


@functools.lru_cache(maxsize=256)
def _rare_settings(*options: object) -> str:
    return "".join(f", {name}={value}" for name, value in zip(Extras._fields, options, strict=False) if value)


def _writer(kind: Type) -> Show:
    if isinstance(kind, Pointer):
        return _pointer
    if isinstance(kind, Opaque | Integer | TensorMapType):
        return _untyped_writer(kind)
    if type(kind) is Scalar and kind.dtype.startswith(("int", "uint")):
        signed = kind.dtype.startswith("int")
        return lambda data: str(int.from_bytes(data, "little", signed=signed))
    return lambda data: shortened(_show(kind, data, {}), _LONGEST_VALUE)


def _pointer(data: bytes) -> str:
    address = int.from_bytes(data, "little")
    return hex(address) if address else "null"


def _integer(data: bytes) -> str:
    number = int.from_bytes(data, "little", signed=True)
    return str(number) if number < 1 << 40 else hex(number)


def _unknown_number(data: bytes) -> str:
    number = int.from_bytes(data, "little", signed=True)
    if abs(number) < _LARGEST_PLAIN_NUMBER:
        return str(number)
    bits = hex(int.from_bytes(data, "little"))
    real = struct.unpack("<f" if len(data) == 4 else "<d", data)[0]
    return f"{bits} ({real:.7g})" if 1e-20 < abs(real) < 1e20 else bits


@functools.lru_cache(maxsize=1024)
def _untyped_writer(kind: Opaque | Integer | TensorMapType) -> Show:
    if isinstance(kind, Integer):
        return _integer
    if isinstance(kind, TensorMapType):
        return lambda data: f"tensor map of {_pointer(data[:8])}"
    if kind.size in (1, 2, 4, 8) and not kind.name:
        return _unknown_number
    width = next(width for width in (8, 4, 2, 1) if kind.size % width == 0)
    count = min(kind.size // width, _WORDS_SHOWN)
    unpack = struct.Struct(f"<{count}{'QIHB'[(8, 4, 2, 1).index(width)]}").unpack_from
    template = f"<{counted(kind.size, 'byte')}{' %#x' * count}{' ...' * (count * width < kind.size)}>"
    return lambda data: template % unpack(data)


def _show(kind: Type, data: bytes, labels: Mapping[int, str]) -> str:
    if isinstance(kind, Struct | Array | Vector):
        parts: list[str] = []
        for step, offset, member in members(kind):
            if len(parts) == _ITEMS_SHOWN and not isinstance(kind, Struct):
                parts.append("...")
                break
            name = f"{printable(step[1:])}=" if isinstance(kind, Struct) else ""
            parts.append(name + _show(member, data[offset : offset + member.size], labels if name else {}))
        return f"{{{', '.join(parts)}}}" if isinstance(kind, Struct) else f"[{', '.join(parts)}]"
    key = int.from_bytes(data, "little")
    if key in labels and not (isinstance(kind, Scalar) or len(data) < Pointer().size):
        return labels[key]
    if isinstance(kind, Pointer | Opaque | Integer | TensorMapType):
        return _writer(kind)(data)
    return printable(argument_values.show(kind, data))
