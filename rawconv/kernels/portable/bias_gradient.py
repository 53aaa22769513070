"""The gradient of a bias, for any family's weight gradient: ptx/src/portable/gradients/bias.cu."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from rawconv.kernels import overlap, sources
from rawconv.kernels.arguments import (
    ELEMENT_TYPES,
    WORKSPACE_ALIGNMENT,
    ceil_div,
    divisor,
    plain_epilogue,
    pointer,
    round_up,
)
from rawconv.kernels.family import Buffers, Program, Source, Step
from rawconv.kernels.portable import layouts, split_sum, targets
from rawconv.kernels.portable.layouts import CHUNK_BYTES, Fields, Slab
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device

_PROTOTYPE = ("const void* y, void* parts, BiasShape shape", "portable/gradients/arguments.h")
_MOST_LANES = 32
_MOST_PIXELS = 2**30  # of one launch
_BLOCKS_A_MULTIPROCESSOR = 3
_FEWEST_ROWS_A_THREAD = 4


def source_for(target: str) -> Source:
    return targets.make_source("gradients/bias", "", target, {})


class _Columns(NamedTuple):
    """y as columns of rows that are `width` elements wide."""

    problem: ConvProblem
    width: int

    @property
    def last(self) -> bool:
        return self.problem.layout == "nhwc"

    @property
    def total(self) -> int:
        return self.problem.k // self.width if self.last else self.problem.k

    @property
    def lanes(self) -> int:
        return min(1 << (self.total - 1).bit_length(), _MOST_LANES) if self.last else 1

    @property
    def tiles(self) -> int:
        return ceil_div(self.total, self.lanes)

    def rows(self, pixels: int) -> int:
        return pixels if self.last else pixels // self.width

    def fields(self, slab: Slab, splits: int) -> Fields:
        """A `BiasShape`."""
        problem, plane, rows = self.problem, math.prod(self.problem.out_size), self.rows(slab.rows)
        return {
            "split": split_sum.split(problem.k, rows, splits),
            "rows": rows,
            "columns": self.total,
            "width": self.width,
            "type": ELEMENT_TYPES[problem.dtype],
            "channels_last": int(self.last),
            "lanes": divisor(self.lanes),
            "column_tiles": divisor(self.tiles),
            "run": divisor(1 if self.last else self.rows(slab.extent[1])),
            "run_pitch": problem.k if self.last else problem.k * plane,
            "column_pitch": self.width if self.last else plane,
        }


def with_bias_gradient(problem: ConvProblem, device: Device, program: Program) -> Program:
    """A weight gradient's program, followed by the launches that write `Buffers.bias` if the problem has one."""
    if not problem.bias:
        return program
    plane, last, vector = math.prod(problem.out_size), problem.layout == "nhwc", CHUNK_BYTES // problem.itemsize
    narrow = _Columns(problem, 1)
    wide = _Columns(problem, vector) if (problem.k if last else plane) % vector == 0 else narrow
    slabs = layouts.slabs((problem.n, plane), _MOST_PIXELS)
    turns = wide.rows(slabs[0].rows) * wide.lanes // targets.THREADS
    filling = _BLOCKS_A_MULTIPROCESSOR * device.info.multiprocessors // wide.tiles
    splits = max(1, min(filling, turns // _FEWEST_ROWS_A_THREAD))
    parts = splits * len(slabs)

    source = overlap.twin(source_for(targets.target_of(device.info)), sources.sm_number(device.info))
    kernel, early = sources.load(device, source, targets.prototype(*_PROTOTYPE)), overlap.is_twin(source)
    launchers = {each: kernel.launcher(each.tiles * splits, targets.THREADS, overlap=early) for each in {narrow, wide}}
    add = split_sum.adder(device, problem.k, parts) if parts > 1 or problem.bias_dtype != "fp32" else None
    offset = round_up(program.workspace_size, WORKSPACE_ALIGNMENT)

    def bind(buffers: Buffers) -> Sequence[Step]:
        columns = wide if buffers.y % CHUNK_BYTES == 0 else narrow
        sums, steps = buffers.workspace + offset if add else buffers.bias, list(program.bind(buffers))
        for number, slab in enumerate(slabs):
            image, pixel = slab.origin
            y = buffers.y + (image * plane * problem.k + pixel * (problem.k if last else 1)) * problem.itemsize
            own = sums + split_sum.parts_bytes(problem.k, number * splits)
            steps.append(Step(launchers[columns], (pointer(y), pointer(own), columns.fields(slab, splits))))
        return [*steps, add(sums, buffers.bias, plain_epilogue(problem.bias_dtype))] if add else steps

    size = offset + split_sum.parts_bytes(problem.k, parts) if add else program.workspace_size
    return dataclasses.replace(program, bind=bind, workspace_size=size)
