"""A launcher's `__call__`, generated for one signature.

The driver takes about 3 microseconds to launch, and a loop over the parameters would add as much again. So each
kernel gets straight-line code that knows the common values: our arrays, PyTorch's and CuPy's, and plain numbers.
It refuses nothing itself. Whatever it does not recognise goes to `Launcher._launch`, which has the last word.
Only numbers that we computed go into the source, never a name from an object or a prototype.
"""

import functools
import struct
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any

from rawconv.abi import c_types, scalars
from rawconv.abi.packer import Encoder, Packer
from rawconv.abi.types import Array, Integer, Opaque, Pointer, Scalar, Struct, TensorMapType, Type, Vector
from rawconv.runtime import arguments, foreign, observers
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.launcher import Launcher

if TYPE_CHECKING:
    from rawconv.runtime.device import Device

_MOST_PARAMETERS = 128  # beyond this, compiling costs more than it is likely to save
_MISSING = object()
_FRAMEWORKS = {1: "torch", 2: "cupy"}  # the bits of `seen`

_CALL = """
def __call__(self, {parameters}/, *rest, **named):
    if rest or named or observers:
        return reroute(self, ({arguments}), rest, named)
    try:
        seen = 0
{checks}
        stream = self._handle
        if stream is None:
            stream = stream_readers[seen](index) if seen else 0
        slot = self._site.local.slot
        pack_into(slot.buffer, 0, {values})
    except Exception:
        slot = None
    if slot is None:
        return self._launch(given(({arguments})), named)
    prepared = slot.prepared
    if slot.grid is not self._grid:
        x, y, z = self._grid
        prepared.set_grid(x, y, z)
        slot.grid = self._grid
    if slot.stream != stream:
        prepared.set_stream(stream)
        slot.stream = stream
    status = prepared.fire()
    if status:
        prepared.recover(status)
"""

_ADDRESS = """
        if type(a#) is DeviceArray and a#.{mark} is mark#:
            v# = a#._address
        elif (type(a#) in tensors and a#.dtype in dtypes# and a#.is_contiguous()
              and a#.is_cuda and a#.get_device() == index):
            v# = a#.data_ptr() or give_up()
            seen |= 1
        elif type(a#) in cupy_arrays and a#.dtype in dtypes# and a#._c_contiguous and a#.data.device_id == index:
            v# = a#.data.ptr
            seen |= 2
        else:
            v# = 0 if a# is None else convert#(a#)"""
_ALIGNED = """
        if v# % {alignment}:
            give_up()"""
_NUMBER = """
        v# = a# if type(a#) is {plain} else convert#(a#)"""
_BYTES = """
        v# = convert#(a#)"""


class _NoDeviceValues:
    """With this resolver an encoder refuses arrays and tensor maps, whose streams only the full checks follow."""

    def address(self, value: Any, kind: Pointer) -> None:
        return None

    def tensor_map(self, value: Any) -> None:
        return None


class _StreamReaders(dict[int, Callable[[int], int]]):
    def __missing__(self, seen: int) -> Callable[[int], int]:
        self[seen] = foreign.stream_reader(_FRAMEWORKS[seen])  # a KeyError for two frameworks in one call
        return self[seen]


def launcher_class(packer: Packer, device: "Device") -> type[Launcher]:
    params = packer.params
    if not 0 < len(params) <= _MOST_PARAMETERS or any(_holds_device_values(param.type) for param in params):
        return Launcher
    namespace: dict[str, Any] = {
        "DeviceArray": DeviceArray,
        "missing": _MISSING,
        "observers": observers.active,
        "index": device.info.index,
        "tensors": arguments.known_types[device.spec, "torch"],
        "cupy_arrays": arguments.known_types[device.spec, "cupy"],
        "stream_readers": _StreamReaders(),
        "given": _given,
        "give_up": _give_up,
        "reroute": _reroute,
    }
    layout, end, checks = "<", 0, []
    for number, (param, encode) in enumerate(zip(params, packer.encoders, strict=True)):
        code, check, names = _plan(param.type, device)
        if (param.offset or 0) < end:
            return Launcher  # slots out of order, which no compiler emits
        layout += f"{(param.offset or 0) - end}x{code}"
        end = (param.offset or 0) + param.size
        checks.append(check.replace("#", str(number)))
        namespace |= {
            f"{name}{number}": value for name, value in (names | {"convert": _converter(encode, code)}).items()
        }
    namespace["pack_into"] = struct.Struct(f"{layout}{packer.size - end}x").pack_into
    numbers = range(len(params))
    source = _CALL.format(
        parameters="".join(f"a{number}=missing, " for number in numbers),
        arguments="".join(f"a{number}, " for number in numbers),
        values=", ".join(f"v{number}" for number in numbers),
        checks="".join(checks),
    )
    exec(_compiled(source), namespace)
    return type(Launcher.__name__, (Launcher,), {"__slots__": (), "__call__": namespace["__call__"]})


def _plan(kind: Type, device: "Device") -> tuple[str, str, dict[str, Any]]:
    """A parameter's `struct` code, the source that checks it, and the names that this source uses."""
    maybe_pointer = isinstance(kind, Opaque) or (isinstance(kind, Integer) and kind.maybe_pointer)
    if kind.size == Pointer().size and (maybe_pointer or isinstance(kind, Pointer)):
        pointee = kind.pointee if isinstance(kind, Pointer) else None
        if pointee is None or isinstance(pointee, Opaque):
            return (
                "Q",
                _ADDRESS.format(mark="_home"),
                {"mark": device, "dtypes": arguments.known_dtypes[arguments.ANY_DTYPE]},
            )
        element = pointee.element if isinstance(pointee, Vector) else pointee
        if isinstance(element, Scalar):
            check = _ADDRESS.format(mark="_tag")
            if isinstance(pointee, Vector):
                check += _ALIGNED.format(alignment=c_types.alignment(pointee))
            return "Q", check, {"mark": device.tag(element.dtype), "dtypes": arguments.known_dtypes[element.dtype]}
    elif isinstance(kind, Scalar | Integer) and (code := scalars.struct_code(kind)):
        return code, _NUMBER.format(plain="bool" if code == "?" else "float" if code in "efd" else "int"), {}
    return f"{kind.size}s", _BYTES, {}


def _holds_device_values(kind: Type, *, inside: bool = False) -> bool:
    match kind:
        case Struct():
            return any(_holds_device_values(field.type, inside=True) for field in kind.fields)
        case Array():
            return _holds_device_values(kind.element, inside=True)
    return isinstance(kind, TensorMapType) or (inside and isinstance(kind, Pointer))


def _converter(encode: Encoder, code: str) -> Callable[[Any], Any]:
    """From a value of a less common type to the one that `struct` packs to the same bytes."""
    unpack, resolver = struct.Struct(f"<{code}").unpack, _NoDeviceValues()

    def convert(value: Any) -> Any:
        (plain,) = unpack(encode(value, resolver))
        return plain if plain == plain else _give_up()  # `struct` would lose a NaN's payload

    return convert


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<rawconv launcher>", "exec")


def _give_up() -> None:
    raise LookupError


def _given(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([value for value in values if value is not _MISSING])


def _reroute(launcher: Launcher, values: tuple[Any, ...], rest: tuple[Any, ...], named: dict[str, Any]) -> None:
    args = _given(values) + rest
    if observers.active:
        launcher._launch(args, named)
    else:
        launcher(*launcher.kernel.packer.bind(args, named))
