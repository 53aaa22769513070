"""The part of the CUDA driver API that rawconv uses: constants, structs, prototypes and errors."""

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_ushort, c_void_p
from enum import IntEnum
from typing import Any, NoReturn

from rawconv.drivers import suspects
from rawconv.drivers.cuda import library as libraries
from rawconv.errors import DeviceError, KernelError, NoDeviceError, OutOfMemoryError
from rawconv.text import from_c

OLDEST_DRIVER = (12, 4)  # the first with cuFuncGetParamInfo


class Status(IntEnum):
    """CUresult, without the prefix CUDA_ERROR_."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    STUB_LIBRARY = 34
    NO_DEVICE = 100
    INVALID_CONTEXT = 201
    UNSUPPORTED_PTX_VERSION = 222
    CONTAINED = 226
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    LAUNCH_TIMEOUT = 702
    CONTEXT_IS_DESTROYED = 709
    ASSERT = 710
    HARDWARE_STACK_ERROR = 714
    ILLEGAL_INSTRUCTION = 715
    MISALIGNED_ADDRESS = 716
    INVALID_ADDRESS_SPACE = 717
    INVALID_PC = 718
    LAUNCH_FAILED = 719
    COOPERATIVE_LAUNCH_TOO_LARGE = 720
    TENSOR_MEMORY_LEAK = 721
    SYSTEM_DRIVER_MISMATCH = 803
    MPS_CLIENT_TERMINATED = 810
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_IMPLICIT = 906
    EXTERNAL_DEVICE = 911
    INVALID_CLUSTER_SIZE = 912


class DeviceAttribute(IntEnum):
    """CUdevice_attribute, without the prefix CU_DEVICE_ATTRIBUTE_."""

    MAX_THREADS_PER_BLOCK = 1
    MAX_BLOCK_DIM_X = 2
    MAX_BLOCK_DIM_Y = 3
    MAX_BLOCK_DIM_Z = 4
    MAX_GRID_DIM_X = 5
    MAX_GRID_DIM_Y = 6
    MAX_GRID_DIM_Z = 7
    WARP_SIZE = 10
    MULTIPROCESSOR_COUNT = 16
    L2_CACHE_SIZE = 38
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


class FunctionAttribute(IntEnum):
    """CUfunction_attribute, without the prefix CU_FUNC_ATTRIBUTE_."""

    MAX_THREADS_PER_BLOCK = 0
    SHARED_SIZE_BYTES = 1
    NUM_REGS = 4
    MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14


class LaunchAttributeId(IntEnum):
    """CUlaunchAttributeID, without the prefix CU_LAUNCH_ATTRIBUTE_."""

    COOPERATIVE = 2
    CLUSTER_DIMENSION = 4
    PROGRAMMATIC_STREAM_SERIALIZATION = 6


class NodeType(IntEnum):
    """CUgraphNodeType, without the prefix CU_GRAPH_NODE_TYPE_."""

    KERNEL = 0
    GRAPH = 4
    MEM_ALLOC = 10
    CONDITIONAL = 13


class TensorMapElement(IntEnum):
    """CUtensorMapDataType, without the prefix CU_TENSOR_MAP_DATA_TYPE_."""

    UINT8 = 0
    UINT16 = 1
    UINT32 = 2
    INT32 = 3
    UINT64 = 4
    INT64 = 5
    FLOAT16 = 6
    FLOAT32 = 7
    FLOAT64 = 8
    BFLOAT16 = 9
    TFLOAT32 = 11


class AddressMode(IntEnum):
    """CUaddress_mode, without the prefix CU_TR_ADDRESS_MODE_."""

    WRAP = 0
    CLAMP = 1
    MIRROR = 2
    BORDER = 3


class FilterMode(IntEnum):
    """CUfilter_mode, without the prefix CU_TR_FILTER_MODE_."""

    POINT = 0
    LINEAR = 1


CU_LAUNCH_PARAM_END = 0
CU_LAUNCH_PARAM_BUFFER_POINTER = 1
CU_LAUNCH_PARAM_BUFFER_SIZE = 2
CU_JIT_ERROR_LOG_BUFFER = 5
CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11
CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12
CU_STREAM_DEFAULT = 0
CU_EVENT_DEFAULT = 0
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_STREAM_CAPTURE_STATUS_ACTIVE = 1
CU_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1
CU_GRAPH_USER_OBJECT_MOVE = 1
CU_MEM_ALLOCATION_TYPE_PINNED = 1
CU_MEM_LOCATION_TYPE_DEVICE = 1
CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3
CU_MEM_ALLOC_GRANULARITY_MINIMUM = 0
CU_TENSOR_MAP_INTERLEAVE_NONE = 0
CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0
CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA = 1
CU_MEMORYTYPE_HOST = 1
CU_MEMORYTYPE_ARRAY = 3
CU_RESOURCE_TYPE_ARRAY = 0
CU_RESOURCE_TYPE_LINEAR = 2
CU_RESOURCE_TYPE_PITCH2D = 3
CU_TRSF_READ_AS_INTEGER = 1
CU_TRSF_NORMALIZED_COORDINATES = 2
CUDA_ARRAY3D_SURFACE_LDST = 2
ARRAY_FORMATS = {"uint8": 1, "uint16": 2, "uint32": 3, "int8": 8, "int16": 9, "int32": 10, "float16": 16, "float32": 32}
SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # bytes -> CUtensorMapSwizzle
L2_PROMOTIONS = {0: 0, 64: 1, 128: 2, 256: 3}  # bytes -> CUtensorMapL2promotion


class CUlaunchAttribute(ctypes.Structure):
    """Each value that we set is one to three 32-bit words at the start of a 64-byte union."""

    _fields_ = (("id", c_int), ("pad", c_int), ("value", c_uint * 16))


class CUlaunchConfig(ctypes.Structure):
    _fields_ = (
        ("gridDimX", c_uint),
        ("gridDimY", c_uint),
        ("gridDimZ", c_uint),
        ("blockDimX", c_uint),
        ("blockDimY", c_uint),
        ("blockDimZ", c_uint),
        ("sharedMemBytes", c_uint),
        ("hStream", c_void_p),
        ("attrs", POINTER(CUlaunchAttribute)),
        ("numAttrs", c_uint),
    )


class CUmemLocation(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class CUmemAllocationProp(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", CUmemLocation),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", c_ushort * 4),
    )


class CUmemAccessDesc(ctypes.Structure):
    _fields_ = (("location", CUmemLocation), ("flags", c_int))


class CUDA_ARRAY3D_DESCRIPTOR(ctypes.Structure):
    _fields_ = (
        *((name, c_size_t) for name in ("Width", "Height", "Depth")),
        *((name, c_uint) for name in ("Format", "NumChannels", "Flags")),
    )


class CopySide(ctypes.Structure):
    """The fields of CUDA_MEMCPY3D that begin with src, and those with dst."""

    _fields_ = (
        ("corner", c_size_t * 4),
        ("memoryType", c_int),
        *((name, c_void_p) for name in ("host", "device", "array", "reserved")),
        *((name, c_size_t) for name in ("pitch", "height")),
    )


class CUDA_MEMCPY3D(ctypes.Structure):
    _fields_ = (
        ("src", CopySide),
        ("dst", CopySide),
        *((name, c_size_t) for name in ("WidthInBytes", "Height", "Depth")),
    )


class CUDA_RESOURCE_DESC(ctypes.Structure):
    """Each member of its 128-byte union is a start of these fields."""

    _fields_ = (
        ("resType", c_int),
        ("handle", c_void_p),
        ("format", c_int),
        ("numChannels", c_uint),
        ("extent", c_size_t * 14),
        ("flags", c_uint),
    )


class CUDA_TEXTURE_DESC(ctypes.Structure):
    _fields_ = (("addressMode", c_int * 3), ("filterMode", c_int), ("flags", c_uint), ("unused", c_int * 21))


_Address = c_uint64
_Handle = c_void_p
_NewHandle = POINTER(c_void_p)
_MAP_HEAD = (c_void_p, c_int, c_uint, c_void_p, POINTER(c_uint64), POINTER(c_uint64))
_MAP_TAIL = (POINTER(c_uint), c_int, c_int, c_int, c_int)

PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetPCIBusId": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDeviceTotalMem_v2": (POINTER(c_size_t), c_int),
    "cuDevicePrimaryCtxRetain": (_NewHandle, c_int),
    "cuCtxGetCurrent": (_NewHandle,),
    "cuCtxPushCurrent_v2": (_Handle,),
    "cuCtxPopCurrent_v2": (_NewHandle,),
    "cuCtxSynchronize": (),
    "cuCtxGetDevice": (POINTER(c_int),),
    "cuMemGetAddressRange_v2": (POINTER(_Address), POINTER(c_size_t), _Address),
    "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemAlloc_v2": (POINTER(_Address), c_size_t),
    "cuMemFree_v2": (_Address,),
    "cuPointerGetAttribute": (c_void_p, c_int, _Address),
    "cuMemAllocHost_v2": (_NewHandle, c_size_t),
    "cuMemFreeHost": (c_void_p,),
    "cuMemcpyHtoDAsync_v2": (_Address, c_void_p, c_size_t, _Handle),
    "cuMemcpyDtoHAsync_v2": (c_void_p, _Address, c_size_t, _Handle),
    "cuMemcpyDtoDAsync_v2": (_Address, _Address, c_size_t, _Handle),
    "cuMemsetD8Async": (_Address, c_ubyte, c_size_t, _Handle),
    "cuMemGetAllocationGranularity": (POINTER(c_size_t), POINTER(CUmemAllocationProp), c_int),
    "cuMemAddressReserve": (POINTER(_Address), c_size_t, c_size_t, _Address, c_uint64),
    "cuMemAddressFree": (_Address, c_size_t),
    "cuMemCreate": (POINTER(c_uint64), c_size_t, POINTER(CUmemAllocationProp), c_uint64),
    "cuMemRelease": (c_uint64,),
    "cuMemMap": (_Address, c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemUnmap": (_Address, c_size_t),
    "cuMemSetAccess": (_Address, c_size_t, POINTER(CUmemAccessDesc), c_size_t),
    "cuStreamCreate": (_NewHandle, c_uint),
    "cuStreamDestroy_v2": (_Handle,),
    "cuStreamSynchronize": (_Handle,),
    "cuStreamQuery": (_Handle,),
    "cuStreamWaitEvent": (_Handle, _Handle, c_uint),
    "cuEventCreate": (_NewHandle, c_uint),
    "cuEventDestroy_v2": (_Handle,),
    "cuEventRecord": (_Handle, _Handle),
    "cuEventSynchronize": (_Handle,),
    "cuEventQuery": (_Handle,),
    "cuEventElapsedTime": (POINTER(c_float), _Handle, _Handle),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuStreamBeginCapture_v2": (_Handle, c_int),
    "cuStreamEndCapture": (_Handle, _NewHandle),
    "cuStreamIsCapturing": (_Handle, POINTER(c_int)),
    "cuStreamGetCaptureInfo_v3": (_Handle, POINTER(c_int), POINTER(c_uint64), _NewHandle, *[c_void_p] * 3),
    "cuUserObjectCreate": (_NewHandle, c_void_p, c_void_p, c_uint, c_uint),
    "cuGraphRetainUserObject": (_Handle, _Handle, c_uint, c_uint),
    "cuGraphInstantiateWithFlags": (_NewHandle, _Handle, c_uint64),
    "cuGraphLaunch": (_Handle, _Handle),
    "cuGraphDestroy": (_Handle,),
    "cuGraphExecDestroy": (_Handle,),
    "cuGraphGetNodes": (_Handle, _NewHandle, POINTER(c_size_t)),
    "cuGraphNodeGetType": (_Handle, POINTER(c_int)),
    "cuGraphKernelNodeGetParams_v2": (_Handle, c_void_p),
    "cuGraphKernelNodeGetAttribute": (_Handle, c_int, c_void_p),
    "cuGraphChildGraphNodeGetGraph": (_Handle, _NewHandle),
    "cuKernelGetFunction": (_NewHandle, _Handle),
    "cuKernelGetLibrary": (_NewHandle, _Handle),
    "cuFuncGetName": (POINTER(c_char_p), _Handle),
    "cuFuncGetModule": (_NewHandle, _Handle),
    "cuModuleLoadDataEx": (_NewHandle, c_char_p, c_uint, POINTER(c_int), POINTER(c_void_p)),
    "cuModuleUnload": (_Handle,),
    "cuModuleGetFunction": (_NewHandle, _Handle, c_char_p),
    "cuModuleGetGlobal_v2": (POINTER(_Address), POINTER(c_size_t), _Handle, c_char_p),
    "cuFuncGetAttribute": (POINTER(c_int), c_int, _Handle),
    "cuFuncSetAttribute": (_Handle, c_int, c_int),
    "cuFuncGetParamInfo": (_Handle, c_size_t, POINTER(c_size_t), POINTER(c_size_t)),
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": (POINTER(c_int), _Handle, c_int, c_size_t),
    "cuLaunchKernelEx": (POINTER(CUlaunchConfig), _Handle, POINTER(c_void_p), POINTER(c_void_p)),
    "cuArray3DCreate_v2": (_NewHandle, POINTER(CUDA_ARRAY3D_DESCRIPTOR)),
    "cuArrayDestroy": (_Handle,),
    "cuMemcpy3D_v2": (POINTER(CUDA_MEMCPY3D),),
    "cuTexObjectCreate": (POINTER(c_uint64), POINTER(CUDA_RESOURCE_DESC), POINTER(CUDA_TEXTURE_DESC), c_void_p),
    "cuTexObjectDestroy": (c_uint64,),
    "cuSurfObjectCreate": (POINTER(c_uint64), POINTER(CUDA_RESOURCE_DESC)),
    "cuSurfObjectDestroy": (c_uint64,),
    "cuTensorMapEncodeTiled": (*_MAP_HEAD, POINTER(c_uint), *_MAP_TAIL),
    "cuTensorMapEncodeIm2col": (*_MAP_HEAD, POINTER(c_int), POINTER(c_int), c_uint, c_uint, *_MAP_TAIL),
}

KERNEL_FAULTS = frozenset(  # all that end the context
    {
        Status.CONTAINED,
        Status.TENSOR_MEMORY_LEAK,
        Status.MPS_CLIENT_TERMINATED,
        Status.EXTERNAL_DEVICE,
        Status.ILLEGAL_ADDRESS,
        Status.LAUNCH_TIMEOUT,
        Status.ASSERT,
        Status.HARDWARE_STACK_ERROR,
        Status.ILLEGAL_INSTRUCTION,
        Status.MISALIGNED_ADDRESS,
        Status.INVALID_ADDRESS_SPACE,
        Status.INVALID_PC,
        Status.LAUNCH_FAILED,
    }
)
_TRAPPED = 719  # CUDA_ERROR_LAUNCH_FAILED
_FAULT_ADVICE = (
    "A kernel faulted, perhaps one launched earlier, and this process cannot use the GPU again. "
    "rc.guard(..., isolate=True) runs a launch in a worker that may fault."
)
_CAPTURE_ADVICE = "While a graph is captured, give each launch and copy the capturing stream, and wait for nothing."
_ADVICE: dict[int, str] = {
    Status.NOT_INITIALIZED: "CUDA does not survive a fork: start workers with multiprocessing's 'spawn' method.",
    Status.SYSTEM_DRIVER_MISMATCH: "The driver's library and its kernel module differ; a reboot usually mends that.",
    Status.STREAM_CAPTURE_UNSUPPORTED: _CAPTURE_ADVICE,
    Status.STREAM_CAPTURE_INVALIDATED: _CAPTURE_ADVICE,
    Status.STREAM_CAPTURE_IMPLICIT: _CAPTURE_ADVICE,
}


class Driver:
    """The loaded library. `status` calls a function, and `call` also raises if it fails."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self._functions: dict[str, Any] = {}

    @functools.cached_property
    def version(self) -> tuple[int, int]:
        number = self.get(c_int, "cuDriverGetVersion")
        return number // 1000, number % 1000 // 10

    def status(self, name: str, *args: Any) -> int:
        function = self._functions.get(name)
        if function is None:
            try:
                function = self.library[name]
            except AttributeError:
                raise DeviceError(f"the NVIDIA driver lacks {name}; rawconv needs CUDA 12.4 or later") from None
            function.argtypes = PROTOTYPES[name]
            self._functions[name] = function
        result: int = function(*args)
        return result

    def call(self, name: str, *args: Any) -> None:
        if status := self.status(name, *args):
            self.fail(status, name)

    def get(self, kind: Any, name: str, *args: Any) -> int:
        """Call a function whose first parameter receives its result."""
        result = kind()
        self.call(name, ctypes.byref(result), *args)
        return result.value or 0

    def describe(self, status: int) -> str:
        name, text = c_char_p(), c_char_p()
        self.status("cuGetErrorName", status, ctypes.byref(name))
        self.status("cuGetErrorString", status, ctypes.byref(text))
        if not name.value or not text.value:
            return f"CUDA error {status}"
        return f"{from_c(text.value)} ({from_c(name.value)}, {status})"

    def fail(self, status: int, doing: str) -> NoReturn:
        message = f"{doing} failed: {self.describe(status)}"
        if status in _ADVICE:
            message += f".\n  {_ADVICE[status]}"
        if status in KERNEL_FAULTS:
            hints = suspects.hints(trapped=status == _TRAPPED)
            fault = KernelError(message + "".join(f"\n  {hint}." for hint in hints))
            fault.add_note(_FAULT_ADVICE)  # apart from the message, since it is untrue outside a worker that faults
            raise fault
        raise (OutOfMemoryError if status == Status.OUT_OF_MEMORY else DeviceError)(message)


@functools.cache
def driver() -> Driver:
    """The driver, loaded and initialised."""
    loaded = Driver(libraries.load_cuda())
    status = loaded.status("cuInit", 0)
    if status == Status.NO_DEVICE:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        note = "" if hidden is None else f" (CUDA_VISIBLE_DEVICES is {hidden!r})"
        raise NoDeviceError(f"the NVIDIA driver found no GPU{note}")
    if status == Status.STUB_LIBRARY:
        raise NoDeviceError("the libcuda that was found is the toolkit's stub, not an NVIDIA driver")
    if status:
        loaded.fail(status, "starting the NVIDIA driver")
    if loaded.version < OLDEST_DRIVER:
        found = ".".join(map(str, loaded.version))
        raise DeviceError(f"the NVIDIA driver supports CUDA {found}; rawconv needs 12.4 or later (driver 550)")
    return loaded
