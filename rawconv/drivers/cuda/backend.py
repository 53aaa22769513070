"""The back end for NVIDIA GPUs, over libcuda."""

import contextlib
import ctypes
import dataclasses
import math
import os
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from rawconv.abi.signature import Signature
from rawconv.drivers.backend import Backend, DeviceInfo, FunctionInfo, LaunchConfig, PreparedLaunch, TensorMapSpec
from rawconv.drivers.cuda import api, captures
from rawconv.drivers.cuda.api import DeviceAttribute, FunctionAttribute, Status
from rawconv.drivers.cuda.context import Context
from rawconv.drivers.cuda.launch import CudaLaunch
from rawconv.drivers.cuda.textures import CudaTextures
from rawconv.errors import ArgumentError, LoadError, NoDeviceError
from rawconv.objects.image import Image
from rawconv.text import from_c

_SHARED_WITHOUT_OPT_IN = 48 * 1024
_PORTABLE_CLUSTER_SIZE = 8
_HOPPER = 90  # the first SM with clusters, tensor maps and overlapping launches
_JIT_LOG_SIZE = 16 * 1024
_NAME_SIZE = 256
_TENSOR_MAP_SIZE = 128

# These drivers may mark a small tensor as large, in the map's second word. On Blackwell TMA then touches memory
# outside it. CUTLASS and Triton clear the same bit.
_LAST_DRIVER_WITH_MAP_BUG = (13, 1)
_SMALL_TENSOR = 128 * 1024
_LARGE_TENSOR_BIT = 1 << 21


def device_count() -> int:
    count = api.driver().get(c_int, "cuDeviceGetCount")
    if not count:
        raise NoDeviceError("the NVIDIA driver found no GPU")
    return count


def describe(index: int) -> DeviceInfo:
    driver = api.driver()
    return _describe(driver, driver.get(c_int, "cuDeviceGet", index), index)


def open_device(index: int) -> Backend:
    count = device_count()
    if index >= count:
        raise NoDeviceError(f"there is no cuda:{index}: the NVIDIA driver found {count} GPU{'s' * (count > 1)}")
    return CudaBackend(api.driver(), index)


def device_of(address: int) -> int:
    """The index of the GPU that an address belongs to."""
    index = c_int()
    if api.driver().status("cuPointerGetAttribute", byref(index), api.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address):
        raise ArgumentError(f"the address {address:#x} is not in any GPU's memory")
    return index.value


class CudaBackend(Backend):
    def __init__(self, driver: api.Driver, index: int, context: int = 0) -> None:
        self._driver = driver
        self._device = driver.get(c_int, "cuDeviceGet", index)
        self.info = _describe(driver, self._device, index)
        self._context = Context(driver, self._device, context)
        self._sm = int(self.info.target.removeprefix("sm_"))
        self._images: dict[int, Image] = {}
        self._fenced: dict[int, contextlib.ExitStack] = {}

    def free_memory(self) -> int:
        return self._context.get(c_size_t, "cuMemGetInfo_v2", byref(c_size_t()))

    def allocate(self, size: int) -> int:
        with self._context.beside_captures():
            return self._context.get(c_uint64, "cuMemAlloc_v2", size)

    def allocation_at(self, address: int) -> tuple[int, int] | None:
        """Mappings that touch in one reservation, as PyTorch's expandable segments do, count as one."""
        if (found := self._mapping_at(address)) is None:
            return None
        (low, high), start, size = found, c_uint64(), c_size_t()
        self._context.status("cuPointerGetAttribute", byref(start), api.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address)
        self._context.status("cuPointerGetAttribute", byref(size), api.CU_POINTER_ATTRIBUTE_RANGE_SIZE, address)
        while high < start.value + size.value and (found := self._mapping_at(high)):
            high = found[1]
        while low > start.value > 0 and (found := self._mapping_at(low - 1)):
            low = found[0]
        return low, high - low

    def _mapping_at(self, address: int) -> tuple[int, int] | None:
        start, size = c_uint64(), c_size_t()
        if self._context.status("cuMemGetAddressRange_v2", byref(start), byref(size), address):
            return None
        return (start.value, start.value + size.value) if 0 <= address - start.value < size.value else None

    def allocate_fenced(self, size: int) -> int:
        context = self._context
        location = api.CUmemLocation(api.CU_MEM_LOCATION_TYPE_DEVICE, self._device)
        kind = byref(api.CUmemAllocationProp(type=api.CU_MEM_ALLOCATION_TYPE_PINNED, location=location))
        access = api.CUmemAccessDesc(location, api.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        page = context.get(c_size_t, "cuMemGetAllocationGranularity", kind, api.CU_MEM_ALLOC_GRANULARITY_MINIMUM)
        mapped = -(-size // page) * page
        reserved = page + mapped + page
        with contextlib.ExitStack() as undo:
            base = context.get(c_uint64, "cuMemAddressReserve", reserved, 0, 0, 0)
            undo.callback(context.call, "cuMemAddressFree", base, reserved)
            memory = context.get(c_uint64, "cuMemCreate", mapped, kind, 0)
            undo.callback(context.call, "cuMemRelease", memory)
            context.call("cuMemMap", base + page, mapped, 0, memory, 0)
            undo.callback(context.call, "cuMemUnmap", base + page, mapped)
            context.call("cuMemSetAccess", base + page, mapped, byref(access), 1)
            address = base + page + mapped - size
            self._fenced[address] = undo.pop_all()
        return address

    def free(self, address: int) -> None:
        if fenced := self._fenced.pop(address, None):
            with fenced:
                self.synchronize()  # unlike cuMemFree, unmapping does not wait for running kernels
        else:
            self._release("cuMemFree_v2", address)

    def allocate_pinned(self, size: int) -> int:
        with self._context.beside_captures():
            return self._context.get(c_void_p, "cuMemAllocHost_v2", size)

    def free_pinned(self, address: int) -> None:
        self._release("cuMemFreeHost", address)

    def upload(self, to: int, host: int, size: int, stream: int) -> None:
        self._context.call("cuMemcpyHtoDAsync_v2", to, host, size, stream)

    def download(self, host: int, source: int, size: int, stream: int) -> None:
        self._context.call("cuMemcpyDtoHAsync_v2", host, source, size, stream)

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        self._context.call("cuMemcpyDtoDAsync_v2", to, source, size, stream)

    def fill(self, to: int, byte: int, size: int, stream: int) -> None:
        self._context.call("cuMemsetD8Async", to, byte, size, stream)

    def synchronize(self) -> None:
        self._context.call("cuCtxSynchronize")

    def create_stream(self) -> int:
        return self._context.get(c_void_p, "cuStreamCreate", api.CU_STREAM_DEFAULT)

    def destroy_stream(self, stream: int) -> None:
        self._release("cuStreamDestroy_v2", stream)

    def synchronize_stream(self, stream: int) -> None:
        self._context.call("cuStreamSynchronize", stream)

    def beside_captures(self) -> contextlib.AbstractContextManager[None]:
        return self._context.beside_captures()

    def stream_done(self, stream: int) -> bool:
        with self._context.beside_captures():
            status = self._context.status("cuStreamQuery", stream)
        if status and status != Status.NOT_READY:
            self._driver.fail(status, "cuStreamQuery")
        return not status

    def wait_event(self, stream: int, event: int) -> None:
        self._context.call("cuStreamWaitEvent", stream, event, 0)

    def create_event(self) -> int:
        return self._context.get(c_void_p, "cuEventCreate", api.CU_EVENT_DEFAULT)

    def destroy_event(self, event: int) -> None:
        self._release("cuEventDestroy_v2", event)

    def record_event(self, event: int, stream: int) -> None:
        self._context.call("cuEventRecord", event, stream)

    def synchronize_event(self, event: int) -> None:
        self._context.call("cuEventSynchronize", event)

    def event_done(self, event: int) -> bool:
        status = self._context.status("cuEventQuery", event)
        if status and status != Status.NOT_READY:
            self._driver.fail(status, "cuEventQuery")
        return not status

    def elapsed_ms(self, start: int, stop: int) -> float:
        elapsed = c_float()
        self._context.call("cuEventElapsedTime", byref(elapsed), start, stop)
        return elapsed.value

    def begin_capture(self, stream: int) -> None:
        self._context.call("cuStreamBeginCapture_v2", stream, api.CU_STREAM_CAPTURE_MODE_RELAXED)

    def end_capture(self, stream: int) -> int:
        graph = c_void_p()
        self._context.call("cuStreamEndCapture", stream, byref(graph))
        try:
            return self._context.get(c_void_p, "cuGraphInstantiateWithFlags", graph, 0)
        finally:
            self._context.status("cuGraphDestroy", graph)

    def capture_id(self, stream: int) -> int:
        # Every convolution on a stream asks, so the usual answer comes without a look at the context.
        state = c_int()
        if not self._driver.status("cuStreamIsCapturing", stream, state) and not state.value:
            return 0
        return captures.capture_of(self._context, stream)[0]

    def watch_capture(self, stream: int) -> Callable[[], bool]:
        return captures.watch(self._context, stream) if os.name == "posix" else super().watch_capture(stream)

    def launch_graph(self, graph: int, stream: int) -> None:
        self._context.call("cuGraphLaunch", graph, stream)

    def destroy_graph(self, graph: int) -> None:
        self._release("cuGraphExecDestroy", graph)

    def load(self, image: Image) -> int:
        module, log = c_void_p(), ctypes.create_string_buffer(_JIT_LOG_SIZE)
        options = (c_int * 2)(api.CU_JIT_ERROR_LOG_BUFFER, api.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
        values = (c_void_p * 2)(ctypes.addressof(log), len(log))
        data = bytes(image.data)  # which ends with the NUL that PTX needs
        with self._context.beside_captures():
            status = self._context.status("cuModuleLoadDataEx", byref(module), data, len(options), options, values)
        if status in api.KERNEL_FAULTS or status == Status.OUT_OF_MEMORY:
            self._driver.fail(status, "loading a module")
        if status or not module.value:
            raise LoadError(self._why_refused(image, status, from_c(log.value).strip()))
        self._images[module.value] = image
        return module.value

    def _why_refused(self, image: Image, status: int, log: str) -> str:
        if status == Status.UNSUPPORTED_PTX_VERSION:
            message = (
                f"the PTX is version {image.version}, newer than this driver (CUDA {self.info.driver}) compiles.\n"
                f"  Update the driver, or build with a toolkit no newer than {self.info.driver}."
            )
        else:
            message = (
                f"the driver (CUDA {self.info.driver}, {self.info.target}) refused the {image.format} "
                f"for {image.target}: {self._driver.describe(status)}"
            )
        return message + "".join(f"\n  {line}" for line in log.splitlines())

    def unload(self, module: int) -> None:
        del self._images[module]
        self._release("cuModuleUnload", module)

    def variable(self, module: int, name: str) -> tuple[int, int]:
        address, size = c_uint64(), c_size_t()
        status = self._context.status("cuModuleGetGlobal_v2", byref(address), byref(size), module, name.encode())
        if status in (Status.NOT_FOUND, Status.INVALID_VALUE):  # the second for the name of a kernel
            raise LoadError(f"there is no __device__ or __constant__ variable named {name!r}")
        if status:
            self._driver.fail(status, f"looking up {name!r}")
        return address.value, size.value

    def function(self, module: int, name: str) -> tuple[int, FunctionInfo]:
        found = c_void_p()
        with self._context.beside_captures():
            status = self._context.status("cuModuleGetFunction", byref(found), module, name.encode())
        if status == Status.NOT_FOUND:
            raise LoadError(f"the driver finds no kernel named {name!r}")
        if status or not found.value:
            self._driver.fail(status, f"loading {name!r}")
        function = found.value
        count = len(self._images[module].kernels[name].params)
        return function, FunctionInfo(
            max_threads=self._attribute(function, FunctionAttribute.MAX_THREADS_PER_BLOCK),
            static_shared=self._attribute(function, FunctionAttribute.SHARED_SIZE_BYTES),
            registers=self._attribute(function, FunctionAttribute.NUM_REGS),
            layout=tuple(self._slot(function, index) for index in range(count)),
        )

    def _attribute(self, function: int, attribute: FunctionAttribute) -> int:
        return self._context.get(c_int, "cuFuncGetAttribute", attribute, function)

    def _slot(self, function: int, index: int) -> tuple[int, int]:
        offset, size = c_size_t(), c_size_t()
        self._context.call("cuFuncGetParamInfo", function, index, byref(offset), byref(size))
        return offset.value, size.value

    def prepare(self, function: int, signature: Signature, config: LaunchConfig, size: int) -> PreparedLaunch:
        if self._sm < _HOPPER:
            if config.cluster and math.prod(config.cluster) > 1:
                raise ArgumentError(f"{signature.name}: clusters need sm_90 or later, and this is {self.info.target}")
            config = dataclasses.replace(config, cluster=None, overlap=False)  # waiting for earlier work is safe
        static = self._attribute(function, FunctionAttribute.SHARED_SIZE_BYTES)
        if static + config.shared > _SHARED_WITHOUT_OPT_IN:
            # The limit belongs to the function, not to this launch, so it is raised all the way and never lowered.
            most = self.info.max_shared - static
            self._context.call("cuFuncSetAttribute", function, FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
        if math.prod(config.cluster or signature.cluster or ()) > _PORTABLE_CLUSTER_SIZE:
            self._context.call("cuFuncSetAttribute", function, FunctionAttribute.NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        return CudaLaunch(self._context, function, signature.name, config, size, self.info.multiprocessors)

    def textures(self) -> CudaTextures:
        return CudaTextures(self._context)

    def encode_tensor_map(self, spec: TensorMapSpec) -> bytes:
        if self._sm < _HOPPER:
            return super().encode_tensor_map(spec)
        storage = ctypes.create_string_buffer(2 * _TENSOR_MAP_SIZE)
        aligned = -(-ctypes.addressof(storage) // _TENSOR_MAP_SIZE) * _TENSOR_MAP_SIZE
        element = api.TensorMapElement[spec.element.upper()]
        head = (aligned, element, len(spec.shape), spec.address, _c(c_uint64, spec.shape), _c(c_uint64, spec.pitches))
        nan, zero = api.CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA, api.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
        tail = (
            _c(c_uint, spec.element_strides),
            api.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.SWIZZLES[spec.swizzle],
            api.L2_PROMOTIONS[spec.l2_promotion],
            nan if spec.fill_nan else zero,
        )
        if spec.corners is None:
            status = self._context.status("cuTensorMapEncodeTiled", *head, _c(c_uint, spec.box), *tail)
        else:
            corners = [_c(c_int, corner) for corner in spec.corners]
            status = self._context.status("cuTensorMapEncodeIm2col", *head, *corners, *spec.box, *tail)
        if status == Status.INVALID_VALUE:
            raise ArgumentError(f"the driver refused this tensor map (innermost dimension first): {spec}")
        if status:
            self._driver.fail(status, "encoding a tensor map")
        if self._driver.version <= _LAST_DRIVER_WITH_MAP_BUG and spec.span < _SMALL_TENSOR:
            c_uint64.from_address(aligned + 8).value &= ~_LARGE_TENSOR_BIT
        return ctypes.string_at(aligned, _TENSOR_MAP_SIZE)

    def _release(self, name: str, handle: int) -> None:
        with self._context.beside_captures():
            self._context.call(name, handle)


def _c(kind: Any, values: tuple[int, ...]) -> Any:
    """A C array, never empty: the driver wants a pointer even where it reads nothing."""
    return (kind * (len(values) + 1))(*values)


def _describe(driver: api.Driver, device: int, index: int) -> DeviceInfo:
    def number(name: str) -> int:
        return driver.get(c_int, "cuDeviceGetAttribute", DeviceAttribute[name], device)

    def text(function: str) -> str:
        buffer = ctypes.create_string_buffer(_NAME_SIZE)
        driver.call(function, buffer, len(buffer), device)
        return from_c(buffer.value)

    return DeviceInfo(
        kind="cuda",
        index=index,
        name=text("cuDeviceGetName"),
        target=f"sm_{number('COMPUTE_CAPABILITY_MAJOR')}{number('COMPUTE_CAPABILITY_MINOR')}",
        driver=".".join(map(str, driver.version)),
        memory=driver.get(c_size_t, "cuDeviceTotalMem_v2", device),
        multiprocessors=number("MULTIPROCESSOR_COUNT"),
        warp_size=number("WARP_SIZE"),
        max_threads=number("MAX_THREADS_PER_BLOCK"),
        max_block=(number("MAX_BLOCK_DIM_X"), number("MAX_BLOCK_DIM_Y"), number("MAX_BLOCK_DIM_Z")),
        max_grid=(number("MAX_GRID_DIM_X"), number("MAX_GRID_DIM_Y"), number("MAX_GRID_DIM_Z")),
        max_shared=number("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_size=number("L2_CACHE_SIZE"),
        pci_bus_id=text("cuDeviceGetPCIBusId"),
    )
