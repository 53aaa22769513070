"""Loads and stores of the local data share."""

import re

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import M0
from rawconv.cpu.amdgpu.instructions.arithmetic import bits
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.memory import access, formats
from rawconv.cpu.amdgpu.instructions.memory.access import Place
from rawconv.cpu.amdgpu.instructions.memory.formats import Format
from rawconv.cpu.amdgpu.instructions.operands import reader
from rawconv.cpu.amdgpu.waves import Reader, Step, Waves
from rawconv.cpu.machine.values import U32, Value
from rawconv.text import counted

_NAME = re.compile(
    r"ds_(?P<verb>read|load|write|store)(?P<two>2|_2addr)?(?P<far>st64|_stride64)?(?P<by_lane>_addtid)?"
    r"_(?P<format>\w+?)(?:_tr_b(?P<transposed>\d+))?"
)
_TRANSPOSING_LANES = 16
_DIRECT_FORMATS = {0: Format(1), 1: Format(2), 2: Format(4), 4: Format(1, signed=True), 5: Format(2, signed=True)}
_NOWHERE = range(0xF0_0000, 0xF4_0000)  # where Tensile's kernels read zeros, and send the stores of idle lanes
_IF_MEANT = "A card reads zero there and drops a write. If the kernel counts on that, waive shared-overrun."


def _lane_address(waves: Waves) -> Value:
    return (waves.scalar[M0] & 0xFFFF) + 4 * waves.lane_numbers


def in_range(waves: Waves, place: Place, verb: str) -> Place:
    """Without the lanes that go past the end of the LDS, which a card drops in silence."""
    size = waves.memory.sizes["shared"]
    if int(place.address.max()) + place.size <= size:
        return place
    addresses = np.broadcast_to(place.address, waves.shape).astype(np.int64)
    if (beyond := place.lanes & (addresses + place.size > size)).any():
        if (stray := beyond & ((addresses < _NOWHERE.start) | (addresses >= _NOWHERE.stop))).any():
            what = f"out-of-bounds {verb} of {counted(place.size, 'byte')} at shared address {addresses[stray][0]}"
            what += f"; the block has {size} bytes"
            waves.memory.report(waves.fault(what, stray, kind="shared-overrun", advice=_IF_MEANT))
        return place._replace(lanes=place.lanes & ~beyond)
    return place


def _load(waves: Waves, place: Place, synchronizing: bool) -> Value:
    inside = in_range(waves, place, "read")
    if inside is place:
        return access.load(waves, place, synchronizing)
    data = np.zeros((*waves.shape, place.size), np.uint8)
    return access.load(waves, inside, synchronizing) * inside.lanes[..., None] if inside.lanes.any() else data


def _transposed(data: Value, width: int) -> Value:
    """What 16 lanes have read is a row-major matrix of 16 columns, and each lane gets one column."""
    items = bits.items(data, width)
    rows = items.reshape(-1, items.shape[2], _TRANSPOSING_LANES)
    return bits.packed(rows.swapaxes(1, 2).reshape(items.shape), width)


def load_or_store(context: Context) -> Step | None:
    if not (name := _NAME.fullmatch(context.name)) or (form := formats.parse(name["format"], context.mode)) is None:
        return None
    offset, pitch = context.take("offset"), form.size * (64 if name["far"] else 1)
    offsets = [(offset & 0xFF) * pitch, (offset >> 8) * pitch] if name["two"] else [offset]
    is_guess = bool(context.take("guess"))
    address: Reader = _lane_address if name["by_lane"] else reader(context["vaddr"], "u32")

    def places(waves: Waves) -> list[Place]:
        return [Place("shared", address(waves) + each, waves.lanes, 0, form.size) for each in offsets]

    def read(waves: Waves) -> None:
        parts = [_load(waves, place, is_guess) for place in places(waves)]
        data = np.concatenate(parts, axis=2) if name["two"] else parts[0]
        if name["transposed"]:
            if (disabled := waves.active & ~waves.lanes).any():
                raise waves.fault("a transposing read needs every lane of the wave enabled", disabled)
            data = _transposed(data, int(name["transposed"]))
        form.to_registers(waves, context.operands[0], data)

    def write(waves: Waves) -> None:
        for place, field in zip(places(waves), ("data0", "data1"), strict=False):
            if (inside := in_range(waves, place, "write")) is place or inside.lanes.any():
                access.store(waves, inside, form.from_registers(waves, context[field]))

    step = read if name["verb"] in ("read", "load") else write
    return lambda waves: step(waves) if waves.any_lane else None


def direct(waves: Waves) -> Value:
    """`src_lds_direct`: M0 holds one address for all the lanes, and a type. Kernels spin on it, so it is no race."""
    values = np.zeros(waves.shape, U32)
    for m0 in waves.grouped_by(waves.scalar[M0]):
        if (form := _DIRECT_FORMATS.get(m0 >> 16 & 7)) is None:
            raise waves.fault(f"M0 is {m0:#x}, which names no type for src_lds_direct")
        if waves.any_lane:
            place = Place("shared", np.full((1, 1), m0 & 0xFFFF, U32), waves.lanes, 0, form.size)
            np.copyto(values, form.words(_load(waves, place, synchronizing=True))[..., 0], where=waves.lanes)
    return values


BUILDERS = (load_or_store,)
