"""The addresses of flat, global, scratch and buffer instructions."""

from collections.abc import Callable

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import Operand
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.memory.access import Place
from rawconv.cpu.amdgpu.instructions.operands import literal, reader, then
from rawconv.cpu.amdgpu.waves import Waves
from rawconv.cpu.machine.values import S64, U32, U64, Value

Locate = Callable[[Waves], list[Place]]  # leaves out what a buffer's range check drops

# Bits of a buffer's descriptor, by word.
SWIZZLED = (1, 1 << 31)
ADDS_LANE = (3, 1 << 23)
_CDNA_FORMAT, _RDNA_FORMAT = 15 << 15, 63 << 12  # of word 3; with none, the whole buffer is out of range
_STRIDE_BITS = 14
_STRUCTURED, _INDEXED, _UNCHECKED, _RAW = range(4)  # RDNA's OOB_SELECT
_NO_LIMIT = 1 << 40

_CACHE_BITS = ("glc", "slc", "dlc", "sc1", "scope", "th")


def is_coherent(context: Context) -> bool:
    """Whether the access goes past the nearest cache, as volatile and atomic ones do. Takes the cache bits."""
    chosen = {name: context.take(name) for name in _CACHE_BITS}
    return bool(chosen["glc"] or chosen["sc1"] or chosen["scope"])


def _flat(context: Context, size: int) -> Locate:
    kind, offset = context.instruction.encoding, context.take("offset")
    lanes, base = context.get("vaddr") or literal(0), context.get("saddr") or literal(0)
    if kind == "SCRATCH":
        by_lane, by_wave, space, dtype = reader(lanes, "u32"), reader(base, "u32"), "local", U32
    else:
        by_lane, by_wave = reader(lanes, f"u{32 * lanes.count}"), reader(base, "u64")
        space, dtype = "generic" if kind == "FLAT" else "global", U64
    if "addtid" in context.name:
        by_lane = lambda waves: 4 * waves.lane_numbers  # noqa: E731
    shift = np.array(offset).astype(dtype)
    return lambda waves: [Place(space, by_lane(waves) + (by_wave(waves) + shift), waves.lanes, 0, size)]


class _Buffer:
    """What lies past the descriptor's range reads as zero and is not written. Each word is checked alone."""

    def __init__(self, context: Context, size: int) -> None:
        self.size, self.is_rdna = size, context.chip.is_rdna
        self.is_indexed, has_offset = context.take("idxen"), context.take("offen")
        self.constant, self.descriptor = context.take("offset"), context["rsrc"].number
        first = context["vaddr"].number if self.is_indexed or has_offset else 0
        self.index = reader(Operand("vaddr", "v", first) if self.is_indexed else literal(0), "u32")
        self.offset = reader(Operand("vaddr", "v", first + self.is_indexed) if has_offset else literal(0), "u32")
        self.wave_offset = then(reader(context["soffset"], "u32"), lambda values: values.astype(S64))

    def __call__(self, waves: Waves) -> list[Place]:
        words = waves.scalar[self.descriptor : self.descriptor + 4].astype(S64) * waves.active
        base = words[0] + ((words[1] & 0xFFFF) << 32) + (wave_offset := self.wave_offset(waves))
        offset = (self.offset(waves) + np.uint32(self.constant)).astype(S64)
        adds_lane = words[ADDS_LANE[0]] & ADDS_LANE[1] != 0
        is_bound = adds_lane | (words[3] & (_RDNA_FORMAT if self.is_rdna else _CDNA_FORMAT) != 0)
        if (is_bound * words[SWIZZLED[0]] & SWIZZLED[1]).any():
            if (waves.active & ~adds_lane).any():
                raise waves.fault("the CPU device has no swizzled buffers but the kernel's scratch", kind="unsupported")
            return [Place("local", (base // waves.width + offset).astype(U32), waves.lanes, 0, self.size)]
        stride, index = words[1] >> 16 & (1 << _STRIDE_BITS) - 1, self.index(waves)
        if adds_lane.any():
            index = index + adds_lane * waves.lane_numbers
            stride = stride if self.is_rdna else stride | adds_lane * (words[3] >> 15 & 15) << _STRIDE_BITS
        room = is_bound * (self._limit(words, stride, index, adds_lane, wave_offset) - offset)
        return self._places(waves, (base + stride * index + offset).view(U64), room)

    def _limit(self, words: Value, stride: Value, index: Value, adds_lane: Value, wave_offset: Value) -> Value:
        """Of each lane's offset."""
        records = words[2]
        raw = records - wave_offset  # CDNA's guides leave the scalar offset out, but the chips count it
        if not self.is_rdna:
            if self.is_indexed:
                return np.where(stride != 0, (index < records) * _NO_LIMIT, raw)
            return np.where(adds_lane, _NO_LIMIT, raw)
        check, exists = words[3] >> 28 & 3, index < records
        limits = {
            _STRUCTURED: exists * stride,
            _INDEXED: exists * _NO_LIMIT,
            _UNCHECKED: (records != 0) * _NO_LIMIT,
            _RAW: raw,
        }
        return np.select([check == kind for kind in limits], list(limits.values()))

    def _places(self, waves: Waves, address: Value, room: Value) -> list[Place]:
        whole = waves.lanes & (room >= self.size)
        if self.size <= 4 or not (waves.lanes & ~whole & (room >= 4)).any():
            return [Place("global", address, whole, 0, self.size)] if whole.any() else []
        starts = range(0, self.size, 4)
        words = (Place("global", address + start, waves.lanes & (room >= start + 4), start, 4) for start in starts)
        return [place for place in words if place.lanes.any()]


def locator(context: Context, size: int) -> Locate:
    return _Buffer(context, size) if context.instruction.encoding == "MUBUF" else _flat(context, size)
