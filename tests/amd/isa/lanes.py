"""Instructions that move data between the lanes of a wave."""

import numpy as np

from tests.amd.isa.operands import reader, register, writer


def _from_lanes(waves, values, lanes):
    return np.take_along_axis(np.broadcast_to(values, waves.shape), lanes.astype(np.intp) % waves.width, axis=1)


def _read_first_lane(waves, values):
    return _from_lanes(waves, values, waves.lanes.argmax(axis=1, keepdims=True))


def _lanes_below(waves, mask, base, first_lane):
    lanes = np.clip(waves.lane_numbers.astype(np.int64) - first_lane, 0, 32)
    return np.bitwise_count(mask & (1 << lanes) - 1) + base


def _permute_rows(waves, values, low_selectors, high_selectors, cross):
    lane = waves.lane_numbers
    within_row = (high_selectors.astype(np.uint64) << 32 | low_selectors) >> 4 * (lane % 16) & 15
    return _from_lanes(waves, values, (lane & ~np.uint32(15) ^ 16 * cross) + within_row)


OPERATIONS = {
    "v_readfirstlane_b32": _read_first_lane,
    "v_readlane_b32": _from_lanes,
    "v_mbcnt_lo_u32_b32": lambda waves, mask, base: _lanes_below(waves, mask, base, 0),
    "v_mbcnt_hi_u32_b32": lambda waves, mask, base: _lanes_below(waves, mask, base, 32),
    "v_permlane16_b32": lambda *operands: _permute_rows(*operands, cross=False),
    "v_permlanex16_b32": lambda *operands: _permute_rows(*operands, cross=True),
}


def decode_exchange(instruction):
    if not (function := OPERATIONS.get(instruction.name)):
        return None
    if "permlane" in instruction.name:
        instruction.take_bits("op_sel")  # what a disabled source lane gives
    write, readers = writer(instruction.operands[0], "b32"), [reader(name, "b32") for name in instruction.operands[1:]]
    return lambda waves: write(waves, function(waves, *[read(waves) for read in readers]))


def decode_write_lane(instruction):
    if instruction.name != "v_writelane_b32":
        return None
    destination = register(instruction.operands[0])[1]
    value, lane = (reader(name, "b32") for name in instruction.operands[1:])

    def step(waves):
        chosen = waves.lane_numbers == lane(waves) % waves.width
        np.copyto(waves.vector[destination], value(waves), where=chosen & waves.active)

    return step


def decode_backward_permute(instruction):
    if instruction.name != "ds_bpermute_b32":
        return None
    write, offset = writer(instruction.operands[0], "b32"), instruction.take_number("offset")
    address, values = (reader(name, "b32") for name in instruction.operands[1:])
    return lambda waves: write(waves, _from_lanes(waves, values(waves) * waves.lanes, (address(waves) + offset) // 4))


def decode_swap(instruction):
    if instruction.name not in ("v_swap_b32", "v_swap_b16"):
        return None
    type_name = instruction.name[-3:]
    readers = [reader(name, type_name) for name in instruction.operands]
    writers = [writer(name, type_name) for name in reversed(instruction.operands)]

    def step(waves):
        for write, values in zip(writers, [read(waves).copy() for read in readers], strict=True):
            write(waves, values)

    return step


DECODERS = (decode_exchange, decode_write_lane, decode_backward_permute, decode_swap)
