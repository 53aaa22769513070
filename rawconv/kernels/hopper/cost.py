"""The cost model of the Hopper kernels: what each unit of a multiprocessor does for a tile, and which one binds.

Times are in cycles until the end. The rates were fitted to timings of many layers and configurations on an H100;
tools/fit_cost_model.py fits them again.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rawconv.kernels.family import Candidate, Config, Source
from rawconv.kernels.hopper.common import BLOCK_PIXELS, CHUNK, SECTOR, SLICE, Format, output_pixels, weight_run
from rawconv.kernels.hopper.operands import Operands
from rawconv.problems.conv import ConvProblem

CYCLES_A_MICROSECOND = 1755
SHARED_BYTES_A_CYCLE = 128
_L1_AND_SHARED_BYTES = 256 * 1024
_TRANSPOSING_WARPS = 8
_LINE = 128
_SUMS_AT_ONCE = 128 * 256  # of split tiles, that two warpgroups load
_HOT_WEIGHTS = 4096


@dataclass(frozen=True)
class Rates:
    """Cycles for one of the thing named, unless it says otherwise."""

    launch_us: float = 1.65
    cluster_launch_us: float = 0.682
    repack_launch_us: float = 1.81
    repack_bytes_a_us: float = 3020000
    spread_launch_us: float = 0.942
    spread_bytes_a_us: float = 2080000
    memory_bytes_a_us: float = 2820000
    l2_bytes_a_cycle: float = 6810
    sharpness: float = 3.27  # of the blend of units that work at the same time: the p of a p-norm
    memory_sharpness: float = 1.98
    tensor_stretch: float = 0.78
    shared_stretch: float = 0.933
    stride_conflict: float = 8.24
    copied_row: float = 0.917
    ragged_row_stretch: float = 0.15  # of rows that do not start on sectors
    phase_step: float = 153
    gathering_step: float = 198
    weight_box: float = 54.5
    hot_weight_row: float = 0.224
    pair_step: float = 223
    gathered_product: float = 10.2
    gathered_block: float = 202
    step_latency: float = 298
    split_product: float = 74.7
    split_stall: float = 1.81
    halo_step: float = 34.7
    stage: float = 197
    batch_latency: float = 1120
    loaded_word: float = 20.6
    loaded_byte: float = 0.0412
    l1_pressure_bytes: float = 11300
    partial_line_share: float = 0.078
    reread_share: float = 0.0113
    short_load_bytes: float = 1.08
    transposed_byte: float = 0.0301
    stored_row_byte: float = 0.0355
    stored_plane_byte: float = 0.0273
    stored_plane_piece: float = 0.136
    stored_row_piece: float = 0.11
    flat_element: float = 0.163
    run: float = 178
    run_channel: float = 4.14
    run_element: float = 0.111
    strided_element: float = 0.335
    paired_element: float = 0.0744
    partial_sectors_a_us: float = 71500
    partial_plane_sectors_a_us: float = 131000
    stored_block: float = 36.3
    converted_element: float = 0.139
    short_store_bytes: float = 0.58
    store_contention: float = 0.545
    store_exposed: float = 0.668
    phase_tile: float = 612
    phases_in_a_row: float = 0.0902
    wanted_registers: float = 8.94
    run_registers: float = 32.0
    spilled_register: float = 0.00769  # of the time of a tile, for each that is missing
    split_tile: float = 2760
    split_byte: float = 0.0217
    split_turn: float = 170
    idle_relief: float = 0.222  # the share of a last round's idle blocks that the others gain in clock and bandwidth
    shallow_ring: float = 0.331
    first_bytes_a_cycle: float = 29.0


RATES = Rates()


class Work(NamedTuple):
    """What a kernel does. Counts are for one tile."""

    kernel: Literal["im2col", "phases", "patch", "halo"]
    tiles: int
    blocks: int  # in the grid
    tile_pixels: int
    tile_k: int
    row: int
    steps: float
    input_rows: float  # of `row` bytes, brought into shared memory
    stages: int
    stages_a_tile: float
    groups: int = 2
    independent: int = 1  # tiles in progress at once
    staggered: bool = False
    resident: bool = False
    spare_registers: int = 0  # of a multiplying thread
    splits: int = 1
    paired: bool = False
    pixel_major: bool = False
    rereads_far_apart: bool = False  # so that some come from memory again
    loads: int = 0
    batches: int = 0
    shared_bytes: int = 0
    load_run: int = 256  # consecutive pixels
    store_run: int = 0  # 0 if a tile runs on through the plane
    gathers: bool = False  # TMA works in its im2col mode
    in_a_row: int = 1  # tiles that go to one block
    stored_parts: int = 1
    store_stride: int = 1  # between the pixels of a phase
    spread_elements: int = 0  # of x, in the whole problem, that a second kernel lays out

    @property
    def rounds(self) -> int:
        """The tiles of the busiest block."""
        return -(-self.tiles // (self.blocks * self.in_a_row)) * self.in_a_row

    @property
    def group_pixels(self) -> int:
        return self.tile_pixels // (1 if self.independent > 1 else self.groups)

    @property
    def products(self) -> float:
        return self.steps * self.tile_pixels / BLOCK_PIXELS * self.row / SLICE

    @property
    def rough_cost(self) -> float:
        """Enough to choose among one kernel's shapes of tile."""
        loading = 6 * (1 + 16 / self.load_run) if self.loads else 1
        return self.tiles * (self.steps * self.tile_pixels + self.input_rows * loading)

    @property
    def input_bytes(self) -> float:
        return self.input_rows * self.row


@dataclass(frozen=True, kw_only=True)
class Estimated(Candidate):
    """A candidate with what its estimate came from, so that tools/fit_cost_model.py can try other rates."""

    basis: tuple[Operands, Format, Work] = field(repr=False)


def candidate(config: Config, source: Source, operands: Operands, numbers: Format, work: Work) -> Candidate:
    basis = (operands, numbers, work)
    return Estimated(config, estimate_us(*basis), (*operands.sources, source), CHUNK, basis=basis)


def best_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Of those that differ only in their shape of tile or share of L1, one stands for all, so a search sees variety."""
    kept: dict[object, Candidate] = {}
    for each in sorted(candidates, key=lambda each: each.estimate_us):
        kept.setdefault(
            (each.sources, *map(each.config.get, ("splits", "together")), bool(each.config.get("columns"))), each
        )
    return list(kept.values())


def blend(sharpness: float, *times: float) -> float:
    total = 0.0
    for time in times:
        total += time**sharpness
    return math.pow(total, 1 / sharpness)


def _run_length(problem: ConvProblem, work: Work) -> int:
    """The consecutive outputs of one channel that a warpgroup has in a tile."""
    return min(work.store_run or math.prod(problem.out_size), work.stored_parts * work.group_pixels)


def _storing(problem: ConvProblem, numbers: Format, work: Work, rates: Rates) -> float:
    size, elements = problem.out_itemsize, work.tile_pixels * work.tile_k
    cycles = work.tile_pixels / BLOCK_PIXELS * rates.stored_block + (size == 1) * elements * rates.converted_element
    pieces = elements * size / numbers.store_bytes
    if numbers.store_bytes == SECTOR and not numbers.planar:
        return cycles + elements * rates.flat_element
    if not numbers.planar:
        return (
            cycles
            + elements * size * rates.stored_row_byte
            + (numbers.store_bytes < CHUNK) * pieces * rates.stored_row_piece
        )
    cycles += elements * (work.store_stride - 1) * rates.strided_element
    run = _run_length(problem, work)
    if numbers.store_bytes == SECTOR:
        pitch = work.store_run or math.prod(problem.out_size)
        runs = max(1, work.group_pixels // pitch) if work.store_run else 1 + (work.group_pixels - 1) / pitch
        a_run = elements / work.group_pixels * rates.run_channel + elements * rates.run_element
        return cycles + runs * (a_run + work.tile_pixels / work.group_pixels * rates.run)
    cycles += elements * (work.stored_parts > 1) * rates.paired_element
    short = 1 + rates.short_store_bytes / (size * run)
    return cycles + short * (elements * size * rates.stored_plane_byte + pieces * rates.stored_plane_piece)


def _transposing(problem: ConvProblem, work: Work, rates: Rates) -> float:
    if not work.loads:
        return 0
    plane = math.prod(problem.size)
    latency = work.batches * (rates.batch_latency + work.loads * rates.loaded_word) / _TRANSPOSING_WARPS
    stretch = 1 + rates.short_load_bytes / (problem.itemsize * min(work.load_run, plane))
    stretch *= 1 + rates.l1_pressure_bytes / (_L1_AND_SHARED_BYTES - work.shared_bytes)
    return blend(rates.sharpness, latency, work.input_bytes * rates.loaded_byte * stretch)


def _copying(operands: Operands, work: Work, weight_bytes: float, rates: Rates) -> float:
    problem = operands.problem
    # Rows that start between sectors are fetched a sector at a time.
    ragged = 1 + rates.ragged_row_stretch * work.row / SECTOR * (problem.c * problem.itemsize % SECTOR != 0)
    rows = 0 if work.loads else work.input_bytes / (2 * BLOCK_PIXELS if work.pixel_major else work.row / ragged)
    step = work.gathers * rates.gathering_step + (work.kernel == "phases") * rates.phase_step
    if operands.transposed:
        run = weight_run(work.tile_k // (1 + work.paired))
        weight_rows = weight_bytes / (2 * run)
        step += (work.tile_k // run - 1) * rates.weight_box * (not work.resident)
    else:
        weight_rows = weight_bytes / work.row * ragged
    # Every block asks for the same weights, and few of them lie in few of L2's slices.
    hot = weight_rows * work.blocks * rates.hot_weight_row / (1 + math.prod(problem.w_shape) / _HOT_WEIGHTS)
    engine = (rows + weight_rows) * rates.copied_row
    starting = work.steps * step * (not work.resident or work.kernel == "im2col")
    l2 = (work.input_bytes + weight_bytes) * work.blocks / rates.l2_bytes_a_cycle
    return blend(rates.sharpness, engine, starting, l2, hot)


def _multiplying(problem: ConvProblem, work: Work, rates: Rates) -> tuple[float, float, float]:
    """The cycles of the tensor cores, of shared memory, and of instructions."""
    split, gathered = problem.math == "fp32", work.kernel == "patch"
    terms = 3 if split else 1
    tensor = work.products * (terms * work.tile_k / 2 * rates.tensor_stretch + split * rates.split_stall)
    conflict = rates.stride_conflict * (gathered and not work.loads and problem.stride[-1] % 2 == 0)
    operand_bytes = SLICE * (BLOCK_PIXELS + terms * work.tile_k)
    shared = work.products * (operand_bytes / SHARED_BYTES_A_CYCLE * rates.shared_stretch + conflict)
    instructions = work.products * split * rates.split_product + work.stages_a_tile * rates.stage
    instructions += (work.kernel == "phases") * rates.phase_tile
    if gathered:
        instructions += work.products * rates.gathered_product + work.tile_pixels / BLOCK_PIXELS * rates.gathered_block
        instructions += work.steps * rates.step_latency
    elif work.kernel == "halo":
        instructions += work.steps * rates.halo_step
    return tensor + work.steps * work.paired * rates.pair_step, shared, instructions


def _adding_splits(problem: ConvProblem, work: Work, rates: Rates) -> float:
    loaded = work.splits * min(work.tile_pixels, output_pixels(problem)) * work.tile_k * 4
    turns = math.ceil(work.splits / min(4, _SUMS_AT_ONCE // (work.tile_pixels * work.tile_k)))
    return rates.split_tile + loaded * rates.split_byte + turns * rates.split_turn


def _busy_cycles(operands: Operands, numbers: Format, work: Work, rates: Rates) -> float:
    problem = operands.problem
    step_weights = work.tile_k * work.row * numbers.weight_parts
    streamed = work.steps * step_weights / (work.rounds if work.resident else 1)
    store = _storing(problem, numbers, work, rates) * work.stored_parts
    tensor, shared, instructions = _multiplying(problem, work, rates)
    shared += work.input_bytes * rates.transposed_byte * bool(work.loads)
    loading = _transposing(problem, work, rates), _copying(operands, work, streamed / (1 + work.paired), rates)
    exposed = store * rates.store_exposed
    exposed += _adding_splits(problem, work, rates) if work.splits > 1 else 0
    if work.independent > 1 or work.staggered:
        in_turn = (blend(rates.sharpness, tensor, shared, instructions) + store) / min(work.groups, work.rounds)
        tile = blend(
            rates.sharpness,
            tensor,
            shared + store * rates.store_contention,
            instructions,
            *loading,
            in_turn * (work.rounds > 1),
        )
        last = exposed
    else:
        tile, last = blend(rates.sharpness, tensor, shared, instructions, *loading) + exposed, 0
    tile *= 1 + rates.shallow_ring / (work.stages * work.independent) ** 2
    wanted = rates.run_registers if numbers.planar and numbers.store_bytes == SECTOR else rates.wanted_registers
    tile *= 1 + max(wanted - work.spare_registers, 0) * rates.spilled_register
    tile *= 1 + (work.in_a_row > 1) * rates.phases_in_a_row
    first_bytes = work.input_bytes / work.stages_a_tile + step_weights * (work.steps if work.kernel == "halo" else 1)
    rounds = work.rounds - rates.idle_relief * (work.rounds - work.tiles / work.blocks)
    return first_bytes / rates.first_bytes_a_cycle + rounds * tile + last


def _partial_row_sectors(problem: ConvProblem, numbers: Format, work: Work) -> float:
    """Where channels-last pixels do not start on sectors, each piece of one that is stored fills some only in part."""
    row = problem.k * problem.out_itemsize
    if row % SECTOR == 0 or numbers.store_bytes == SECTOR:
        return 0
    piece = (
        math.gcd(work.tile_k * problem.out_itemsize, _LINE) if numbers.store_bytes == CHUNK else 8 * numbers.store_bytes
    )
    return 0 if row <= piece else output_pixels(problem) * math.ceil(row / piece)


def _partial_plane_sectors(written: ConvProblem, numbers: Format, work: Work) -> float:
    """Two wherever one instruction's outputs end within a sector, and another's go on."""
    size, plane = written.out_itemsize, math.prod(written.output.shape[2:])
    aligned = math.gcd(SECTOR, plane * size, work.store_run * size)
    piece = work.stored_parts * (work.group_pixels if numbers.store_bytes == SECTOR else BLOCK_PIXELS)
    if numbers.store_bytes != SECTOR:
        piece = min(piece, 32 * numbers.store_bytes // size)
    breaks = 1 / piece + 1 / (work.store_run or plane) * ((work.store_run or plane) != piece)
    return written.n * plane * written.out_channels * breaks * 2 * (1 - aligned / SECTOR)


def estimate_us(operands: Operands, numbers: Format, work: Work, rates: Rates = RATES) -> float:
    problem = operands.problem
    busy = _busy_cycles(operands, numbers, work, rates) / CYCLES_A_MICROSECOND
    # A patch holds the pixels that a stride skips, too.
    whole_input = min(math.prod(problem.x_shape) * problem.itemsize, work.input_bytes * work.tiles)
    moved: float = max(
        (operands.gradient or problem).min_bytes,
        (work.kernel == "patch") * whole_input + math.prod(problem.y_shape) * problem.out_itemsize,
    )
    moved *= 1 + work.rereads_far_apart * rates.reread_share * work.tile_pixels / BLOCK_PIXELS
    reads_partial_lines = (
        not work.loads and not work.pixel_major and work.row < min(_LINE, problem.c * problem.itemsize)
    )
    moved *= 1 + reads_partial_lines * rates.partial_line_share
    memory = moved / rates.memory_bytes_a_us
    if numbers.planar:
        partial = _partial_plane_sectors(operands.gradient or problem, numbers, work)
        writing = output_pixels(problem) * problem.k * problem.out_itemsize / rates.memory_bytes_a_us
        memory = blend(rates.memory_sharpness, memory, partial and writing + partial / rates.partial_plane_sectors_a_us)
    else:
        memory += _partial_row_sectors(problem, numbers, work) / rates.partial_sectors_a_us
    total = rates.launch_us + work.paired * rates.cluster_launch_us
    if operands.repacks:
        total += rates.repack_launch_us + operands.repacked_bytes / rates.repack_bytes_a_us
    if work.spread_elements:
        spread_bytes = 2 * (work.spread_elements + math.prod(problem.y_shape))
        total += rates.spread_launch_us + spread_bytes / rates.spread_bytes_a_us
    return total + blend(rates.memory_sharpness, busy, memory)
