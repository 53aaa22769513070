"""The CPU device as an AMD GPU."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from rawconv.abi.signature import Signature
from rawconv.cpu.amdgpu.chips import TARGETS, Chip, chip_of
from rawconv.cpu.amdgpu.decoding.code_object import CodeObject, Symbol
from rawconv.cpu.amdgpu.launch import run_kernel
from rawconv.cpu.amdgpu.program import Program
from rawconv.cpu.machine.backend import EmulatedBackend, EmulatedLaunch, live
from rawconv.cpu.machine.heap import Heap
from rawconv.drivers.backend import DeviceInfo, FunctionInfo, LaunchConfig, PreparedLaunch
from rawconv.errors import ArgumentError, LoadError, NoDeviceError
from rawconv.objects.image import Image
from rawconv.text import shortened

_MAX_THREADS = 1024
_MAX_WORK_ITEMS = 2**32 - 1  # along an axis
_NOMINAL_L2 = 4 << 20
_NAMED_REFUSALS = 5


@dataclass
class LoadedObject:
    code: CodeObject
    chip: Chip
    base: int
    programs: dict[Symbol, Program] = field(default_factory=dict)

    @classmethod
    def load(cls, data: bytes, chip: Chip, heap: Heap) -> "LoadedObject":
        code = CodeObject(data)
        allocation = heap.allocate(code.size, "the code object")
        try:
            allocation.data[0, : len(code.contents)] = np.frombuffer(code.contents, np.uint8)
            allocation.data[0, len(code.contents) :] = 0
            code.relocate(allocation.data[0].data, allocation.start)
        except BaseException:
            heap.free(allocation.start)
            raise
        return cls(code, chip, allocation.start)

    def program(self, name: str) -> Program:
        symbol = self.code.kernel(name)
        if symbol not in self.programs:
            program = Program(self.code, self.code.descriptor(symbol), self.chip)
            if refusals := program.refusals():
                more = [f"and {len(refusals) - _NAMED_REFUSALS} more"] * (len(refusals) > _NAMED_REFUSALS)
                lines = [f"{shortened(name)}: the CPU device cannot emulate", *refusals[:_NAMED_REFUSALS], *more]
                raise LoadError("\n  ".join(lines))
            self.programs[symbol] = program
        return self.programs[symbol]


class AmdgpuBackend(EmulatedBackend):
    def __init__(self, target: str) -> None:
        super().__init__()
        if target not in TARGETS:
            raise NoDeviceError(f"the CPU device does not emulate {target}. Of AMD's chips it has {', '.join(TARGETS)}")
        self.chip = chip_of(target)
        self.info = DeviceInfo(
            kind="cpu",
            index=0,
            name=f"CPU (emulated {target})",
            target=target,
            driver=f"NumPy {np.__version__}",
            memory=self.heap.capacity,
            multiprocessors=self.chip.compute_units,
            warp_size=self.chip.wave_size,
            max_threads=_MAX_THREADS,
            max_block=(_MAX_THREADS,) * 3,
            max_grid=(2**31 - 1, 65536, 65536),
            max_shared=self.chip.lds,
            l2_size=_NOMINAL_L2,
        )
        self.objects: dict[int, LoadedObject] = {}
        self._kernels: dict[int, tuple[LoadedObject, Program]] = {}

    def load(self, image: Image) -> int:
        if image.format != "hsaco":
            raise LoadError(f"cpu:{self.chip.name} runs only HSACO, and this is {image.format} for {image.target}")
        module = next(self.handles)
        self.objects[module] = LoadedObject.load(image.data, self.chip, self.heap)
        return module

    def unload(self, module: int) -> None:
        loaded = live(self.objects, module, "module")
        del self.objects[module]
        for handle, (owner, _) in list(self._kernels.items()):
            if owner is loaded:
                self._kernels.pop(handle, None)
        self.heap.free(loaded.base)

    def variable(self, module: int, name: str) -> tuple[int, int]:
        loaded = live(self.objects, module, "module")
        if (symbol := loaded.code.symbols.get(name)) is None:
            raise LoadError(f"the module has no __device__ or __constant__ variable named {name!r}")
        return loaded.base + symbol.address, symbol.size

    def function(self, module: int, name: str) -> tuple[int, FunctionInfo]:
        loaded = live(self.objects, module, "module")
        program, handle = loaded.program(name), next(self.handles)
        self._kernels[handle] = loaded, program
        return handle, FunctionInfo(_MAX_THREADS, program.descriptor.lds_size, registers=len(program.vector_rows[0]))

    def prepare(self, function: int, signature: Signature, config: LaunchConfig, size: int) -> PreparedLaunch:
        (_, program), name = live(self._kernels, function, "kernel"), signature.short_name
        if config.cluster and math.prod(config.cluster) > 1:
            raise ArgumentError(f"{name}: {self.chip.name} has no clusters")
        if not 0 < math.prod(config.block) <= _MAX_THREADS:
            raise ArgumentError(f"{name}: a block has 1 to {_MAX_THREADS} threads, not {config.block}")
        if (shared := program.descriptor.lds_size + config.shared) > self.chip.lds:
            raise ArgumentError(f"{name}: {shared} bytes of shared memory exceed the limit of {self.chip.lds}")
        return EmulatedLaunch(self, functools.partial(self._run, function, signature), config, size)

    def _run(self, function: int, signature: Signature, config: LaunchConfig, arguments: bytes) -> None:
        loaded, program = live(self._kernels, function, "kernel")
        if any(blocks * threads > _MAX_WORK_ITEMS for blocks, threads in zip(config.grid, config.block, strict=True)):
            raise ArgumentError(f"{signature.short_name}: blocks times threads must be under 2^32 in each dimension")
        run_kernel(self.heap, program, loaded.base, signature, config, arguments)
