"""The CPU device as an NVIDIA GPU."""

import dataclasses
import functools
import math

import numpy as np

from rawconv.abi.signature import Signature
from rawconv.cpu.machine.backend import EmulatedBackend, EmulatedLaunch, live
from rawconv.cpu.machine.values import WARP
from rawconv.cpu.ptx import tensor_map
from rawconv.cpu.ptx.chips import MULTIPROCESSORS, Chip
from rawconv.cpu.ptx.launch import run_kernel, shared_bytes
from rawconv.cpu.ptx.linker import LinkedKernel, Module
from rawconv.drivers.backend import DeviceInfo, FunctionInfo, LaunchConfig, PreparedLaunch, TensorMapSpec
from rawconv.errors import ArgumentError, LoadError
from rawconv.objects.image import Image
from rawconv.text import from_c

_MAX_THREADS = 1024
_MAX_REGISTERS = 255
_NOMINAL_L2 = 1 << 20


class PtxBackend(EmulatedBackend):
    def __init__(self, chip: Chip) -> None:
        super().__init__()
        self._chip = chip
        self.info = DeviceInfo(
            kind="cpu",
            index=0,
            name=f"CPU (emulated {chip.target})",
            target=chip.target,
            driver=f"NumPy {np.__version__}",
            memory=self.heap.capacity,
            multiprocessors=MULTIPROCESSORS,
            warp_size=WARP,
            max_threads=_MAX_THREADS,
            max_block=(_MAX_THREADS, _MAX_THREADS, 64),
            max_grid=(2**31 - 1, 65535, 65535),
            max_shared=chip.max_shared,
            l2_size=_NOMINAL_L2,
        )
        self._modules: dict[int, Module] = {}
        self._kernels: dict[int, LinkedKernel] = {}

    def load(self, image: Image) -> int:
        if image.format != "ptx":
            raise LoadError(f"the CPU device runs only PTX, and this is a {image.format} for {image.target}")
        module = next(self.handles)
        self._modules[module] = Module(self.heap, from_c(image.data), self._chip)
        return module

    def unload(self, module: int) -> None:
        loaded = live(self._modules, module, "module")
        del self._modules[module]
        for handle, kernel in list(self._kernels.items()):
            if kernel.module is loaded:
                self._kernels.pop(handle, None)
        loaded.unload()

    def variable(self, module: int, name: str) -> tuple[int, int]:
        for variable, allocation in live(self._modules, module, "module").allocations.items():
            if variable.name == name:
                return allocation.start, allocation.size
        raise LoadError(f"the module has no __device__ or __constant__ variable named {name!r}")

    def function(self, module: int, name: str) -> tuple[int, FunctionInfo]:
        kernel = LinkedKernel(live(self._modules, module, "module"), name)
        program = kernel.program
        handle = next(self.handles)
        self._kernels[handle] = kernel
        return handle, FunctionInfo(
            max_threads=min(program.function.max_threads or _MAX_THREADS, _MAX_THREADS),
            static_shared=kernel.static_shared,
            registers=min(program.registers, _MAX_REGISTERS),
            layout=tuple((offset, param.size) for param, offset in program.layout.argument_offsets.items()),
        )

    def encode_tensor_map(self, spec: TensorMapSpec) -> bytes:
        return tensor_map.encode(spec)

    def prepare(self, function: int, signature: Signature, config: LaunchConfig, size: int) -> PreparedLaunch:
        kernel, name = live(self._kernels, function, "kernel"), signature.short_name
        if size < kernel.argument_bytes:
            raise ArgumentError(f"{name}: its arguments take {kernel.argument_bytes} bytes, not {size}")
        chip = kernel.module.unit.chip
        config = dataclasses.replace(config, cluster=config.cluster or signature.cluster)
        if config.cluster and math.prod(config.cluster) > 1 and not chip.has_clusters:
            raise ArgumentError(f'{name}: {chip.target} has no clusters. Use Device("cpu:sm_90")')
        if not 0 < math.prod(config.block) <= _MAX_THREADS:
            raise ArgumentError(f"{name}: a block has 1 to {_MAX_THREADS} threads, not {config.block}")
        if (shared := shared_bytes(kernel, config)) > chip.max_shared:
            raise ArgumentError(f"{name}: {shared} bytes of shared memory exceed the limit of {chip.max_shared}")
        return EmulatedLaunch(self, functools.partial(run_kernel, kernel, signature), config, size)
