"""The back end for AMD GPUs: libamdhip64 over ctypes."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

from rawconv.abi.signature import Signature
from rawconv.drivers.backend import Backend, DeviceInfo, FunctionInfo, LaunchConfig, PreparedLaunch
from rawconv.drivers.hip import api as hip_api
from rawconv.drivers.hip.api import Api, Constant, DeviceProperties, Status
from rawconv.drivers.hip.launch import HipLaunch
from rawconv.errors import ArgumentError, DeviceError, LoadError, NoDeviceError, OutOfMemoryError
from rawconv.objects.image import Image
from rawconv.text import from_c

_FIRST_WITH_GRAPHS = (5, 3)
_MAX_ALLOCATION = 2**63 - 1  # ctypes would wrap a larger size silently


def device_count() -> int:
    api = hip_api.load()
    status = api.functions["hipInit"](0)
    if status not in (Status.hipSuccess, Status.hipErrorNoDevice, Status.hipErrorInvalidDevice):
        api.fail(status, "starting HIP")
    count: int = 0 if status else api.get("hipGetDeviceCount")
    if not count:
        raise NoDeviceError(
            f"HIP {api.version()} found no AMD GPU; if there is one, check HIP_VISIBLE_DEVICES and access to /dev/kfd"
        )
    return count


def describe(index: int) -> DeviceInfo:
    return _describe(hip_api.load(), index)


def open_device(index: int) -> Backend:
    count = device_count()
    if not 0 <= index < count:
        raise NoDeviceError(f"there is no device hip:{index}; HIP found {count}")
    return HipBackend(hip_api.load(), index, only_device=count == 1)


def _describe(api: Api, index: int) -> DeviceInfo:
    def attribute(which: int) -> int:
        return int(api.get("hipDeviceGetAttribute", which, index))

    properties = DeviceProperties()
    api.call("hipGetDevicePropertiesR0000", byref(properties), index)
    bus_id = ctypes.create_string_buffer(32)
    api.call("hipDeviceGetPCIBusId", bus_id, len(bus_id), index)
    target = from_c(properties.gcnArchName)
    return DeviceInfo(
        kind="hip",
        index=index,
        name=from_c(properties.name) or f"AMD {target.partition(':')[0]}",
        target=target,
        driver=api.version(),
        memory=properties.totalGlobalMem,
        multiprocessors=attribute(Constant.hipDeviceAttributeMultiprocessorCount),
        warp_size=attribute(Constant.hipDeviceAttributeWarpSize),
        max_threads=attribute(Constant.hipDeviceAttributeMaxThreadsPerBlock),
        max_block=(
            attribute(Constant.hipDeviceAttributeMaxBlockDimX),
            attribute(Constant.hipDeviceAttributeMaxBlockDimY),
            attribute(Constant.hipDeviceAttributeMaxBlockDimZ),
        ),
        max_grid=(
            attribute(Constant.hipDeviceAttributeMaxGridDimX),
            attribute(Constant.hipDeviceAttributeMaxGridDimY),
            attribute(Constant.hipDeviceAttributeMaxGridDimZ),
        ),
        max_shared=attribute(Constant.hipDeviceAttributeMaxSharedMemoryPerBlock),
        l2_size=attribute(Constant.hipDeviceAttributeL2CacheSize),
        pci_bus_id=from_c(bus_id.value),
    )


class HipBackend(Backend):
    def __init__(self, api: Api, index: int, *, only_device: bool) -> None:
        self._api, self._only_device = api, only_device
        self._images: dict[int, bytes] = {}  # HIP may read a module's image again after loading it
        self._graphs: dict[int, int] = {}  # an executable graph may point into the graph that it was made from
        self.info = _describe(api, index)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        previous = self.info.index if self._only_device else self._api.get("hipGetDevice")
        if previous == self.info.index:
            yield
            return
        self._api.call("hipSetDevice", self.info.index)
        try:
            yield
        finally:
            self._api.call("hipSetDevice", previous)

    def _call(self, name: str, *args: Any, doing: str = "") -> None:
        with self._current():
            self._api.call(name, *args, doing=doing)

    def _get(self, name: str, *args: Any, doing: str = "") -> int:
        with self._current():
            return int(self._api.get(name, *args, doing=doing) or 0)

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        exchange = self._api.functions.get("hipThreadExchangeStreamCaptureMode", lambda mode: 0)
        mode = c_int(Constant.hipStreamCaptureModeRelaxed)
        exchange(byref(mode))
        try:
            yield
        finally:
            exchange(byref(mode))

    def _release(self, name: str, handle: int) -> None:
        with self.beside_captures():
            self._call(name, handle)

    def free_memory(self) -> int:
        return self._get("hipMemGetInfo", byref(c_size_t()))

    def allocate(self, size: int) -> int:
        try:
            with self.beside_captures():
                return self._get("hipMalloc", min(size, _MAX_ALLOCATION), doing=f"allocating {size:,} bytes")
        except OutOfMemoryError:
            raise OutOfMemoryError(
                f"hip:{self.info.index} is out of memory: {size:,} bytes were asked for, "
                f"and {self.free_memory():,} of {self.info.memory:,} are free"
            ) from None

    def free(self, address: int) -> None:
        self._release("hipFree", address)

    def allocation_at(self, address: int) -> tuple[int, int] | None:
        start, size = c_void_p(), c_size_t()
        if self._api.functions["hipMemGetAddressRange"](byref(start), byref(size), address):
            self._api.forget_error()
            return None
        return (start.value, size.value) if start.value and address < start.value + size.value else None

    def allocate_pinned(self, size: int) -> int:
        doing = f"allocating {size:,} bytes of pinned memory"
        with self.beside_captures():
            return self._get("hipHostMalloc", min(size, _MAX_ALLOCATION), Constant.hipHostMallocPortable, doing=doing)

    def free_pinned(self, address: int) -> None:
        self._release("hipHostFree", address)

    def upload(self, to: int, host: int, size: int, stream: int) -> None:
        self._call("hipMemcpyHtoDAsync", to, host, size, stream)

    def download(self, host: int, source: int, size: int, stream: int) -> None:
        self._call("hipMemcpyDtoHAsync", host, source, size, stream)

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        self._call("hipMemcpyDtoDAsync", to, source, size, stream)

    def fill(self, to: int, byte: int, size: int, stream: int) -> None:
        self._call("hipMemsetAsync", to, byte, size, stream)

    def synchronize(self) -> None:
        self._call("hipDeviceSynchronize")

    def create_stream(self) -> int:
        return self._get("hipStreamCreateWithFlags", Constant.hipStreamDefault)

    def destroy_stream(self, stream: int) -> None:
        self._release("hipStreamDestroy", stream)

    def synchronize_stream(self, stream: int) -> None:
        self._call("hipStreamSynchronize", stream)

    def stream_done(self, stream: int) -> bool:
        with self._current(), self.beside_captures():
            return self._is_done("hipStreamQuery", stream)

    def wait_event(self, stream: int, event: int) -> None:
        self._call("hipStreamWaitEvent", stream, event, 0)

    def create_event(self) -> int:
        return self._get("hipEventCreate")

    def destroy_event(self, event: int) -> None:
        self._release("hipEventDestroy", event)

    def record_event(self, event: int, stream: int) -> None:
        self._call("hipEventRecord", event, stream)

    def synchronize_event(self, event: int) -> None:
        self._call("hipEventSynchronize", event)

    def event_done(self, event: int) -> bool:
        return self._is_done("hipEventQuery", event)

    def _is_done(self, query: str, handle: int) -> bool:
        status = self._api.functions[query](handle)
        if status == Status.hipErrorNotReady:
            self._api.forget_error()
            return False
        if status:
            self._api.fail(status, query)
        return True

    def elapsed_ms(self, start: int, stop: int) -> float:
        with self._current():
            return float(self._api.get("hipEventElapsedTime", start, stop))

    def begin_capture(self, stream: int) -> None:
        if tuple(map(int, self.info.driver.split("."))) < _FIRST_WITH_GRAPHS:
            raise DeviceError(f"HIP {self.info.driver} cannot capture launches in a graph: it runs them at once")
        # Relaxed, so that an array which the collector frees meanwhile does not spoil the capture.
        self._call("hipStreamBeginCapture", stream, Constant.hipStreamCaptureModeRelaxed)

    def end_capture(self, stream: int) -> int:
        graph = c_void_p()
        self._call("hipStreamEndCapture", stream, byref(graph))
        try:
            executable = self._get("hipGraphInstantiateWithFlags", graph, 0)
        except DeviceError:
            self._call("hipGraphDestroy", graph)
            raise
        self._graphs[executable] = graph.value or 0
        return executable

    def capture_id(self, stream: int) -> int:
        if tuple(map(int, self.info.driver.split("."))) < _FIRST_WITH_GRAPHS:
            return 0
        state, number = ctypes.c_int(), ctypes.c_ulonglong()
        self._call("hipStreamGetCaptureInfo", stream, byref(state), byref(number))
        return number.value + 1 if state.value == Constant.hipStreamCaptureStatusActive else 0

    def launch_graph(self, graph: int, stream: int) -> None:
        self._call("hipGraphLaunch", graph, stream)

    def destroy_graph(self, graph: int) -> None:
        source = self._graphs.pop(graph)
        self._release("hipGraphExecDestroy", graph)
        self._call("hipGraphDestroy", source)

    def load(self, image: Image) -> int:
        if image.format != "hsaco":
            raise LoadError(f"{self.info.name} runs HSACO for {self.info.target}, not {image.format}")
        doing = f"loading a version {image.version} code object for {image.target} with HIP {self.info.driver}"
        with self.beside_captures():
            module = self._get("hipModuleLoadData", image.data, doing=doing)
        self._images[module] = image.data
        return module

    def unload(self, module: int) -> None:
        image = self._images.pop(module)
        # hipModuleUnload does not wait for the kernels that still need the module. hipFree waits for them, and unlike
        # hipDeviceSynchronize it can do so beside a capture.
        self.free(self.allocate(1))
        self._release("hipModuleUnload", module)
        del image

    def variable(self, module: int, name: str) -> tuple[int, int]:
        size = c_size_t()
        address = self._get("hipModuleGetGlobal", byref(size), module, name.encode(), doing=f"variable {name!r}")
        return address, size.value

    def function(self, module: int, name: str) -> tuple[int, FunctionInfo]:
        function = self._get("hipModuleGetFunction", module, name.encode(), doing=f"kernel {name!r}")
        return function, FunctionInfo(
            max_threads=self._get("hipFuncGetAttribute", Constant.HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function),
            static_shared=self._get("hipFuncGetAttribute", Constant.HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
            registers=self._get("hipFuncGetAttribute", Constant.HIP_FUNC_ATTRIBUTE_NUM_REGS, function),
        )

    def prepare(self, function: int, signature: Signature, config: LaunchConfig, size: int) -> PreparedLaunch:
        if config.cluster not in (None, (1, 1, 1)):
            raise ArgumentError(f"{signature.name}: AMD GPUs have no thread block clusters")
        if config.cooperative and not self._launches_cooperatively():
            raise ArgumentError(
                f"{signature.name}: {self.info.name} with HIP {self.info.driver} has no cooperative launch"
            )
        return HipLaunch(self._api, function, signature, config, size, None if self._only_device else self._current)

    def _launches_cooperatively(self) -> bool:
        supported = self._get("hipDeviceGetAttribute", Constant.hipDeviceAttributeCooperativeLaunch, self.info.index)
        return bool(supported) and "hipModuleLaunchCooperativeKernel" in self._api.functions
