"""What the tests' programs use in place of a framework: the stand-in driver through ctypes, and nothing of rawconv."""

import ctypes
import os
import struct
from ctypes import byref, c_size_t, c_uint64, c_void_p

cuda = ctypes.CDLL(os.environ["RAWCONV_CUDA_LIBRARY"])
cuda.cuInit(0)
with open(os.environ["KERNELS"], "rb") as file:
    PTX = file.read()
SYMBOLS = {"scale": b"_Z5scalefPfi", "gather": b"_Z6gather3Job", "sample": b"_Z6sampley"}


def made(function, *args):
    handle = c_void_p()
    assert not getattr(cuda, function)(byref(handle), *args)
    return handle


module = made("cuModuleLoadDataEx", PTX, 0, None, None)
scale, gather, sample = (made("cuModuleGetFunction", module, symbol) for symbol in SYMBOLS.values())


def upload(address, form, *values):
    cuda.cuMemcpyHtoD_v2(c_uint64(address), struct.pack(form, *values), c_size_t(struct.calcsize(form)))
    return address


def array(form, *values):
    return upload(made("cuMemAlloc_v2", c_size_t(struct.calcsize(form))).value, form, *values)


def values(address, form):
    return struct.unpack(form, ctypes.string_at(address, struct.calcsize(form)))


def table(**packed):
    """Keywords such as f=2.5 give each argument's format and value."""
    kept = [ctypes.create_string_buffer(struct.pack(form.rstrip("_"), *each), 64) for form, each in packed.items()]
    pointers = (c_void_p * len(kept))(*map(ctypes.addressof, kept))
    pointers.kept = kept
    return pointers


def launch(kernel, arguments, block=32, stream=0):
    return cuda.cuLaunchKernel(kernel, 1, 1, 1, block, 1, 1, 0, c_void_p(stream), arguments, None)


def scale_by(a, x, n, **options):
    return launch(scale, table(f=[a], Q=[x], i=[n]), **options)
