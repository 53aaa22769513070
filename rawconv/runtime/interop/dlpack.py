"""DLPack capsules, in and out, with no compiled code of ours."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from rawconv.numerics import dtypes
from rawconv.runtime.core import shapes

DEVICE_TYPES = {"cpu": 1, "cuda": 2, "hip": 10}
CUDA_MANAGED = 13
HOST = (DEVICE_TYPES["cpu"], 0)
NO_SYNCHRONISATION = -1

_CAPSULE_NAME = b"dltensor"
_SIZED_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_EIGHT_BIT_FLOATS = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_NAMES = {(code, bits): f"{stem}{bits}" for code, stem in _SIZED_CODES.items() for bits in (8, 16, 32, 64, 128)}
_NAMES |= {(6, 8): "bool"} | {(code, 8): f"float8_{name}" for code, name in enumerate(_EIGHT_BIT_FLOATS, 7)}
_CODES = {name: code for (code, _), name in _NAMES.items()}
_CARRIERS = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Tensor(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]
    device: tuple[int, int]


class _Carrier:
    def __init__(self, tensor: Tensor, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.address or 1, False),
            "shape": tensor.shape,
            "strides": tensor.strides,
            "typestr": np.dtype(_CARRIERS[tensor.dtype.itemsize]).str,
        }


def export(tensor: Tensor, owner: object) -> object:
    """A capsule that keeps `owner` alive.

    A deleter written in Python crashes if it runs during an exception or at exit. So NumPy makes the capsule, with
    its own deleter, for an array that it never reads, and we then correct the device and the element type.
    """
    code = _CODES.get(dtypes.name_of(tensor.dtype))
    if code is None:
        raise BufferError(f"DLPack has no element type {tensor.dtype}")
    capsule = np.asarray(_Carrier(tensor, owner)).__dlpack__()
    described = _DLTensor.from_address(_capsule_pointer(capsule, _CAPSULE_NAME))
    described.data, described.code = tensor.address, code
    described.device_type, described.device_id = tensor.device
    return capsule


def read(capsule: object) -> Tensor:
    """What a capsule describes. It is not consumed, so it still frees its tensor when it goes."""
    described = _DLTensor.from_address(_capsule_pointer(capsule, _CAPSULE_NAME))
    name = _NAMES.get((described.code, described.bits))
    if name is None or described.lanes != 1:
        raise BufferError(f"its DLPack element type (code {described.code}, {described.bits} bits) is unknown")
    dtype, axes = dtypes.resolve(name), range(described.ndim)
    shape = tuple(described.shape[axis] for axis in axes)
    if described.strides:
        strides = tuple(described.strides[axis] * dtype.itemsize for axis in axes)
    else:
        strides = shapes.dense_strides(shape, dtype.itemsize)
    address = (described.data or 0) + described.byte_offset
    return Tensor(address, shape, strides, dtype, (described.device_type, described.device_id))
