"""CUPTI's callback API, which reports every call of the CUDA driver in this process."""

import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref, c_int, c_uint32, c_void_p
from enum import IntEnum
from pathlib import Path

from rawconv.errors import DeviceError

OVERRIDE = "RAWCONV_CUPTI_LIBRARY"
CUPTI_CB_DOMAIN_DRIVER_API = 1
CUPTI_ERROR_INSUFFICIENT_PRIVILEGES = 35
CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED = 39
_OLDEST_MAJOR = 12
_ADVICE = {
    CUPTI_ERROR_INSUFFICIENT_PRIVILEGES: "this user may not use CUPTI",
    CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED: "a profiler holds CUPTI, which serves one tool in a process",
}


class Call(IntEnum):
    """CUpti_driver_api_trace_cbid, without the prefix CUPTI_DRIVER_TRACE_CBID_."""

    cuModuleLoad = 18
    cuModuleLoadData = 19
    cuModuleLoadDataEx = 20
    cuModuleLoadFatBinary = 21
    cuModuleUnload = 22
    cuLaunchKernel = 307
    cuCtxDestroy_v2 = 322
    cuTexObjectCreate = 339
    cuSurfObjectCreate = 343
    cuLaunchKernel_ptsz = 442
    cuLaunchCooperativeKernel = 477
    cuLaunchCooperativeKernel_ptsz = 478
    cuStreamBeginCapture = 495
    cuStreamBeginCapture_ptsz = 496
    cuGraphInstantiate = 513
    cuGraphLaunch = 514
    cuGraphLaunch_ptsz = 515
    cuGraphExecDestroy = 516
    cuGraphExecKernelNodeSetParams = 538
    cuStreamBeginCapture_v2 = 539
    cuStreamBeginCapture_v2_ptsz = 540
    cuDevicePrimaryCtxReset_v2 = 545
    cuGraphExecUpdate = 561
    cuGraphInstantiate_v2 = 578
    cuGraphExecChildGraphNodeSetParams = 586
    cuGraphInstantiateWithFlags = 643
    cuGraphNodeSetEnabled = 650
    cuLaunchKernelEx = 652
    cuLaunchKernelEx_ptsz = 653
    cuGraphInstantiateWithParams = 656
    cuGraphInstantiateWithParams_ptsz = 657
    cuLibraryLoadData = 678
    cuLibraryLoadFromFile = 679
    cuLibraryUnload = 680
    cuLibraryGetModule = 682
    cuKernelGetFunction = 683
    cuGraphExecKernelNodeSetParams_v2 = 692
    cuGraphExecUpdate_v2 = 696
    cuGraphExecNodeSetParams = 714
    cuStreamBeginCaptureToGraph = 720
    cuStreamBeginCaptureToGraph_ptsz = 721


# The fields that we read, by their names in the headers.
CALLBACK_DATA = struct.Struct("<I12xQQ8xQ")  # callbackSite, functionParams, functionReturnValue, context
LAUNCH_KERNEL = struct.Struct("<Q7I4xQQ")  # f, the grid, the block, sharedMemBytes, hStream, kernelParams; then extra
LAUNCH_KERNEL_EX = struct.Struct("<4Q")  # config, f, kernelParams, extra
LAUNCH_CONFIG = struct.Struct("<7I4xQQI")  # the grid, the block, sharedMemBytes, hStream, attrs, numAttrs
LAUNCH_ATTRIBUTE = struct.Struct("<I4x3I52x")  # id, and the first words of its value
KERNEL_NODE = struct.Struct("<Q7I4x3Q")  # func, the grid, the block, sharedMemBytes, kernelParams, extra, kern
NODE_PARAMS_UNION = 16  # where CUgraphNodeParams has the parameters of its type of node

Callback = Callable[[int | None, int, int, int], None]  # the user's data, the domain, the call, its CUpti_CallbackData
_CALLBACK = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_uint32, c_void_p)
_callbacks: list[object] = []  # another thread may be inside one even after it was unsubscribed


def candidates(driver_major: int) -> Iterator[str]:
    """A CUPTI newer than the driver does not start. The wheels come first, since PyTorch will want that very file."""
    if chosen := os.environ.get(OVERRIDE):
        yield chosen
        return
    names = [f"libcupti.so.{major}" for major in range(driver_major, _OLDEST_MAJOR - 1, -1)]
    for name in names:
        with contextlib.suppress(OSError):
            ctypes.CDLL(name, os.RTLD_NOLOAD)
            yield name
    toolkits = [*filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))), "/usr/local/cuda", sys.prefix]
    in_wheels = ("nvidia/cu*/lib", "torch/lib", "triton/backends/nvidia/lib/cupti")
    packages = [*sys.path, *os.environ.get("RAWCONV_TRACE_PATH", "").split(os.pathsep)]  # the tracing command's too
    for roots, folders in ((packages, in_wheels), (toolkits, ("extras/CUPTI/lib64", "lib64", "lib"))):
        for folder in folders:
            for name in names:
                yield from (str(path) for root in filter(None, roots) for path in Path(root).glob(f"{folder}/{name}"))
    yield from names


def load(driver_major: int) -> ctypes.CDLL:
    for candidate in candidates(driver_major):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(candidate)
    raise DeviceError(f"no CUPTI for CUDA {driver_major} was found; rawconv's cuda extra brings one, as PyTorch does")


class Subscription:
    """Only the driver's calls are asked for. CUPTI makes its other callbacks under locks, where Python deadlocks."""

    def __init__(self, library: ctypes.CDLL, callback: Callback, calls: Iterable[Call]) -> None:
        self._library, self._handle = library, c_void_p()
        _callbacks.append(_CALLBACK(callback))
        if status := library.cuptiSubscribe(byref(self._handle), _callbacks[-1], None):
            raise DeviceError(_ADVICE.get(status, "CUPTI did not start") + f" (CUPTI error {status})")
        for call in calls:  # an older CUPTI refuses the calls that its driver lacks too
            library.cuptiEnableCallback(1, self._handle, CUPTI_CB_DOMAIN_DRIVER_API, int(call))

    def end(self) -> None:
        self._library.cuptiUnsubscribe(self._handle)
