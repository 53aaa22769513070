"""A launcher's `__call__`, generated for one signature.

The driver takes about 3 microseconds to launch, and a loop over the parameters would add as much again. So each
kernel gets two straight-line functions. `__call__` knows only our own arrays, given by position. It hands all else
to `mixed`, which also knows keywords, None, and the arrays of PyTorch and CuPy. Neither refuses anything: what they
do not recognise goes to `Launcher._launch`, which has the last word.

Only numbers that we computed go into the source, never a name from an object or a prototype.
"""

import functools
import struct
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from rawconv.abi.c import type_names
from rawconv.abi.packing import scalars
from rawconv.abi.packing.encoders import Encoder
from rawconv.abi.packing.packer import Packer
from rawconv.abi.types import Array, Integer, Opaque, Pointer, Scalar, Struct, TensorMapType, Type, Vector
from rawconv.runtime import arguments
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.core.base import BaseDevice
from rawconv.runtime.interop import foreign
from rawconv.runtime.launcher import Launcher
from rawconv.runtime.launching import observers

_MOST_PARAMETERS = 128  # beyond this, compiling costs more than it is likely to save
_MISSING = object()
_NUMPY_FLOATS = frozenset[type]({np.float16, np.float32, np.float64})
_NUMPY_INTEGERS = frozenset[type](np.dtype(code).type for code in "bBhHiIlLqQ")
_FRAMEWORKS = {1: "torch", 2: "cupy"}  # the bits of `seen`

_SOURCE = """
def __call__(self, {parameters}, /, *rest, **named):
    if {first_is_ours} and not (rest or named or observers):
        try:
            if not ({all_are_ours}):
                give_up()
            slot = self._site.local.slot
            pack_into(slot.buffer, 0, {our_values})
        except Exception:
            pass
        else:
            if slot.ready_for is not self._grid:
                slot.aim(self._grid, self._handle or 0, self._grid)
            fire = slot.prepared.fire
            if status := fire():
                slot.prepared.recover(status)
            return
    mixed(self, {arguments}, rest, named)

def mixed(self, {arguments}, rest, named):
    positional = ({arguments},)
    try:
        if rest or observers:
            give_up()
        if named:
            unused = len(named)
{keywords}
            if unused:
                give_up()
        seen = 0
{checks}
        stream = self._handle
        if stream is None:
            stream = stream_readers[seen](index) if seen else 0
        slot = self._site.local.slot
        pack_into(slot.buffer, 0, {values})
    except Exception:
        pass
    else:
        if slot.grid is not self._grid or slot.stream != stream:
            slot.aim(self._grid, stream, None)
        fire = slot.prepared.fire
        if status := fire():
            slot.prepared.recover(status)
        return
    self._launch(tuple([value for value in positional if value is not missing]) + rest, named)
"""

# In these, # stands for the parameter's number.
_KEYWORD = """
            if a# is missing:
                a# = named[name#]
                unused -= 1"""
_ADDRESS = """
        if type(a#) is DeviceArray and {ours}:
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


class _Recipe(NamedTuple):
    """How the generated functions treat one parameter."""

    code: str  # `struct`'s
    value: str  # an expression for what is packed; of an array, if it is ours and passes `ours`
    ours: str = ""
    check: str = ""  # statements that set v# from any array
    names: tuple[tuple[str, object], ...] = ()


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


def launcher_class(packer: Packer, device: BaseDevice) -> type[Launcher]:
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
        "give_up": _give_up,
    }
    recipes = [_recipe(param.type, device) for param in params]
    layout, end = "<", 0
    for number, (param, recipe, encode) in enumerate(zip(params, recipes, packer.encoders, strict=True)):
        if (param.offset or 0) < end:
            return Launcher  # slots out of order, which no compiler emits
        layout += f"{(param.offset or 0) - end}x{recipe.code}"
        end = (param.offset or 0) + param.size
        names = (*recipe.names, ("name", param.name), ("convert", _converter(param.type, encode, recipe.code)))
        namespace |= {f"{name}{number}": value for name, value in names}
    namespace["pack_into"] = struct.Struct(f"{layout}{packer.size - end}x").pack_into
    exec(_compiled(_source(recipes)), namespace)
    for name in (
        "__call__",
        "mixed",
    ):  # the interpreter tunes a code object to its globals, so each kernel needs a copy
        namespace[name].__code__ = namespace[name].__code__.replace()
    return type(Launcher.__name__, (Launcher,), {"__slots__": (), "__call__": namespace["__call__"]})


def _source(recipes: list[_Recipe]) -> str:
    def each(template: Callable[[_Recipe], str]) -> list[str]:
        return [template(recipe).replace("#", str(number)) for number, recipe in enumerate(recipes) if template(recipe)]

    return _SOURCE.format(
        parameters=", ".join(each(lambda _: "a#=missing")),
        arguments=", ".join(each(lambda _: "a#")),
        first_is_ours=[*each(lambda recipe: recipe.ours and "type(a#) is DeviceArray"), "True"][0],
        all_are_ours=" and ".join(each(lambda recipe: recipe.ours)) or "True",
        our_values=", ".join(each(lambda recipe: recipe.value)),
        keywords="".join(each(lambda _: _KEYWORD)),
        checks="".join(each(lambda recipe: recipe.check)),
        values=", ".join(each(lambda recipe: "v#" if recipe.check else recipe.value)),
    )


def _recipe(kind: Type, device: BaseDevice) -> _Recipe:
    maybe_pointer = isinstance(kind, Opaque) or (isinstance(kind, Integer) and kind.maybe_pointer)
    if kind.size == Pointer().size and (maybe_pointer or isinstance(kind, Pointer)):
        pointee = kind.pointee if isinstance(kind, Pointer) else None
        if pointee is None or isinstance(pointee, Opaque):
            return _array_recipe("a#._home is mark#", device, arguments.ANY_DTYPE)
        element = pointee.element if isinstance(pointee, Vector) else pointee
        if isinstance(element, Scalar):
            recipe = _array_recipe("a#._tag is mark#", device.tag(element.dtype), element.dtype)
            if isinstance(pointee, Scalar):
                return recipe
            alignment = type_names.alignment(pointee)
            ours = f"{recipe.ours} and not a#._address % {alignment}"
            return recipe._replace(ours=ours, check=recipe.check + _ALIGNED.format(alignment=alignment))
    elif isinstance(kind, Scalar | Integer) and (code := scalars.struct_code(kind)):
        plain = "bool" if code == "?" else "float" if code in "efd" else "int"
        return _Recipe(code, f"a# if type(a#) is {plain} else convert#(a#)")
    return _Recipe(f"{kind.size}s", "convert#(a#)")


def _array_recipe(ours: str, mark: object, dtype: str) -> _Recipe:
    names = (("mark", mark), ("dtypes", arguments.known_dtypes[dtype]))
    return _Recipe("Q", "a#._address", ours, _ADDRESS.format(ours=ours), names)


def _holds_device_values(kind: Type, *, inside: bool = False) -> bool:
    match kind:
        case Struct():
            return any(_holds_device_values(field.type, inside=True) for field in kind.fields)
        case Array():
            return _holds_device_values(kind.element, inside=True)
    return isinstance(kind, TensorMapType) or (inside and isinstance(kind, Pointer))


def _converter(kind: Type, encode: Encoder, code: str) -> Callable[[Any], Any]:
    """From a value of a less common type to the one that `struct` packs to the same bytes."""
    unpack, resolver = struct.Struct(f"<{code}").unpack, _NoDeviceValues()
    is_number = isinstance(kind, Scalar | Integer) and code[-1] not in "s?"
    as_they_are = () if not is_number else _NUMPY_FLOATS if code in "efd" else _NUMPY_INTEGERS
    of_its_width = {each for each in _NUMPY_FLOATS | _NUMPY_INTEGERS if each().itemsize == kind.size}
    as_bytes = of_its_width if isinstance(kind, Opaque) else ()

    def convert(value: Any) -> Any:
        if type(value) in as_they_are:
            plain = value
        else:
            (plain,) = unpack(value if type(value) in as_bytes else encode(value, resolver))
        if plain != plain:
            _give_up()  # `struct` would lose a NaN's payload
        return plain

    return convert


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<rawconv launcher>", "exec")


def _give_up() -> None:
    raise LookupError
