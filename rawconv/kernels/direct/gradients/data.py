"""The data gradients of strided thin layers: ptx/src/direct/gradients/depthwise_data.cu and stem_data.cu."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div
from rawconv.kernels.direct.base import By, Layout, Variant
from rawconv.kernels.direct.cost import WARP, Work, resident_blocks, store_traffic
from rawconv.kernels.direct.gradients import staging
from rawconv.kernels.direct.gradients.base import GradientFamily
from rawconv.kernels.direct.gradients.staging import CHUNK_CHANNELS, THREADS, WARPS, Box, Loads, Tensor, Tiles
from rawconv.kernels.direct.shape import Shape
from rawconv.problems.conv import ConvProblem

_SET_PHASES = 4
_REACHED_BYTES = 32
_TASK_STRIDES = 32
_MOST_REACHED = 1024  # entries in the table of taps


class _Cut(NamedTuple):
    chunks: int  # of y's channels, in a block
    tile_h: int
    tile_w: int


class _Reach(NamedTuple):
    """Along one axis, the pixels of y that add to a stride of x, counted from the one at that stride."""

    first: int
    extent: int

    @classmethod
    def of(cls, taps: int, stride: int, dilation: int, pad: int) -> "_Reach":
        first = ceil_div(pad - (taps - 1) * dilation, stride)
        return cls(first, (stride - 1 + pad) // stride - first + 1)


class _Phases(NamedTuple):
    rows: _Reach
    columns: _Reach
    reach: int
    sets: int
    strides_h: int
    strides_w: int

    @classmethod
    def of(cls, shape: Shape) -> "_Phases":
        rows = _Reach.of(shape.filter_h, shape.stride_h, shape.dilation_h, shape.pad_h)
        columns = _Reach.of(shape.filter_w, shape.stride_w, shape.dilation_w, shape.pad_w)
        sets = ceil_div(shape.stride_h * shape.stride_w, _SET_PHASES)
        strides = ceil_div(shape.in_h, shape.stride_h), ceil_div(shape.in_w, shape.stride_w)
        return cls(rows, columns, shape.filter_d * rows.extent * columns.extent, sets, *strides)

    @property
    def weights_at(self) -> int:
        return staging.TABLE_AT + self.sets * self.reach * _REACHED_BYTES


class _TileWork(NamedTuple):
    instructions: float
    wavefronts: float
    matrix_instructions: float
    store_segment: float  # consecutive bytes in a warp's store


class _StridedData(GradientFamily):
    directions = ("data",)
    tiling_struct = "PhasesTiling"
    tensors = "void* x, const void* w, const void* y"
    cut_type = _Cut
    file: ClassVar[str]
    resident: ClassVar[int]

    @abstractmethod
    def slab_chunks(self, problem: ConvProblem) -> Sequence[int]:
        """What a block may take of y's channels."""

    @abstractmethod
    def weight_bytes(self, shape: Shape, box: Box) -> int: ...

    @abstractmethod
    def tile_work(self, problem: ConvProblem, shape: Shape, phases: _Phases, cut: _Cut) -> _TileWork: ...

    def shape_refusal(self, problem: ConvProblem, shape: Shape) -> str | None:
        if shape.stride_d > 1 or shape.stride_h * shape.stride_w == 1:
            return "it is for strides along the last two axes"
        if problem.out_dtype.startswith("int"):
            return "it writes no integers"
        phases = _Phases.of(shape)
        return "its strides reach too far" if phases.sets * phases.reach > _MOST_REACHED else None

    def cuts(self, problem: ConvProblem, shape: Shape, info: DeviceInfo) -> Iterator[_Cut]:
        phases = _Phases.of(shape)
        for chunks in self.slab_chunks(problem):

            def stage_bytes(height: int, width: int, chunks: int = chunks) -> int:
                return _box(problem, shape, phases, _Cut(chunks, height, width)).nbytes

            fixed = phases.weights_at + self.weight_bytes(shape, _box(problem, shape, phases, _Cut(chunks, 1, 2)))
            for blocks in (1, self.resident, 3 * self.resident):
                room = staging.stage_room(info, blocks, fixed)
                if tile := staging.thriftiest_tile(phases.strides_h, phases.strides_w, room, stage_bytes):
                    yield _Cut(chunks, *tile)

    def layout(self, problem: ConvProblem, shape: Shape, info: DeviceInfo, cut: _Cut) -> Layout | None:
        if cut.chunks not in self.slab_chunks(problem):
            return None
        phases = _Phases.of(shape)
        box = _box(problem, shape, phases, cut)
        tiles = Tiles((problem.n, shape.in_d, phases.strides_h, phases.strides_w), cut.tile_h, cut.tile_w)
        stages_at = phases.weights_at + self.weight_bytes(shape, box)
        shared = stages_at + 2 * box.nbytes
        resident = max(min(resident_blocks(info, THREADS, 1, shared), self.resident), 1)
        slabs = ceil_div(box.tensor.bundle_chunks, cut.chunks)
        splits = tiles.splits(slabs, resident * info.multiprocessors)
        lead = _lead(phases, box.loads)
        tiling = {
            "tiles": tiles.fields(stages_at, box.nbytes),
            "y": box.fields(0),
            "top": phases.rows.first,
            "left": phases.columns.first - lead,
            "lead": lead,
            "reach_w": By(phases.columns.extent),
            "reach_h": By(phases.rows.extent),
            "reach": phases.reach,
            "stride_w": By(shape.stride_w),
            "phase_sets": By(phases.sets),
            "slabs": By(slabs),
            "splits": splits,
            "taps": By(shape.taps),
            "channels": By(shape.c),
            "weights_at": phases.weights_at,
        }
        blocks, turns = slabs * splits, ceil_div(tiles.total, splits)
        instructions, wavefronts, fetched = box.cost()
        tile = self.tile_work(problem, shape, phases, cut)
        resident = min(resident, ceil_div(blocks, info.multiprocessors))
        written = store_traffic(problem, tile.store_segment, aligned=False)
        work = Work(
            memory_bytes=problem.min_bytes,
            cache_bytes=blocks * turns * fetched + written * math.prod(problem.x_shape) / math.prod(problem.y_shape),
            instructions=blocks * (turns * (instructions + tile.instructions) + stages_at / 4),
            wavefronts=blocks * turns * (wavefronts + tile.wavefronts),
            matrix_instructions=blocks * turns * tile.matrix_instructions,
            pieces=blocks,
            warps=resident * WARPS,
            serial_cycles=1000 + 700 * turns * max(box.round_trips, 1) / resident,
        )
        variant = self.variant(problem.layout, shape.c, shape.k)
        return Layout(cut._asdict(), variant, shape, tiling, tiles.total, (blocks, 1), THREADS, shared, work)

    def variants(self) -> Sequence[Variant]:
        return [self.variant(layout, 1, 1) for layout in ("nhwc", "nchw")]

    def variant(self, layout: str, channels: int, filters: int) -> Variant:
        """For groups of so many."""
        defines = {"CHANNELS_LAST": int(layout == "nhwc"), "MIN_BLOCKS": self.resident}
        return Variant(f"gradients/{self.file}", layout, tuple(defines.items()))


class DepthwiseData(_StridedData):
    name = "direct_depthwise_data"
    file = "depthwise_data"
    resident = 3

    def shape_refusal(self, problem: ConvProblem, shape: Shape) -> str | None:
        if shape.c not in (1, shape.k) or CHUNK_CHANNELS % shape.k:
            return "it is for groups of 1, 2, 4 or 8 filters, on one channel or as many"
        return super().shape_refusal(problem, shape)

    def variant(self, layout: str, channels: int, filters: int) -> Variant:
        file, tag, defines = super().variant(layout, channels, filters)
        tag += f"_g{channels}" * (channels > 1) + f"_m{filters}" * (filters > channels)
        return Variant(file, tag, (*defines, ("GROUP", channels), ("MULTIPLIER", filters // channels)))

    def slab_chunks(self, problem: ConvProblem) -> Sequence[int]:
        chunks = ceil_div(problem.k, CHUNK_CHANNELS)
        return sorted({ceil_div(chunks, ceil_div(chunks, most)) for most in (1, 4, 8, 16)})

    def weight_bytes(self, shape: Shape, box: Box) -> int:
        return shape.taps * shape.c * box.chunks * CHUNK_CHANNELS * 4

    def tile_work(self, problem: ConvProblem, shape: Shape, phases: _Phases, cut: _Cut) -> _TileWork:
        tasks = ceil_div(cut.tile_h * cut.tile_w * cut.chunks, THREADS) * WARPS
        last = problem.layout == "nhwc"
        instructions = 30 + phases.sets * (22 * phases.reach + (130 if last else 200)) + 12 * shape.taps * shape.c
        wavefronts = phases.sets * (6 * phases.reach + 24) + 2 * shape.taps * shape.c
        segment = cut.chunks * CHUNK_CHANNELS * shape.c // shape.k if last else min(cut.tile_w, WARP) * shape.stride_w
        return _TileWork(tasks * instructions, tasks * wavefronts, 0, segment * problem.out_itemsize)


class StemData(_StridedData):
    name = "direct_stem_data"
    file = "stem_data"
    resident = 2

    def shape_refusal(self, problem: ConvProblem, shape: Shape) -> str | None:
        if shape.groups > 1 or shape.c > CHUNK_CHANNELS:
            return f"it is for one group of at most {CHUNK_CHANNELS} input channels"
        return super().shape_refusal(problem, shape)

    def slab_chunks(self, problem: ConvProblem) -> Sequence[int]:
        return [2 * ceil_div(problem.k, 2 * CHUNK_CHANNELS)]

    def weight_bytes(self, shape: Shape, box: Box) -> int:
        return shape.taps * shape.c * box.pitch

    def tile_work(self, problem: ConvProblem, shape: Shape, phases: _Phases, cut: _Cut) -> _TileWork:
        tasks = ceil_div(ceil_div(cut.tile_h * cut.tile_w, _TASK_STRIDES) * phases.sets, WARPS) * WARPS
        steps, taps = cut.chunks // 2, shape.taps / phases.sets
        instructions = 450 + phases.reach * (12 + 10 * steps) + 4 * taps * steps
        wavefronts = steps * (8 * phases.reach + 2 * taps) + 64
        return _TileWork(tasks * instructions, tasks * wavefronts, tasks * 2 * taps * steps, 16)


def _lead(phases: _Phases, loads: Loads) -> int:
    return phases.columns.first % 2 if loads == Loads.PAIRS else 0


def _box(problem: ConvProblem, shape: Shape, phases: _Phases, cut: _Cut) -> Box:
    y = Tensor(problem.k, shape.out_d, shape.out_h, shape.out_w, problem.layout == "nhwc", problem.k)
    loads = y.loads(cut.tile_w)
    columns = _lead(phases, loads) + cut.tile_w + phases.columns.extent - 1
    columns += columns % 2 * (loads == Loads.PAIRS)
    rows = cut.tile_h + phases.rows.extent - 1
    return Box(y, loads, 1, cut.chunks, shape.filter_d, rows, columns, -shape.dilation_d)
