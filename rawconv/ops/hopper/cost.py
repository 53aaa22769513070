"""The cost model of the Hopper kernels."""

import math
from dataclasses import dataclass

from rawconv.ops.arguments import ceil_div
from rawconv.ops.hopper.common import Format
from rawconv.ops.hopper.operands import Operands
from rawconv.problems.conv import ConvProblem


@dataclass(frozen=True)
class Work:
    """What a kernel does for one tile, and how many tiles there are."""

    tiles: int
    multiprocessors: int
    tile_pixels: int
    tile_k: int
    row: int
    steps: float
    copied_rows: float  # by the copy engine
    overlapped: bool  # one warpgroup stores while another multiplies
    depth: int  # stages in the ring
    splits: int = 1
    paired: bool = False
    gathered: bool = False  # pixels reach the tensor cores through ldmatrix
    groups: int = 2
    column_stride: int = 1
    transposed_rows: float = 0
    batches: float = 0
    loads: int = 0
    store_run: int = 64


def estimate_us(problem: ConvProblem, operands: Operands, numbers: Format, work: Work) -> float:
    products = work.steps * work.tile_pixels / 64 * work.row / 32
    terms = 3 if numbers.math == "fp32" else 1
    tensor = products * terms * work.tile_k / 2 * 1.1
    outputs = work.tile_pixels * work.tile_k * problem.out_itemsize
    store = (
        outputs / 40 * (2 if numbers.store_bytes < 4 else 1)
        + 200
        + (work.splits > 1) * (1500 + work.splits * work.tile_pixels * work.tile_k * 4 / 60)
    )
    shared = (
        products * (16 * min(work.column_stride, 2) + terms * work.tile_k / 4)
        + work.transposed_rows * work.row / 40
        + store / 2
    )
    copy = work.copied_rows * max(2.5, work.row / 55)
    latency = work.gathered * (work.steps * 120 + 500) + work.batches * 1500 / 7 * 0
    main = (tensor**4 + shared**4 + copy**4 + latency**4 + (work.batches * 200) ** 4) ** 0.25
    tile = max(main, store) if work.overlapped else main + store
    busy = (ceil_div(work.tiles, work.multiprocessors) * tile + work.overlapped * store) / 1750
    memory = operands.problem.min_bytes / 2.9e6
    repack = sum(2 * part.nbytes for part in operands.repacks) / 2.6e6 + 2 * bool(operands.repacks)
    return float(2 + repack + math.pow(busy**4 + memory**4, 0.25))
