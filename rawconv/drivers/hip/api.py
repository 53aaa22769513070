"""The part of HIP's C interface that rawconv calls. It is the same in HIP 5, 6 and 7; names are the headers' own."""

import ctypes
import functools
from collections.abc import Mapping
from ctypes import POINTER, c_char, c_char_p, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from enum import IntEnum
from typing import Any, NoReturn

from rawconv.drivers.hip import library as hip_library
from rawconv.errors import ArgumentError, DeviceError, Error, KernelError, LoadError, NoDeviceError, OutOfMemoryError
from rawconv.text import from_c


class Status(IntEnum):
    hipSuccess = 0
    hipErrorOutOfMemory = 2
    hipErrorInvalidConfiguration = 9
    hipErrorNoDevice = 100
    hipErrorInvalidDevice = 101
    hipErrorInvalidImage = 200
    hipErrorNoBinaryForGpu = 209
    hipErrorInvalidKernelFile = 218
    hipErrorSharedObjectInitFailed = 303
    hipErrorNotFound = 500
    hipErrorNotReady = 600
    hipErrorIllegalAddress = 700
    hipErrorLaunchOutOfResources = 701
    hipErrorLaunchTimeOut = 702
    hipErrorAssert = 710
    hipErrorLaunchFailure = 719
    hipErrorCooperativeLaunchTooLarge = 720


class Constant:
    hipDeviceAttributeCooperativeLaunch = 10
    hipDeviceAttributeL2CacheSize = 19
    hipDeviceAttributeMaxBlockDimX = 26
    hipDeviceAttributeMaxBlockDimY = 27
    hipDeviceAttributeMaxBlockDimZ = 28
    hipDeviceAttributeMaxGridDimX = 29
    hipDeviceAttributeMaxGridDimY = 30
    hipDeviceAttributeMaxGridDimZ = 31
    hipDeviceAttributeMaxThreadsPerBlock = 56
    hipDeviceAttributeMultiprocessorCount = 63
    hipDeviceAttributeMaxSharedMemoryPerBlock = 74
    hipDeviceAttributeWarpSize = 87
    HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0
    HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1
    HIP_FUNC_ATTRIBUTE_NUM_REGS = 4
    HIP_LAUNCH_PARAM_BUFFER_POINTER = 1
    HIP_LAUNCH_PARAM_BUFFER_SIZE = 2
    HIP_LAUNCH_PARAM_END = 3  # CUDA's is 0
    hipHostMallocPortable = 1
    hipStreamDefault = 0
    hipStreamCaptureModeRelaxed = 2
    hipStreamCaptureStatusActive = 1


class DeviceProperties(ctypes.Structure):
    """hipDeviceProp_t of HIP 5, which later versions keep as hipDeviceProp_tR0000. No attribute gives the target."""

    _fields_ = (
        ("name", c_char * 256),
        ("totalGlobalMem", c_size_t),
        ("_unused_before", c_char * 132),
        ("gcnArchName", c_char * 256),
        ("_unused_after", c_char * 140),
    )


_int_out, _size_out, _handle_out = POINTER(c_int), POINTER(c_size_t), POINTER(c_void_p)
_launch = (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p))

# Each function's result, then its parameters.
PROTOTYPES: Mapping[str, tuple[Any, ...]] = {
    "hipInit": (c_int, c_uint),
    "hipRuntimeGetVersion": (c_int, _int_out),
    "hipGetErrorName": (c_char_p, c_int),
    "hipGetErrorString": (c_char_p, c_int),
    "hipGetLastError": (c_int,),
    "hipGetDeviceCount": (c_int, _int_out),
    "hipGetDevice": (c_int, _int_out),
    "hipSetDevice": (c_int, c_int),
    "hipGetDevicePropertiesR0000": (c_int, POINTER(DeviceProperties), c_int),
    "hipDeviceGetAttribute": (c_int, _int_out, c_int, c_int),
    "hipDeviceGetPCIBusId": (c_int, c_char_p, c_int, c_int),
    "hipDeviceSynchronize": (c_int,),
    "hipMemGetInfo": (c_int, _size_out, _size_out),
    "hipMalloc": (c_int, _handle_out, c_size_t),
    "hipFree": (c_int, c_void_p),
    "hipMemGetAddressRange": (c_int, _handle_out, _size_out, c_void_p),
    "hipHostMalloc": (c_int, _handle_out, c_size_t, c_uint),
    "hipHostFree": (c_int, c_void_p),
    "hipMemcpyHtoDAsync": (c_int, c_void_p, c_void_p, c_size_t, c_void_p),
    "hipMemcpyDtoHAsync": (c_int, c_void_p, c_void_p, c_size_t, c_void_p),
    "hipMemcpyDtoDAsync": (c_int, c_void_p, c_void_p, c_size_t, c_void_p),
    "hipMemsetAsync": (c_int, c_void_p, c_int, c_size_t, c_void_p),
    "hipStreamCreateWithFlags": (c_int, _handle_out, c_uint),
    "hipStreamDestroy": (c_int, c_void_p),
    "hipStreamSynchronize": (c_int, c_void_p),
    "hipStreamQuery": (c_int, c_void_p),
    "hipStreamWaitEvent": (c_int, c_void_p, c_void_p, c_uint),
    "hipEventCreate": (c_int, _handle_out),
    "hipEventDestroy": (c_int, c_void_p),
    "hipEventRecord": (c_int, c_void_p, c_void_p),
    "hipEventSynchronize": (c_int, c_void_p),
    "hipEventQuery": (c_int, c_void_p),
    "hipEventElapsedTime": (c_int, POINTER(c_float), c_void_p, c_void_p),
    "hipStreamBeginCapture": (c_int, c_void_p, c_int),
    "hipThreadExchangeStreamCaptureMode": (c_int, _int_out),
    "hipStreamEndCapture": (c_int, c_void_p, _handle_out),
    "hipStreamGetCaptureInfo": (c_int, c_void_p, _int_out, POINTER(c_ulonglong)),
    "hipGraphInstantiateWithFlags": (c_int, _handle_out, c_void_p, c_ulonglong),
    "hipGraphLaunch": (c_int, c_void_p, c_void_p),
    "hipGraphDestroy": (c_int, c_void_p),
    "hipGraphExecDestroy": (c_int, c_void_p),
    "hipModuleLoadData": (c_int, _handle_out, c_void_p),
    "hipModuleUnload": (c_int, c_void_p),
    "hipModuleGetGlobal": (c_int, _handle_out, _size_out, c_void_p, c_char_p),
    "hipModuleGetFunction": (c_int, _handle_out, c_void_p, c_char_p),
    "hipFuncGetAttribute": (c_int, _int_out, c_int, c_void_p),
    "hipModuleLaunchKernel": (c_int, *_launch, POINTER(c_void_p)),
    "hipModuleLaunchCooperativeKernel": (c_int, *_launch),
}
NAMES_IN_HIP_5 = {"hipGetDevicePropertiesR0000": "hipGetDeviceProperties"}
ABSENT_FROM_EARLY_HIP_5 = frozenset({"hipModuleLaunchCooperativeKernel", "hipThreadExchangeStreamCaptureMode"})

_ERROR_CLASSES: Mapping[int, type[Error]] = {
    Status.hipErrorOutOfMemory: OutOfMemoryError,
    Status.hipErrorNoDevice: NoDeviceError,
    Status.hipErrorInvalidImage: LoadError,
    Status.hipErrorNoBinaryForGpu: LoadError,
    Status.hipErrorInvalidKernelFile: LoadError,
    Status.hipErrorSharedObjectInitFailed: LoadError,
    Status.hipErrorNotFound: LoadError,
    Status.hipErrorInvalidConfiguration: ArgumentError,
    Status.hipErrorLaunchOutOfResources: ArgumentError,
    Status.hipErrorCooperativeLaunchTooLarge: ArgumentError,
    Status.hipErrorIllegalAddress: KernelError,
    Status.hipErrorLaunchTimeOut: KernelError,
    Status.hipErrorAssert: KernelError,
    Status.hipErrorLaunchFailure: KernelError,
}


class Api:
    """A loaded libamdhip64."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.functions: dict[str, Any] = {}
        for name, (result, *parameters) in PROTOTYPES.items():
            symbol = name if hasattr(library, name) else NAMES_IN_HIP_5.get(name, name)
            if hasattr(library, symbol):
                self.functions[name] = ctypes.CFUNCTYPE(result, *parameters)((symbol, library))
            elif name not in ABSENT_FROM_EARLY_HIP_5:
                raise DeviceError(f"{library._name} has no {name}; rawconv needs HIP 5 or later")

    def call(self, name: str, *args: Any, doing: str = "") -> None:
        if status := self.functions[name](*args):
            self.fail(status, doing or name)

    def get(self, name: str, *args: Any, doing: str = "") -> Any:
        """Call a function whose first parameter receives its result."""
        result = PROTOTYPES[name][1]._type_()
        self.call(name, ctypes.byref(result), *args, doing=doing)
        return result.value

    def fail(self, status: int, doing: str) -> NoReturn:
        self.forget_error()
        name, text = (from_c(self.functions[query](status)) for query in ("hipGetErrorName", "hipGetErrorString"))
        cause = f"{name} ({status})" if text == name else f"{text} ({name}, {status})"
        raise _ERROR_CLASSES.get(status, DeviceError)(f"{doing}: {cause}")

    def forget_error(self) -> None:
        """HIP keeps a thread's last error, and PyTorch would report it as its own."""
        self.functions["hipGetLastError"]()

    def version(self) -> str:
        major, rest = divmod(self.get("hipRuntimeGetVersion"), 10_000_000)
        return f"{major}.{rest // 100_000}"


@functools.cache
def load() -> Api:
    try:
        return Api(hip_library.load("amdhip64"))
    except FileNotFoundError as error:
        raise NoDeviceError(str(error)) from None
    except OSError as error:
        raise DeviceError(str(error)) from None
