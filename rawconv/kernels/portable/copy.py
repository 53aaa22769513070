"""Copies between strided device arrays, with conversion."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rawconv.errors import ProblemError
from rawconv.kernels import sources
from rawconv.kernels.arguments import ELEMENT_TYPES, INDEX_LIMIT, ceil_div, divisor, pointer
from rawconv.kernels.family import Buffers, Program, Source, Step
from rawconv.kernels.portable import targets
from rawconv.kernels.portable.layouts import Fields
from rawconv.runtime.device import Device

MAX_DIMENSIONS = 8
_TILE_BITS = 11
_SQUARE_BITS = 5  # a transposed tile is at least 32 long each way, where the array is
_WIDE_TYPES = {"fp64": 5, "int64": 6}
_PARAMETERS = "const void* source, void* target, CopyShape shape, unsigned first_block"


class _Axis(NamedTuple):
    extent: int
    source: int
    target: int


_NO_AXIS = _Axis(1, 0, 0)


def source_for(target: str) -> Source:
    return targets.make_source("copy", "", target, {})


def copy_program(
    device: Device,
    shape: Sequence[int],
    source_strides: Sequence[int],
    target_strides: Sequence[int],
    source_dtype: str,
    target_dtype: str,
) -> Program:
    """Copies `Buffers.x` to `Buffers.y`. Strides count elements, and may be negative or, in the source, zero.

    A change of type passes through fp32. A target of the source's own type gets its bits.
    """
    if refusal := targets.device_refusal(device.info, needs_matrix_units=False):
        raise ProblemError(f"cannot copy on the device: {refusal}")
    source_types = ELEMENT_TYPES | (_WIDE_TYPES if target_dtype == "fp32" else {})
    if source_dtype not in source_types or target_dtype not in ELEMENT_TYPES:
        raise ProblemError(f"cannot convert {source_dtype} to {target_dtype} on the device")
    source = source_for(targets.target_of(device.info))
    if 0 in shape:
        return Program(source.name, lambda buffers: [])

    fields, blocks = _tiling(
        _merged([_Axis(*axis) for axis in zip(shape, source_strides, target_strides, strict=True)])
    )
    fields |= {"source_type": source_types[source_dtype], "target_type": ELEMENT_TYPES[target_dtype]}
    kernel = sources.load(device, source, targets.prototype(_PARAMETERS))
    most = targets.most_blocks(device.info)
    launches = [
        (first, kernel.launcher(min(most, blocks - first), targets.THREADS)) for first in range(0, blocks, most)
    ]

    def bind(buffers: Buffers) -> list[Step]:
        return [Step(launcher, (pointer(buffers.x), pointer(buffers.y), fields, first)) for first, launcher in launches]

    return Program(source.name, bind)


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """The target's densest axis first, with axes joined where both arrays allow it."""
    merged: list[_Axis] = []
    for axis in sorted((axis for axis in axes if axis.extent > 1), key=lambda axis: abs(axis.target)):
        last = merged[-1] if merged else None
        if last and (axis.source, axis.target) == (last.source * last.extent, last.target * last.extent):
            merged[-1] = last._replace(extent=last.extent * axis.extent)
        else:
            merged.append(axis)
    if len(merged) > MAX_DIMENSIONS:
        raise ProblemError(f"a strided copy takes {MAX_DIMENSIONS} dimensions that do not merge, not {len(merged)}")
    return merged


def _tiling(axes: list[_Axis]) -> tuple[Fields, int]:
    """The axes of a `CopyShape`, and the number of blocks."""
    near, *rest = axes or [_NO_AXIS]
    denser = [axis for axis in rest if 0 < abs(axis.source) < abs(near.source)]
    far = min(denser, key=lambda axis: abs(axis.source)) if denser else next(iter(rest), _NO_AXIS)
    rest = [axis for axis in rest if axis is not far]
    rest += [_NO_AXIS] * (MAX_DIMENSIONS - 2 - len(rest))

    least_far_bits = min(_SQUARE_BITS, (far.extent - 1).bit_length()) if denser else 0
    near_bits = min((near.extent - 1).bit_length(), _TILE_BITS - least_far_bits)
    counts = [ceil_div(near.extent, 1 << near_bits), ceil_div(far.extent, 1 << (_TILE_BITS - near_bits))]
    counts += [axis.extent for axis in rest]
    if math.prod(counts) > INDEX_LIMIT:
        raise ProblemError(
            f"a strided copy of {math.prod(axis.extent for axis in axes)} elements needs over 2^31 blocks"
        )
    near_fields, far_fields, *rest_fields = (
        {"extent": axis.extent, "source_pitch": axis.source, "target_pitch": axis.target, "blocks": divisor(count)}
        for axis, count in zip((near, far, *rest), counts, strict=True)
    )
    fields = {"near": near_fields, "far": far_fields, "rest": rest_fields}
    return fields | {"near_bits": near_bits, "transposes": int(bool(denser))}, math.prod(counts)
