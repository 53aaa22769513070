"""The cost model of the weight-gradient kernels. tools/fit_cost_model.py fits its rates to timings on an H100."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rawconv.kernels.arguments import ceil_div
from rawconv.kernels.family import Candidate
from rawconv.kernels.hopper.common import BLOCK_PIXELS, SLICE
from rawconv.kernels.hopper.cost import CYCLES_A_MICROSECOND, SHARED_BYTES_A_CYCLE, blend
from rawconv.kernels.hopper.weight_gradient.operands import Factors
from rawconv.kernels.hopper.weight_gradient.splits import Division

SLICE_PIXELS = SLICE // 2


@dataclass(frozen=True)
class Rates:
    """Cycles for one of the thing named, unless it says otherwise."""

    launch_us: float = 1.97
    repack_launch_us: float = 1.66
    repack_bytes_a_us: float = 2950000
    memory_bytes_a_us: float = 2990000
    l2_bytes_a_cycle: float = 12400
    sharpness: float = 2.47  # of the blend of units that work at the same time: the p of a p-norm
    memory_sharpness: float = 2.99
    tensor_stretch: float = 0.692
    shared_stretch: float = 0.594
    stride_conflict: float = 2.85
    gathered_product: float = 29.5
    tma_row: float = 1.36
    tma_box: float = 27.1
    step: float = 249
    gathered_step: float = 359
    load_latency: float = 183
    batch_latency: float = 2210
    loaded_word: float = 39.3
    loaded_byte: float = 0.0544
    short_load_bytes: float = 73.6
    stored_sum: float = 0.0714
    part_bytes_a_us: float = 2780000
    sum_launch_us: float = 2.54
    summed_a_us: float = 420000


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
    loading = work.tma_rows * rates.tma_row + work.tma_boxes * rates.tma_box
    if work.loads:
        latency = work.batches_a_warp * (rates.batch_latency + work.loads * rates.loaded_word)
        stretch = 1 + rates.short_load_bytes / (2 * work.load_run)
        loading = blend(rates.sharpness, latency, work.loaded_bytes * rates.loaded_byte * stretch)
    l2 = work.loaded_bytes * blocks / rates.l2_bytes_a_cycle
    in_flight = rates.load_latency / (work.stages - 1)
    return blend(
        rates.sharpness, tensor, shared * rates.shared_stretch + conflicts, instructions, loading, l2, in_flight
    )


def estimate_us(factors: Factors, work: Work, rates: Rates = RATES) -> float:
    division, problem = work.division, factors.problem
    blocks = min(division.items, work.multiprocessors)
    rounds, step = ceil_div(division.items, blocks), _step_cycles(work, blocks, rates)
    busy = rounds * ceil_div(division.steps, division.splits) * step / CYCLES_A_MICROSECOND
    storing = rounds * work.tile_rows * division.tile_k * rates.stored_sum / CYCLES_A_MICROSECOND
    total = rates.launch_us + blend(rates.memory_sharpness, busy, problem.min_bytes / rates.memory_bytes_a_us)
    total += storing + min(step, work.loaded_bytes / 40) / CYCLES_A_MICROSECOND
    if division.has_parts:
        elements = division.part_bytes / (4 * division.splits)
        total += rates.sum_launch_us + division.part_bytes / rates.part_bytes_a_us + elements / rates.summed_a_us
    if factors.repacks:
        total += rates.repack_launch_us + sum(each.moved_bytes for each in factors.repacks) / rates.repack_bytes_a_us
    return total
