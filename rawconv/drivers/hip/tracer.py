"""The hook through which HIP reports its calls to roctracer."""

import ctypes
import struct
from collections.abc import Callable, Collection
from ctypes import c_int, c_uint32, c_void_p
from enum import IntEnum

from rawconv.errors import DeviceError

ACTIVITY_DOMAIN_HIP_API = 3
API_DATA_SIZE = 1520  # of hip_api_data_t, in HIP 6 and 7
ARGUMENTS = 16  # where its union `args` lies
_PHASES = API_DATA_SIZE + 16  # hip_api_trace_data_t follows it with two numbers, then phase_enter and phase_exit
_SINCE_HIP_6 = "hipGetDevicePropertiesR0600"
_NOT_WANTED = -1


class Call(IntEnum):
    """hip_api_id_t, without the prefix HIP_API_ID_."""

    hipExtLaunchKernel = 62
    hipExtModuleLaunchKernel = 65
    hipHccModuleLaunchKernel = 88
    hipLaunchCooperativeKernel = 105
    hipLaunchKernel = 107
    hipModuleGetFunction = 166
    hipModuleLaunchKernel = 169
    hipModuleLoad = 170
    hipModuleLoadData = 171
    hipModuleLoadDataEx = 172
    hipModuleUnload = 177
    hipGraphInstantiate = 214
    hipGraphLaunch = 215
    hipGraphInstantiateWithFlags = 279
    hipModuleLaunchCooperativeKernel = 358
    hipGraphInstantiateWithParams = 384
    hipLaunchKernelExC = 419
    hipDrvLaunchKernelEx = 420


class NodeType(IntEnum):
    """hipGraphNodeType, without that prefix."""

    Kernel = 0
    Graph = 4
    MemAlloc = 10


# Each pointer among a call's arguments is followed by a copy of what it points to, which these skip.
MODULE_LAUNCH = struct.Struct("<Q7I4xQQ8xQ")  # f, the grid, the block, sharedMemBytes, stream, kernelParams, extra
EXT_MODULE_LAUNCH = struct.Struct("<Q6IQQQ8xQ")  # the same, with the grid in threads
LAUNCH = struct.Struct("<Q6IQ8xQQ")  # the host's stub, the grid, the block, args, sharedMemBytes, stream
COOPERATIVE_LAUNCH = struct.Struct("<Q6IQ8xI4xQ")  # the same
MADE_FROM = struct.Struct("<Q8xQQ")  # where a load or a look-up puts its handle, then its next two arguments
KERNEL_NODE = struct.Struct("<3I4xQQ3I4xQI")  # hipKernelNodeParams: the block, extra, func, the grid, ...

Phase = Callable[[int, int], None]  # the call, and its hip_api_data_t
_REPORT = ctypes.CFUNCTYPE(c_int, c_int, c_uint32, c_void_p)
_PHASE = ctypes.CFUNCTYPE(None, c_uint32, c_void_p)
_callbacks: list[object] = []  # another thread may be inside one even after the end


class Subscription:
    """HIP keeps one such hook, and does not say whether another tool had it."""

    def __init__(self, library: ctypes.CDLL, enter: Phase, leave: Phase, calls: Collection[Call]) -> None:
        if not hasattr(library, _SINCE_HIP_6):  # asking for the version would start the runtime
            raise DeviceError("tracing needs HIP 6 or later")
        phases = _PHASE(enter), _PHASE(leave)
        addresses = (c_void_p * 2)(*(ctypes.cast(phase, c_void_p) for phase in phases))

        def report(domain: int, call: int, data: int) -> int:
            if domain != ACTIVITY_DOMAIN_HIP_API or call not in calls or not data:
                return _NOT_WANTED
            ctypes.memset(data, 0, ARGUMENTS)
            ctypes.memmove(data + _PHASES, addresses, ctypes.sizeof(addresses))
            return 0

        self._register = library["hipRegisterTracerCallback"]
        _callbacks.extend((*phases, _REPORT(report)))
        self._register(_callbacks[-1])

    def end(self) -> None:
        self._register(None)
