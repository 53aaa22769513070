"""The cost model of the weight-gradient kernels. tools/fit_cost_model.py fits its rates to timings on an H100."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rawconv.kernels.arguments import ceil_div
from rawconv.kernels.family import Candidate
from rawconv.kernels.hopper.common import BLOCK_PIXELS, SLICE, is_pointwise
from rawconv.kernels.hopper.cost import CYCLES_A_MICROSECOND, SHARED_BYTES_A_CYCLE, blend
from rawconv.kernels.hopper.weight_gradient.operands import Factors
from rawconv.kernels.hopper.weight_gradient.splits import Division

SLICE_PIXELS = SLICE // 2
_L2_BYTES = 40e6


@dataclass(frozen=True)
class Rates:
    """Cycles for one of the thing named, unless it says otherwise."""

    launch_us: float = 1.56
    repack_launch_us: float = 1.81
    repack_bytes_a_us: float = 3000000
    memory_bytes_a_us: float = 2690000
    l2_bytes_a_cycle: float = 8650
    sharpness: float = 1.71  # of the blend of units that work at the same time: the p of a p-norm
    memory_sharpness: float = 2.67
    tensor_stretch: float = 0.69
    shared_stretch: float = 0.0383
    stride_conflict: float = 1.3
    gathered_product: float = 28.7
    tma_row: float = 0.88
    tma_box: float = 1.59
    step: float = 26.1
    gathered_step: float = 347
    spilled_register: float = 0.0538  # of the time of the loads, for each
    batch_latency: float = 1130
    loaded_word: float = 8.69
    loaded_byte: float = 0.02
    short_load_bytes: float = 101
    stored_sum: float = 0.0683
    part_bytes_a_us: float = 2390000
    sum_launch_us: float = 1.34
    summed_a_us: float = 7610000
    reread_share: float = 0.0453
    first_bytes_a_cycle: float = 4.09
    ragged_row_stretch: float = 0.353
    gathering_box: float = 23.0


RATES = Rates()


class Work(NamedTuple):
    """What a kernel does. Counts are for one step."""

    division: Division
    multiprocessors: int
    tile_rows: int
    pixels: int
    stages: int
    loaded_bytes: float
    tma_rows: float = 0
    tma_boxes: float = 0
    gathered: bool = False  # x goes through ldmatrix
    batches_a_warp: float = 0
    loads: int = 0
    spilled_registers: int = 0  # of a loading thread
    load_run: int = 256  # consecutive pixels


@dataclass(frozen=True, kw_only=True)
class Estimated(Candidate):
    """A candidate with what its estimate came from, so that tools/fit_cost_model.py can try other rates."""

    basis: tuple[Factors, Work] = field(repr=False)


def _step_cycles(work: Work, blocks: int, rates: Rates) -> float:
    tile_k = work.division.tile_k
    products = work.tile_rows // BLOCK_PIXELS * work.pixels // SLICE_PIXELS
    tensor = products * tile_k / 2 * rates.tensor_stretch
    shared = (products * SLICE * (BLOCK_PIXELS + tile_k) + work.loaded_bytes) / SHARED_BYTES_A_CYCLE
    conflicts = products * rates.stride_conflict * (work.gathered and work.division.problem.stride[-1] % 2 == 0)
    instructions = rates.step + work.gathered * (products * rates.gathered_product + rates.gathered_step)
    problem = work.division.problem
    ragged = (problem.layout == "nhwc") * ((problem.c % 16 != 0) + (problem.k % 16 != 0))  # rows start between sectors
    box = rates.tma_box + rates.gathering_box * (not is_pointwise(problem))
    loading = work.tma_rows * rates.tma_row * (1 + ragged * rates.ragged_row_stretch) + work.tma_boxes * box
    if work.loads:
        latency = work.batches_a_warp * (rates.batch_latency + work.loads * rates.loaded_word)
        stretch = 1 + rates.short_load_bytes / (2 * work.load_run)
        loading = blend(rates.sharpness, latency, work.loaded_bytes * rates.loaded_byte * stretch)
        loading *= 1 + work.spilled_registers * rates.spilled_register
    l2 = work.loaded_bytes * blocks / rates.l2_bytes_a_cycle
    return blend(rates.sharpness, tensor, shared * rates.shared_stretch + conflicts, instructions, loading, l2)


def estimate_us(factors: Factors, work: Work, rates: Rates = RATES) -> float:
    division, problem = work.division, factors.problem
    items = division.items
    blocks = min(items, work.multiprocessors)
    rounds, step = ceil_div(items, blocks), _step_cycles(work, blocks, rates)
    busy = rounds * ceil_div(division.steps, division.splits) * step / CYCLES_A_MICROSECOND
    # Tiles that read the same pixels drift apart if their work differs, and then one finds them gone from L2.
    drifts = problem.min_bytes > _L2_BYTES and problem.c % BLOCK_PIXELS != 0
    moved = problem.min_bytes * (1 + drifts * rates.reread_share * min(division.tiles - 1, 2))
    total = rates.launch_us + blend(rates.memory_sharpness, busy, moved / rates.memory_bytes_a_us)
    storing = rounds * work.tile_rows * division.tile_k * rates.stored_sum
    total += (storing + min(step, work.loaded_bytes / rates.first_bytes_a_cycle)) / CYCLES_A_MICROSECOND
    if part_bytes := division.part_bytes:
        elements = part_bytes / (4 * division.splits)
        total += rates.sum_launch_us + part_bytes / rates.part_bytes_a_us + elements / rates.summed_a_us
    if factors.repacks:
        total += rates.repack_launch_us + factors.repacked_bytes / rates.repack_bytes_a_us
    return total
