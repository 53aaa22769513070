"""Shift convolution with wgmma, for 16-bit types on Hopper. It shares its indexing with the portable kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import sources
from rawconv.kernels.arguments import ceil_div, pointer
from rawconv.kernels.family import Algorithm, Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.kernels.portable import layouts, targets
from rawconv.kernels.portable.layouts import CHUNK_BYTES
from rawconv.kernels.portable.shift import clipped_shifts, planes, rows_of
from rawconv.kernels.portable.tiles import LAUNCH_US
from rawconv.numerics.order import Order
from rawconv.numerics.types import TYPES
from rawconv.problems.shift import ShiftProblem
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device
from rawconv.runtime.tensor_maps import TensorMap, tensor_map

_PARAMETERS = (
    "CUtensorMap w, CUtensorMap y_map, const void* x, void* y, const void* moves, Product product, Planes planes, "
    "unsigned items"
)
_THREADS = 384
_SIDE = 64  # of the squares that shared memory holds
_SQUARE_BYTES = 8192
_TILE_PIXELS = 128
_STAGING_BYTES = 4 * _SQUARE_BYTES
_MBARRIER_BYTES = 128
_CHUNK_ELEMENTS = 8
_MOST_EXTENT = 2**30
_MOVE = np.dtype([("bytes", "<i8"), ("h", "<i4"), ("w", "<i4")])
_NOWHERE = -(2**31)  # a shift that no pixel survives

# The cost model, in microseconds on one multiprocessor of an H100, by the tile's width.
_STEP_US = {256: 0.74, 128: 0.47, 64: 0.37}
_STORE_US_A_BYTE = 1 / 45e3
_UNPAIRED_COST = 1.01
_BYTES_A_US = 2.8e6 / 132


class _Tiling(NamedTuple):
    tile_k: int
    cluster: int

    @property
    def stages(self) -> int:
        return 4 if self.tile_k == 256 else 6

    @property
    def shared_bytes(self) -> int:
        return self.stages * (_TILE_PIXELS + self.tile_k) // _SIDE * _SQUARE_BYTES + _STAGING_BYTES + _MBARRIER_BYTES

    def items(self, problem: ShiftProblem) -> int:
        """A cluster's tiles count as one."""
        return ceil_div(rows_of(problem), _TILE_PIXELS * self.cluster) * ceil_div(problem.k, self.tile_k)

    def source(self, dtype: str, out_dtype: str) -> Source:
        types = dtype if out_dtype == dtype else f"{dtype}_to_{out_dtype}"
        defines: dict[str, int | str] = {
            "MATH": dtype,
            "OUTPUT": TYPES[out_dtype].c,
            "TILE_K": self.tile_k,
            "STAGES": self.stages,
            "CLUSTER": self.cluster,
            "SHARED_BYTES": self.shared_bytes,
        }
        return Source(
            f"hopper_shift_{types}_k{self.tile_k}_c{self.cluster}", "hopper/shift.cu", "sm_90a", tuple(defines.items())
        )

    def estimate_us(self, problem: ShiftProblem, info: DeviceInfo) -> float:
        steps_us = ceil_div(problem.c, _SIDE) * _STEP_US[self.tile_k] * (_UNPAIRED_COST if self.cluster == 1 else 1)
        tile_us = steps_us + _TILE_PIXELS * self.tile_k * problem.out_itemsize * _STORE_US_A_BYTE
        waves = ceil_div(self.items(problem), info.multiprocessors // self.cluster)
        return LAUNCH_US + max(waves * tile_us, problem.min_bytes / (_BYTES_A_US * info.multiprocessors))


_TILINGS = [_Tiling(tile_k, cluster) for tile_k in _STEP_US for cluster in (2, 1)]
_SHIPPED = _Tiling(256, 2)


def _moves(problem: ShiftProblem) -> npt.NDArray[np.uint8]:
    """The kernel's two lists of `Move`: for the pixels that are shifted, and for those that are not."""
    moves = np.zeros((2, ceil_div(problem.c, _SIDE) * _SIDE), _MOVE)
    moves["h"][:, problem.c :] = _NOWHERE
    shift_h, shift_w = clipped_shifts(problem).T
    moves["h"][0, : problem.c], moves["w"][0, : problem.c] = shift_h, shift_w
    moves["bytes"][:, : problem.c] = np.arange(problem.c) * rows_of(problem) * problem.itemsize
    moves["bytes"][0, : problem.c] += (shift_h * problem.size[1] + shift_w) * problem.n * problem.itemsize
    return moves.view(np.uint8)


class HopperShift(Family[ShiftProblem]):
    """Its configurations have `tile_k`, the output channels of a tile, and `cluster`."""

    name = "hopper_shift"
    algorithm: Algorithm = "implicit_gemm"
    problem_type = ShiftProblem

    def refusal(self, problem: ShiftProblem, info: DeviceInfo) -> str | None:
        if sources.sm_number(info) != 90:
            return "it needs a Hopper GPU (sm_90)"
        if problem.itemsize != 2 or problem.n % _CHUNK_ELEMENTS or problem.k % _CHUNK_ELEMENTS:
            return f"it takes fp16 and bf16, with n and k multiples of {_CHUNK_ELEMENTS}"
        if max(rows_of(problem), problem.c, problem.k) > _MOST_EXTENT:
            return "it counts pixels and channels only up to 2^30"
        return None

    def candidates(self, problem: ShiftProblem, info: DeviceInfo) -> Sequence[Candidate]:
        found = [
            Candidate(
                tiling._asdict(),
                tiling.estimate_us(problem, info),
                (tiling.source(problem.dtype, problem.out_dtype),),
                CHUNK_BYTES,
            )
            for tiling in _TILINGS
        ]
        return sorted(found, key=lambda candidate: candidate.estimate_us)

    def build(self, problem: ShiftProblem, device: Device, config: Config) -> Program:
        tiling = _Tiling(int(config["tile_k"]), int(config["cluster"]))
        source = tiling.source(problem.dtype, problem.out_dtype)
        kernel = sources.load(device, source, targets.prototype(_PARAMETERS))
        items, rows = tiling.items(problem), rows_of(problem)
        clusters = min(items, device.info.multiprocessors // tiling.cluster)
        launcher = kernel.launcher(clusters * tiling.cluster, _THREADS, tiling.shared_bytes, overlap=True)
        product = layouts.product(rows, problem.k, problem.c, 1, ceil_div(problem.k, tiling.tile_k))
        moves = device.array(_moves(problem))

        def matrix_map(address: int, shape: tuple[int, int], box_rows: int) -> TensorMap:
            matrix = DeviceArray.at(device, address, (1, *shape), problem.dtype)
            return tensor_map(matrix, (1, box_rows, _SIDE), swizzle=_SIDE * problem.itemsize)

        def bind(buffers: Buffers) -> list[Step]:
            w = matrix_map(buffers.w, (problem.c, problem.k), _SIDE // tiling.cluster)
            y = (
                matrix_map(buffers.y, (problem.k, rows), _SIDE) if problem.out_dtype == problem.dtype else w
            )  # unused for fp32
            addresses = pointer(buffers.x), pointer(buffers.y), pointer(moves.address)
            return [Step(launcher, (w, y, *addresses, product, planes(problem, buffers.x), items))]

        return Program(source.name, bind)

    def order(self, problem: ShiftProblem, info: DeviceInfo, config: Config) -> Order:
        return Order()

    def prebuilt(self) -> Sequence[Source]:
        return [_SHIPPED.source(dtype, out_dtype) for dtype in ("fp16", "bf16") for out_dtype in (dtype, "fp32")]
