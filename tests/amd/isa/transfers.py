"""Loads, stores and atomics."""

import re
from typing import NamedTuple

import numpy as np

from tests.amd.isa.errors import UnknownInstruction
from tests.amd.isa.memory import LDS_APERTURE, SCRATCH_APERTURE
from tests.amd.isa.operands import DTYPES, reader, register

_CACHE_HINTS = ("glc", "slc", "dlc", "sc0", "sc1", "nt")
_GFX9_NAMES = {"ubyte": "u8", "sbyte": "i8", "byte": "b8", "ushort": "u16", "sshort": "i16", "short": "b16"}


class Format(NamedTuple):
    size: int
    signed: bool
    half: int | None  # the half of the register that a d16 instruction uses

    @classmethod
    def parse(cls, suffix):
        words = suffix.split("_")
        half = int("hi" in words) if "d16" in words else None
        name = "_".join(word for word in words if word not in ("d16", "hi"))
        if match := re.fullmatch(r"dword(?:x(\d+))?", name):
            return cls(4 * int(match[1] or 1), False, half)
        if match := re.fullmatch(r"([bui])(\d+)", _GFX9_NAMES.get(name, name)):
            return cls(int(match[2]) // 8, match[1] == "i", half)
        raise UnknownInstruction(f"format {suffix}")

    def to_registers(self, waves, first, rows):
        if self.size < 4:
            rows = rows.view(f"{'i' if self.signed else 'u'}{self.size}").astype(np.uint32)
        if self.half is not None:
            merged = waves.read_rows(first, 1).view(np.uint16).copy()
            merged[:, self.half] = rows[:, 0]
            rows = merged
        waves.write_rows(first, rows)

    def from_registers(self, waves, first):
        start = 2 * (self.half or 0)
        return waves.read_rows(first, -(-self.size // 4))[:, start : start + self.size]


def _signed(operand, type_name):
    """A reader of an address or an offset, as int64."""
    read = reader(operand, type_name)
    return lambda waves: read(waves).astype(np.int64)


def decode_scalar_load(instruction):
    if not instruction.name.startswith("s_load_"):
        return None
    size, offset = Format.parse(instruction.name.removeprefix("s_load_")).size, instruction.take_number("offset")
    instruction.take_flag("glc")
    destination, base, index = instruction.operands
    first, base, index = (
        register(destination)[1],
        _signed(base, "u64"),
        _signed(index, "u32" if "s" in index else "i32"),
    )

    def step(waves):
        active = waves.active[:, 0]
        addresses = (base(waves) + index(waves) + offset)[active, 0] & ~3
        words = np.zeros((waves.count, size // 4), np.uint32)
        # The compiler rounds an aligned load of one or two bytes up to a word.
        words[active] = waves.memory.load(addresses, size, slack=3).view(np.uint32)
        waves.write_scalars(first, words.T[:, :, None])

    return step


class Global:
    """One way of addressing memory. It is given the operands that are left when the data's is taken away."""

    def __init__(self, instruction, vector, scalar="off"):
        offset = instruction.take_number("offset")
        lane, base = _signed(vector, "u64" if scalar == "off" else "u32"), _signed(scalar, "u64")
        self.addresses = lambda waves: waves.select(lane(waves) + (base(waves) + offset))

    def load(self, waves, size):
        return waves.memory.load(self.addresses(waves), size)

    def store(self, waves, rows):
        waves.memory.store(self.addresses(waves), rows)


class Scratch:
    def __init__(self, instruction, vector, scalar):
        offset, lane, base = instruction.take_number("offset"), _signed(vector, "i32"), _signed(scalar, "i32")
        self.addresses = lambda waves: waves.select(lane(waves) + base(waves) + offset)

    def load(self, waves, size):
        return waves.scratch.gather(waves.scratch.locate(waves.enabled, self.addresses(waves), size), size)

    def store(self, waves, rows):
        waves.scratch.scatter(waves.scratch.locate(waves.enabled, self.addresses(waves), rows.shape[1]), rows)


class Flat(Global):
    def __init__(self, instruction, vector):
        super().__init__(instruction, vector)
        self.name = instruction.name

    def _spaces(self, waves):
        """Which rows lie in global memory, LDS and scratch, with their lanes and their addresses there."""
        addresses = self.addresses(waves)
        apertures = addresses & (LDS_APERTURE | SCRATCH_APERTURE)
        for aperture in np.unique(apertures):
            inside = apertures == aperture
            yield aperture, inside, waves.enabled[inside], addresses[inside] - aperture

    def load(self, waves, size):
        rows = np.empty((len(waves.enabled), size), np.uint8)
        for aperture, inside, lanes, addresses in self._spaces(waves):
            if aperture == LDS_APERTURE:
                rows[inside] = waves.lds.load(lanes // waves.width, addresses, size, self.name)
            elif aperture == SCRATCH_APERTURE:
                rows[inside] = waves.scratch.gather(waves.scratch.locate(lanes, addresses, size), size)
            else:
                rows[inside] = waves.memory.load(addresses, size)
        return rows

    def store(self, waves, rows):
        for aperture, inside, lanes, addresses in self._spaces(waves):
            if aperture == LDS_APERTURE:
                waves.lds.store(lanes // waves.width, addresses, rows[inside], self.name)
            elif aperture == SCRATCH_APERTURE:
                waves.scratch.scatter(waves.scratch.locate(lanes, addresses, rows.shape[1]), rows[inside])
            else:
                waves.memory.store(addresses, rows[inside])


class Buffer:
    """A raw buffer. Each word past the descriptor's length reads as zero and is not written."""

    def __init__(self, instruction, vector, descriptor, scalar):
        instruction.take_flag("offen")
        self.offset, self.descriptor = instruction.take_number("offset"), register(descriptor)[1]
        self.lane, self.scalar = _signed(vector, "u32"), _signed(scalar, "u32")

    def _words(self, waves, size):
        """For each word: its columns in a row, the lanes for which it is in range, and their addresses."""
        low, high, length, _ = waves.scalar[self.descriptor : self.descriptor + 4].astype(np.int64)
        if (waves.select(high) >> 16).any():
            raise UnknownInstruction("a buffer with a stride or a swizzle")
        base = waves.select((high << 32 | low) + self.scalar(waves))
        offsets, length = waves.select(self.lane(waves) + self.offset & 0xFFFF_FFFF), waves.select(length)
        for start in range(0, size, 4):
            end = min(start + 4, size)
            if (inside := offsets + end <= length).any():
                yield slice(start, end), inside, (base + offsets + start)[inside]

    def load(self, waves, size):
        rows = np.zeros((len(waves.enabled), size), np.uint8)
        for columns, inside, addresses in self._words(waves, size):
            rows[inside, columns] = waves.memory.load(addresses, min(size, 4))
        return rows

    def store(self, waves, rows):
        for columns, inside, addresses in self._words(waves, rows.shape[1]):
            waves.memory.store(addresses, rows[inside, columns])


_ADDRESSING = {"global": Global, "scratch": Scratch, "flat": Flat, "buffer": Buffer}


def _if_any_lane(step):
    return lambda waves: step(waves) if len(waves.enabled) else None


def decode_load_or_store(instruction):
    if not (match := re.fullmatch(r"(global|scratch|flat|buffer)_(load|store)_(\w+)", instruction.name)):
        return None
    space, direction, data_format = match[1], match[2], Format.parse(match[3])
    for hint in _CACHE_HINTS:
        instruction.take_flag(hint)
    operands = list(instruction.operands)
    data = register(operands.pop(1 if direction == "store" and space != "buffer" else 0))[1]
    place = _ADDRESSING[space](instruction, *operands)
    if direction == "load":
        return _if_any_lane(lambda waves: data_format.to_registers(waves, data, place.load(waves, data_format.size)))
    return _if_any_lane(lambda waves: place.store(waves, data_format.from_registers(waves, data)))


def _lds_addresses(operand, offset):
    read = reader(operand, "u32")
    return lambda waves: waves.select(read(waves) + np.uint32(offset)).astype(np.int64)


def decode_lds(instruction):
    if not (match := re.fullmatch(r"ds_(read|load|write|store)(2|_2addr)?(st64|_stride64)?_(\w+)", instruction.name)):
        return None
    loads, data_format = match[1] in ("read", "load"), Format.parse(match[4])
    size, text = data_format.size, f"{instruction.name} {', '.join(instruction.operands)}"
    if match[2]:
        offsets = [instruction.take_number(key) * size * (64 if match[3] else 1) for key in ("offset0", "offset1")]
    else:
        offsets = [instruction.take_number("offset")]
    places = [_lds_addresses(instruction.operands[loads], offset) for offset in offsets]
    registers = [register(operand)[1] for operand in instruction.operands]

    def load(waves):
        parts = [waves.lds.load(waves.enabled // waves.width, place(waves), size, text) for place in places]
        for i, rows in enumerate(parts):
            data_format.to_registers(waves, registers[0] + i * size // 4, rows)

    def store(waves):
        for place, data in zip(places, registers[1:], strict=True):
            waves.lds.store(waves.enabled // waves.width, place(waves), data_format.from_registers(waves, data), text)

    return _if_any_lane(load if loads else store)


_ATOMICS = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "swap": lambda old, new: new,
    "inc": lambda old, limit: 0 if old >= limit else old + 1,
    "cmpswap": lambda old, new, expected: new if old == expected else old,
}


def _atomic_step(combine, dtype, cells, data, destination):
    """Lanes take their turns in order."""
    _, first, count = register(data)

    def step(waves):
        operands = waves.read_rows(first, count).view(dtype)
        found = np.empty((len(operands), 1), dtype)
        for i, (memory, offset) in enumerate(cells(waves)):
            cell = memory.data[offset : offset + dtype.itemsize].view(dtype)
            found[i] = cell
            cell[0] = combine(cell[0], *operands[i])
        if destination:
            waves.write_rows(register(destination)[1], found)

    return _if_any_lane(step)


def decode_global_atomic(instruction):
    match = re.fullmatch(rf"(global|flat)_atomic_([su]?)({'|'.join(_ATOMICS)})(?:_(x2|[buif]\d\d))?", instruction.name)
    if not match:
        return None
    type_name = match[4] if match[4] in DTYPES else f"{'i' if match[2] == 's' else 'u'}{64 if match[4] else 32}"
    returns = instruction.take_flag("glc") | instruction.take_flag("sc0")
    for hint in _CACHE_HINTS:
        instruction.take_flag(hint)
    destination = instruction.operands[0] if returns else None
    address, data, *base = instruction.operands[returns:]
    place, dtype = Global(instruction, address, *base), DTYPES[type_name]

    def cells(waves):
        for address in place.addresses(waves).tolist():
            allocation = waves.memory.find(address, dtype.itemsize, "updates")
            yield allocation, address - allocation.start

    return _atomic_step(_ATOMICS[match[3]], dtype, cells, data, destination)


def decode_lds_atomic(instruction):
    if not (match := re.fullmatch(r"ds_(add|sub|min|max|and|or|xor|inc)(_rtn)?_([buif](?:32|64))", instruction.name)):
        return None
    *destination, address, data = instruction.operands
    place, dtype = _lds_addresses(address, instruction.take_number("offset")), DTYPES[match[3]]

    def cells(waves):
        offsets = waves.lds.locate_atomic(waves.enabled // waves.width, place(waves), dtype.itemsize, match[0])
        return ((waves.lds, offset) for offset in offsets.tolist())

    return _atomic_step(_ATOMICS[match[1]], dtype, cells, data, *destination or [None])


DECODERS = (decode_scalar_load, decode_load_or_store, decode_lds, decode_global_atomic, decode_lds_atomic)
