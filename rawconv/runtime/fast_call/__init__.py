"""A launcher's `__call__`, generated for one signature.

The driver takes about 3 microseconds to launch, and a loop over the parameters would add as much again. So each
kernel gets two straight-line functions. `__call__` knows only arrays given by position, all ours or all PyTorch's. It
hands all else to `mixed`, which also knows keywords, None, CuPy's arrays, tensor maps and structs. Neither refuses
anything: what they do not recognise goes to `Launcher._launch`, which has the last word.

Only numbers that we computed go into the source, never a name from an object or a prototype.
"""

import functools
import math
import textwrap
from collections.abc import Callable
from types import CodeType
from typing import Any

from rawconv.abi.packing.packer import Packer
from rawconv.runtime import arguments
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.core.base import BaseDevice
from rawconv.runtime.fast_call.recipes import MOST_VALUES, Recipe, Recipes, full_check, give_up, in_order, layout
from rawconv.runtime.fast_call.tensors import Learner
from rawconv.runtime.interop import foreign
from rawconv.runtime.launcher import Launcher
from rawconv.runtime.launching import observers
from rawconv.runtime.tensor_maps import TensorMap

_MISSING = object()
_FRAMEWORKS = {1: "torch", 2: "cupy"}  # the bits of `seen`

_SOURCE = """
def __call__(self, {parameters}, /, *rest, **named):{of_ours}{of_tensors}
    mixed(self, {arguments}, rest, named)

def mixed(self, {arguments}, rest, named):
    positional = ({arguments},)
    try:
        if rest or observers:
            give_up()
        if named:
            unused = len(named){keywords}
            if unused:
                give_up()
        seen = 0{checks}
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
_OF_OURS = """
    if {first_is_ours} and not (rest or named or observers):
        try:
            if not ({all_are_ours}):
                give_up()
            slot = self._site.local.slot
            pack_into(slot.buffer, 0, {values})
        except Exception:
            pass
        else:
            if slot.ready_for is not self._grid:
                slot.aim(self._grid, self._handle or 0, self._grid)
            fire = slot.prepared.fire
            if status := fire():
                slot.prepared.recover(status)
            return"""
_OF_TENSORS = """
    elif type({first}) in tensors and not (rest or named or observers):
        try:
            if not (recognise({arrays}) or ({all_are_tensors} and learn({arrays}))):
                give_up()
            stream = self._handle
            if stream is None:
                stream = torch_stream(index)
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
            return"""
_KEYWORD = """
            if a{0} is missing:
                a{0} = named[name{0}]
                unused -= 1"""


class _StreamReaders(dict[int, Callable[[int], int]]):
    def __missing__(self, seen: int) -> Callable[[int], int]:
        self[seen] = foreign.stream_reader(_FRAMEWORKS[seen])  # a KeyError for two frameworks in one call
        return self[seen]


def launcher_class(packer: Packer, device: BaseDevice) -> type[Launcher]:
    params = packer.params
    offsets = [param.offset or 0 for param in params]
    spans = [(offset, param.size) for offset, param in zip(offsets, params, strict=True)]
    if not 0 < len(params) <= MOST_VALUES or not in_order(spans):
        return Launcher
    if any(param.largest_array for param in params):
        return Launcher  # only the full checks look at an array's size
    maker, recipes = Recipes(device, len(params)), []
    for number, (param, encode) in enumerate(zip(params, packer.encoders, strict=True)):
        recipe = maker.of(number, param.type, encode)
        recipes.append(recipe._replace(multiple_of=math.lcm(recipe.multiple_of, param.multiple_of)))
    namespace: dict[str, Any] = {
        **maker.names,
        **{f"name{number}": param.name for number, param in enumerate(params)},
        "DeviceArray": DeviceArray,
        "TensorMap": TensorMap,
        "missing": _MISSING,
        "observers": observers.active,
        "device": device,
        "index": device.info.index,
        "tensors": arguments.known_types[device.spec, "torch"],
        "cupy_arrays": arguments.known_types[device.spec, "cupy"],
        "stream_readers": _StreamReaders(),
        "give_up": give_up,
        "pack_into": layout(zip(offsets, recipes, strict=True), packer.size).pack_into,
    }
    namespace["learn"] = Learner(namespace).learn
    exec(_compiled(_source(recipes)), namespace)
    # The interpreter tunes a code object to its globals, so each kernel needs a copy.
    for name in ("__call__", "mixed"):
        namespace[name].__code__ = namespace[name].__code__.replace()
    return type(Launcher.__name__, (Launcher,), {"__slots__": (), "__call__": namespace["__call__"]})


def _source(recipes: list[Recipe]) -> str:
    of_ours = of_tensors = ""
    arrays = [recipe for recipe in recipes if recipe.is_array]
    names = [f"a{recipe.number}" for recipe in arrays]
    if all(recipe.is_array or not recipe.check for recipe in recipes):
        of_ours = _OF_OURS.format(
            first_is_ours=f"type({names[0]}) is DeviceArray" if arrays else "True",
            all_are_ours=" and ".join(recipe.ours for recipe in arrays) or "True",
            values=_values(recipes, "{}._address"),
        )
    if of_ours and arrays:
        of_tensors = _OF_TENSORS.format(
            first=names[0],
            arrays=", ".join(names),
            all_are_tensors=" and ".join(recipe.tensor for recipe in arrays),
            values=_values(recipes, "{}.data_ptr() or give_up()"),
        )
    return _SOURCE.format(
        parameters=", ".join(f"a{recipe.number}=missing" for recipe in recipes),
        arguments=", ".join(f"a{recipe.number}" for recipe in recipes),
        of_ours=of_ours,
        of_tensors=of_tensors,
        keywords="".join(_KEYWORD.format(recipe.number) for recipe in recipes),
        checks=textwrap.indent("".join(map(full_check, recipes)), " " * 8),
        values=", ".join(recipe.value for recipe in recipes),
    )


def _values(recipes: list[Recipe], address: str) -> str:
    """What is packed, with no statement before it. `address` reads an array's."""
    values = []
    for recipe in recipes:
        value = address.format(f"a{recipe.number}") if recipe.is_array else recipe.value
        values.append(
            value if recipe.multiple_of == 1 else f"give_up() if (v := {value}) % {recipe.multiple_of} else v"
        )
    return ", ".join(values)


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<rawconv launcher>", "exec")
