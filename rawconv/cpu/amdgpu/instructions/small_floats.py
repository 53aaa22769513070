"""Conversions to and from floats of 8, 6 and 4 bits."""

import re

import numpy as np

from rawconv.cpu.amdgpu import mode as modes
from rawconv.cpu.amdgpu.decoding.instruction import Operand, Part
from rawconv.cpu.amdgpu.instructions.arithmetic import bits
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.operands import reader, writer
from rawconv.cpu.amdgpu.waves import Reader, Step, Waves, Writer
from rawconv.cpu.machine.values import F64, U32, Value
from rawconv.numerics import rounding
from rawconv.numerics.types import FLOATS, NumberType

_WIDE = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}
_TYPE = r"(f32|f16|bf16|fp[468]|bf[68])"
_NAME = re.compile(rf"v_cvt_(scalef32_)?(pk_|pk32_|2xpk16_)?{_TYPE}_{_TYPE}")
_COUNTS = {None: 1, "pk_": 2, "pk32_": 32, "2xpk16_": 32}


def _numbers(operand: Operand, form: NumberType, count: int) -> Reader:
    """[wave, lane, count]"""
    words = [reader(operand._replace(number=operand.number + i, count=1), "b32") for i in range(operand.count)]

    def read(waves: Waves) -> Value:
        data = np.stack([np.broadcast_to(word(waves), waves.shape) for word in words], axis=-1).view(np.uint8)
        return rounding.decode(bits.items(data, form.bits)[..., :count], form).astype(F64)

    return read


def _placed(operand: Operand, size: int, selected: int) -> Writer:
    """Of `size` bytes, of which fewer than a word go to the place that op_sel's upper bits choose."""
    if size < 4:
        position = selected >> 3 if size == 2 else selected >> 2
        write = writer(operand._replace(part=Part(8 * size * position, 8 * size)), "b32")
        return lambda waves, data: write(waves, data.view(f"u{size}")[..., 0])
    rows = slice(operand.row, operand.row + size // 4)
    return lambda waves, data: waves.write_vector(rows, data.view(U32).transpose(2, 0, 1))


def convert(context: Context) -> Step | None:
    match = _NAME.fullmatch(context.name)
    if not match or (match[3] in _WIDE) == (match[4] in _WIDE):
        return None
    to, origin = (FLOATS[(_WIDE | context.chip.small_floats)[name]] for name in match.group(3, 4))
    count, selected = _COUNTS[match[2]], context.take("op_sel")
    for ignored in ("clamp", "omod", "dst_unused"):
        context.take(ignored)
    destination, *sources = context.operands
    scale = reader(sources.pop(), "b32") if match[1] else None
    if (width := count * origin.bits) < 32 and selected & 3:
        # With no scale, the two bits that choose a byte are in the opposite order.
        position = selected & 1 if width == 16 else selected & 3 if scale else (selected & 1) << 1 | selected >> 1 & 1
        sources[0] = sources[0]._replace(part=Part(width * position, width))
    readers = [_numbers(source, origin, count // len(sources)) for source in sources]
    write = _placed(destination, count * to.bits // 8, selected)
    saturate = to.bits < 8 or (to.bits == 8 and bool(context.mode & modes.FP16_OVERFLOW))

    def step(waves: Waves) -> None:
        values = np.stack([read(waves) for read in readers], axis=-1).reshape(*waves.shape, count)
        if scale:
            factor = rounding.decode(scale(waves) >> 23 & 0xFF, FLOATS["e8m0"])[..., None]
            values = values / factor if to.bits <= 8 else values * factor
        write(waves, bits.packed(rounding.encode(values, to, saturate=saturate), to.bits))

    return step


BUILDERS = (convert,)
