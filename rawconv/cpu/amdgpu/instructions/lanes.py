"""Instructions that move data between the lanes of a wave."""

import functools
import re

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import Unsupported
from rawconv.cpu.amdgpu.instructions.arithmetic.table import Function
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.operands import reader, writer
from rawconv.cpu.amdgpu.waves import Step, Waves
from rawconv.cpu.machine.values import U32, U64, Value

_ROW = 16  # lanes


def from_lanes(waves: Waves, values: Value, lanes: Value) -> Value:
    """`lanes` is a row for all waves, or [wave, lane], or [wave, 1]."""
    values = np.broadcast_to(values, waves.shape)
    if lanes.ndim == 1:
        return values.take(lanes, axis=1)
    return np.take_along_axis(values, lanes.astype(np.intp) & waves.width - 1, axis=1)


def _if_enabled(waves: Waves, values: Value) -> Value:
    return values if waves.all_lanes else values * waves.lanes


def _lanes_below(first_lane: int, waves: Waves, mask: Value, base: Value) -> Value:
    lanes = np.clip(waves.lane_numbers.astype(np.int64) - first_lane, 0, 32)
    return np.bitwise_count(mask & (1 << lanes) - 1) + base


def _other_half(waves: Waves, values: Value) -> Value:
    return from_lanes(waves, values, waves.lane_numbers ^ 32)


_EXCHANGES: dict[str, Function] = {
    "v_readfirstlane_b32": lambda waves, values: from_lanes(waves, values, waves.lanes.argmax(axis=1, keepdims=True)),
    "v_readlane_b32": from_lanes,
    "v_mbcnt_lo_u32_b32": functools.partial(_lanes_below, 0),
    "v_mbcnt_hi_u32_b32": functools.partial(_lanes_below, 32),
    "v_permlane64_b32": _other_half,
}


def exchange(context: Context) -> Step | None:
    if (function := _EXCHANGES.get(context.name)) is None:
        return None
    if function is _other_half and context.width == 32:
        return lambda waves: None
    write, readers = writer(context["vdst"], "b32"), [reader(each, "b32") for each in context.operands[1:]]
    return lambda waves: write(waves, function(waves, *[read(waves) for read in readers]))


def write_lane(context: Context) -> Step | None:
    if context.name != "v_writelane_b32":
        return None
    row, value, lane = context["vdst"].row, reader(context["src0"], "b32"), reader(context["src1"], "b32")

    def step(waves: Waves) -> None:
        chosen = waves.lane_numbers == lane(waves) % waves.width
        np.copyto(waves.vector[row], value(waves), where=chosen & waves.active)

    return step


def permute_rows(context: Context) -> Step | None:
    """Each lane chooses a lane of its own row, or of the neighbouring one."""
    if not (match := re.fullmatch(r"v_permlane(x?)16(_var)?_b32", context.name)):
        return None
    flags, lane = context.take("op_sel"), np.arange(context.width, dtype=U32)
    fetches_inactive, writes_zero = flags & 1, flags & 2
    row, read = context["vdst"].row, reader(context["src0"], "b32")
    selectors = [reader(each, "b32") for each in context.operands[2:]]
    first_of_row = lane & ~np.uint32(_ROW - 1) ^ _ROW * bool(match[1])

    def step(waves: Waves) -> None:
        chosen = selectors[0](waves)
        if not match[2]:
            chosen = (selectors[1](waves).astype(U64) << 32 | chosen) >> 4 * (lane % _ROW)
        sources = first_of_row + (chosen & _ROW - 1)
        values = from_lanes(waves, read(waves), sources)
        if not fetches_inactive and not waves.all_lanes:
            values = np.where(from_lanes(waves, waves.lanes, sources), values, 0 if writes_zero else waves.vector[row])
        waves.write_vector(row, values)

    return step


def swap(context: Context) -> Step | None:
    if context.name not in ("v_swap_b32", "v_swap_b16"):
        return None
    type_name = context.name[-3:]
    read_first, read_second = (reader(each, type_name) for each in context.operands)
    write_first, write_second = (writer(each, type_name) for each in context.operands)

    def step(waves: Waves) -> None:
        first = read_first(waves).copy()
        write_first(waves, read_second(waves))
        write_second(waves, first)

    return step


def swap_rows(context: Context) -> Step | None:
    """The odd stretches of 16 or 32 lanes of one register change places with the even ones of the other."""
    if not (match := re.fullmatch(r"v_permlane(16|32)_swap_b32", context.name)):
        return None
    context.take("op_sel")  # for disabled lanes, which are read as they are
    first, second, lane = context["vdst"].row, context["src0"].row, np.arange(context.width)
    is_odd, partner = lane & int(match[1]) != 0, lane ^ int(match[1])

    def step(waves: Waves) -> None:
        old_first, old_second = waves.vector[first].copy(), waves.vector[second].copy()
        waves.write_vector(first, np.where(is_odd, old_second[:, partner], old_first))
        waves.write_vector(second, np.where(is_odd, waves.vector[second], old_first[:, partner]))

    return step


def _swizzled(pattern: int, lane: Value) -> Value:
    half, within, mask = lane & 32, lane & 31, pattern & 31
    if pattern >= 0xE000:  # for a Fourier transform
        reversed_bits = sum((within >> bit & 1) << 4 - bit for bit in range(5))
        return half | reversed_bits >> mask.bit_count() | within & mask
    if pattern >= 0xC000:
        rotation = (pattern >> 5 & 31) * (-1 if pattern >> 10 & 1 else 1)
        return half | within & mask | within + rotation & 31 & ~mask
    if pattern >= 0x8000:
        return lane & ~3 | pattern >> 2 * (lane & 3) & 3
    return half | (within & mask | pattern >> 5 & 31) ^ pattern >> 10 & 31


def through_lds_crossbar(context: Context) -> Step | None:
    """These touch no memory. A disabled lane gives zero."""
    if context.name == "ds_swizzle_b32":
        sources = _swizzled(context.take("offset"), np.arange(context.width))
        write, read = writer(context["vdst"], "b32"), reader(context["vaddr"], "b32")
        return lambda waves: write(waves, from_lanes(waves, _if_enabled(waves, read(waves)), sources))
    if context.name not in ("ds_bpermute_b32", "ds_bpermute_fi_b32", "ds_permute_b32"):
        return None
    write, offset = writer(context["vdst"], "b32"), context.take("offset")
    address, read = reader(context["vaddr"], "b32"), reader(context["data0"], "b32")
    reach = 32 if context.chip.generation == 11 else context.width  # gfx11 permutes each half of a wide wave alone
    start = np.arange(context.width, dtype=U32) // reach * reach

    def backward(waves: Waves) -> None:
        values = read(waves) if "fi" in context.name else _if_enabled(waves, read(waves))
        write(waves, from_lanes(waves, values, start + (address(waves) + offset >> 2) % reach))

    def forward(waves: Waves) -> None:
        targets, received = start + (address(waves) + offset >> 2) % reach, np.zeros(waves.shape, U32)
        received[np.nonzero(waves.lanes)[0], targets[waves.lanes]] = read(waves)[waves.lanes]
        write(waves, received)

    return forward if context.name == "ds_permute_b32" else backward


def dpp_sources(control: int, width: int) -> tuple[Value, Value]:
    """The lane that each lane reads, and whether there is one."""
    lane = np.arange(width)
    row, within, amount, kind = lane & -_ROW, lane % _ROW, control & 15, control & ~15
    everywhere = np.ones(width, bool)
    if control <= 0xFF:
        return lane & ~3 | control >> 2 * (lane & 3) & 3, everywhere
    by_kind = {
        0x100: (row + (within + amount) % _ROW, within + amount < _ROW),  # row_shl
        0x110: (row + (within - amount) % _ROW, within >= amount),  # row_shr
        0x120: (row + (within - amount) % _ROW, everywhere),  # row_ror
        0x150: (row + amount, everywhere),  # row_share, or row_newbcast
        0x160: (lane ^ amount, everywhere),  # row_xmask
    }
    single = {
        0x130: ((lane + 1) % width, lane + 1 < width),  # wave_shl
        0x134: ((lane + 1) % width, everywhere),  # wave_rol
        0x138: ((lane - 1) % width, lane > 0),  # wave_shr
        0x13C: ((lane - 1) % width, everywhere),  # wave_ror
        0x140: (lane ^ 15, everywhere),  # row_mirror
        0x141: (lane ^ 7, everywhere),  # row_half_mirror
        0x142: ((row - 1) % width, lane >= _ROW),  # row_bcast:15
        0x143: (np.full(width, 31), lane >= 32),  # row_bcast:31
    }
    if (found := single.get(control) or by_kind.get(kind)) is None:
        raise Unsupported(f"DPP control {control:#x}")
    return found


BUILDERS = (exchange, write_lane, permute_rows, swap, swap_rows, through_lds_crossbar)
