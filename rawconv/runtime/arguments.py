"""The checks on a call's arrays and tensor maps, and the streams that they bring."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rawconv.abi import host_structs
from rawconv.abi.c import type_names
from rawconv.abi.comparison import first_difference
from rawconv.abi.packing.refusal import Refusal, with_article
from rawconv.abi.spelling import spell
from rawconv.abi.types import Array, Integer, Opaque, Pointer, Scalar, Struct, Type, Vector
from rawconv.errors import ArgumentError
from rawconv.numerics import dtypes
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.core.base import BaseDevice
from rawconv.runtime.interop import foreign
from rawconv.runtime.interop.foreign import ArrayInfo
from rawconv.runtime.pointers import ptr
from rawconv.runtime.tensor_maps import TensorMap

# What the full checks have met, so that the quick ones know it next time without importing any framework.
known_types: dict[tuple[str, str], set[type]] = collections.defaultdict(set)  # by device and framework
known_dtypes: dict[str, set[Any]] = collections.defaultdict(set)  # a framework's own dtype objects, by name
ANY_DTYPE = "any"
# A struct is slow to hash, so it goes by its id, which holding it here keeps unique.
_approved_records: dict[tuple[np.dtype[Any], int], Type] = {}
_MOST_APPROVED = 1024
_WIDEST_LOAD = 16  # kernels declare int4* to load anything so many bytes at a time

_HOW_TO_CONVERT = {"torch": "{name}.to(torch.%s)"}
_HOW_TO_COMPACT = {"torch": "{name}.contiguous()", "cupy": "cupy.ascontiguousarray({name})"}


class Arguments:
    """Resolves the device values of one call."""

    def __init__(self, device: BaseDevice) -> None:
        self.device = device
        self.streams: list[int] = []  # the frameworks' current streams, each once
        self.must_wait = False  # an array's library cannot be told to wait for the kernel, so the host does

    def address(self, value: Any, kind: Pointer) -> int | None:
        if type(value) is DeviceArray and value._home is self.device:
            pointee = kind.pointee
            if pointee is None or (type(pointee) is Scalar and value._tag is self.device.tag(pointee.dtype)):
                return value._address
        waived = isinstance(value, ptr)
        if waived:
            value = value.target
            if isinstance(value, int):
                return value
        found = self._admit(value)
        if found is None:
            return None
        if not waived:
            if found.read_only and kind.pointee is not None and not kind.const:
                advice = "Declare the parameter const, or pass rc.ptr({name}) if the kernel only reads it."
                raise Refusal("a read-only array", "one that may be written to", advice)
            _check_layout(found, None if kind.inferred and _serves_as(found.dtype, kind.pointee) else kind.pointee)
            _remember(found)
        return found.address

    def tensor_map(self, value: Any) -> bytes | None:
        if not isinstance(value, TensorMap):
            return None
        if type(value.array) is DeviceArray and value.device is self.device and not value.array.freed:
            return value.data
        found = self._admit(value.array)
        if found is None or found.address != value.address:
            raise Refusal("a tensor map whose array has moved", "one made since", "Make it again.")
        _remember(found)
        return value.data

    def _admit(self, value: Any) -> ArrayInfo | None:
        if isinstance(value, DeviceArray) and value.freed:
            raise Refusal("an array that was freed", "a live array")
        try:
            found = foreign.describe(value)
        except ArgumentError as error:
            raise Refusal(with_article(type(value).__name__), "a device array", f"Here {error}.") from None
        if found is None:
            return None
        if not found.is_on(self.device):
            place = "in host memory" if found.device == "cpu" and found.framework != "rawconv" else f"on {found.device}"
            raise Refusal(f"an array {place}", f"one on {self.device}", "Copy it there with dev.array({name}).")
        if found.stream is not None and found.stream not in self.streams:
            self.streams.append(found.stream)
        self.must_wait |= found.framework in ("jax", "other") and not found.stream
        return found


def _check_layout(found: ArrayInfo, pointee: Type | None) -> None:
    if not found.contiguous:
        compact = _HOW_TO_COMPACT.get(found.framework, "{name}.copy()")
        raise Refusal(
            f"a strided array (shape {found.shape}, strides {found.strides} in bytes)",
            "a contiguous one",
            f"Copy it with {compact}, or pass rc.ptr({{name}}) if the kernel follows the strides.",
        )
    if pointee is None:
        return
    if not _holds(found.dtype, pointee):
        element = _element(pointee)
        if isinstance(element, Scalar):
            convert = _HOW_TO_CONVERT.get(found.framework, '{name}.astype("%s")') % element.dtype
            expected, advice = element.dtype, f"Convert it with {convert}, or declare the parameter as void*."
        else:
            expected = f"elements of {element.size} bytes, for {spell(element)}"
            advice = "Pass rc.ptr({name}) to waive this check, or declare the parameter as void*."
        raise Refusal(f"{with_article(str(found.dtype))} array", expected, advice)
    if found.dtype.names is not None:
        _check_records(found.dtype, pointee)
    needed = type_names.alignment(pointee)
    if needed and found.address % needed:
        raise Refusal(f"an array at {found.address:#x}", f"one aligned to {needed} bytes, for {spell(pointee)}")


def _check_records(dtype: np.dtype[Any], pointee: Type) -> None:
    key = dtype, id(pointee)
    if key not in _approved_records:
        if difference := first_difference(host_structs.from_dtype(dtype), pointee, "the dtype"):
            raise Refusal("an array of records", f"the layout of {spell(pointee)}", f"Here {difference}.")
        if len(_approved_records) >= _MOST_APPROVED:
            _approved_records.clear()
        _approved_records[key] = pointee


def _element(kind: Type) -> Type:
    return _element(kind.element) if isinstance(kind, Array | Vector) else kind


def _serves_as(dtype: np.dtype[Any], pointee: Type | None) -> bool:
    """What a kernel that declares another element type is passed all the time: storage, and the other sign."""
    if pointee is None or dtype.names is not None:
        return False
    element = _element(pointee)
    if isinstance(element, Integer) or (isinstance(element, Scalar) and not dtypes.is_float(element.dtype)):
        if element.size == 1 or (isinstance(pointee, Vector) and pointee.size == _WIDEST_LOAD):
            return True
        return dtype.itemsize == element.size and (dtype.kind in "iu" or element == Scalar("uint16", 2))
    return isinstance(element, Struct) or (dtype.kind == "u" and dtype.itemsize == element.size < 4)


def _holds(dtype: np.dtype[Any], pointee: Type) -> bool:
    element, name = _element(pointee), dtypes.name_of(dtype)
    if isinstance(element, Opaque):
        return True
    if dtype.kind == "V" and dtype.type is np.void:
        return dtype.itemsize == pointee.size
    match element:
        case Scalar() if dtype.kind == "c" and isinstance(pointee, Vector):
            return pointee.count == 2 and dtype.itemsize == pointee.size and dtypes.is_float(element.dtype)
        case Scalar():
            return name == element.dtype
        case Integer() | Pointer():
            return dtype.itemsize == element.size and dtype.kind in "iuS"
    return name == "uint8"  # the bytes of structs or tensor maps


def _remember(found: ArrayInfo) -> None:
    # Complex tensors may be lazily conjugated, and subclasses may hold anything, so those always get the full checks.
    kind = type(found.source)
    if found.framework not in ("torch", "cupy") or found.device == "cpu" or found.dtype.kind == "c":
        return
    if kind.__module__.partition(".")[0] == found.framework and kind.__name__ in ("Tensor", "Parameter", "ndarray"):
        known_types[found.device, found.framework].add(kind)
        known_dtypes[dtypes.name_of(found.dtype)].add(found.source.dtype)
        known_dtypes[ANY_DTYPE].add(found.source.dtype)


def owners(value: Any) -> Iterator[object]:
    """What must stay alive for the addresses in an argument to stay valid."""
    if isinstance(value, DeviceArray):
        yield value.owner
    elif isinstance(value, ptr):
        yield from owners(value.target)
    elif isinstance(value, TensorMap):
        yield from owners(value.array)
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from owners(item)
    else:
        yield value
