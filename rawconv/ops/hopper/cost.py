"""The cost model of the Hopper kernels."""

import math
from typing import Any, NamedTuple, Protocol

from rawconv.ops.family import Candidate, Source
from rawconv.ops.hopper.common import CHUNK, Format
from rawconv.ops.hopper.operands import Operands


class Work(NamedTuple):
    """What the busiest block does. Counts are for one tile."""

    kernel: str
    rounds: int  # its tiles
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
    weight_slots: int = 0
    splits: int = 1
    paired: bool = False
    pixel_major: bool = False
    loads: int = 0
    batches: int = 0
    shared_bytes: int = 0
    load_run: int = 256  # consecutive pixels
    store_run: int = 256


class Tiling(Protocol):
    @property
    def store_bytes(self) -> int: ...

    def source(self, numbers: Format) -> Source: ...

    def _asdict(self) -> dict[str, Any]: ...


def candidate(tiling: Tiling, operands: Operands, work: Work) -> Candidate:
    numbers = Format.of(operands.problem, tiling.store_bytes)
    needed = (*operands.sources, tiling.source(numbers))
    return Candidate(tiling._asdict(), estimate_us(operands, numbers, work), needed, CHUNK)


def estimate_us(operands: Operands, numbers: Format, work: Work) -> float:
    problem = operands.problem
    products = work.steps * work.tile_pixels / 64 * work.row / 32
    terms = 3 if numbers.math == "fp32" else 1
    gathered = work.kernel == "patch"
    tensor = products * terms * max(work.tile_k / 2 * 1.1, 50 if gathered else 22)
    outputs = work.tile_pixels * work.tile_k * problem.out_itemsize
    store = (
        outputs / 40 * (2 if numbers.store_bytes < 4 else 1)
        + 200
        + (work.splits > 1) * (1500 + work.splits * work.tile_pixels * work.tile_k * 4 / 60)
    )
    transposed = work.input_rows * work.row * bool(work.loads)
    shared = (
        products * (16 * (min(problem.stride[-1], 2) if gathered and not work.loads else 1) + terms * work.tile_k / 4)
        + transposed / 40
        + store / 2
    )
    copy = (
        work.input_rows * (not work.loads) * (work.row / 128 if work.pixel_major else 1)
        + work.steps * work.tile_k * numbers.weight_parts / (work.rounds if work.resident else 1 + work.paired)
    ) * max(2.5, work.row / 55)
    load = transposed / 18 * (1 + 16 / work.load_run)
    main = (tensor**4 + shared**4 + copy**4 + load**4) ** 0.25 * (1.3 if work.stages == 1 else 1)
    overlapped = work.independent > 1 or work.staggered
    tile = max(main, store, 700 / work.independent) if overlapped else main + store
    busy = (work.rounds * tile + overlapped * store) / 1750
    memory = problem.min_bytes / 2.9e6
    repack = sum(2 * part.nbytes for part in operands.repacks) / 2.6e6 + 2 * bool(operands.repacks)
    return float(2 + repack + math.pow(busy**4 + memory**4, 0.25))
