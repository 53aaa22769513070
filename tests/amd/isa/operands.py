"""Readers and writers of operands. A type is a mnemonic's suffix, such as "f16", and values have its NumPy dtype."""

import functools
import re

import numpy as np

from tests.amd.isa.errors import UnknownInstruction
from tests.amd.isa.memory import LDS_APERTURE, SCRATCH_APERTURE
from tests.amd.isa.waves import EXEC, FIRST_ACCUMULATOR, M0, NULL, VCC

_KINDS = {"b": "u", "u": "u", "i": "i", "f": "f"}
DTYPES = {f"{kind}{8 * size}": np.dtype(f"{code}{size}") for kind, code in _KINDS.items() for size in (2, 4, 8)}
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
# The shift and the width in bits of each part of a register that SDWA can name.
PARTS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16), **{f"BYTE_{i}": (8 * i, 8) for i in range(4)}}

_REGISTER = re.compile(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])(?:\.[lh])?")
_NAMED_SCALARS = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "m0": (M0, 1),
    "null": (NULL, 1),
}
_NAMED_CONSTANTS = {"null": 0, "off": 0, "src_shared_base": LDS_APERTURE, "src_private_base": SCRATCH_APERTURE}


@functools.cache
def register(operand):
    """Its file ("vector" or "scalar"), its first number and its length. None for a constant."""
    if operand in _NAMED_SCALARS:
        return "scalar", *_NAMED_SCALARS[operand]
    if not (match := _REGISTER.fullmatch(operand)):
        return None
    letter, only, first, last = match.groups()
    first, last = int(only or first), int(only or last)
    offset = FIRST_ACCUMULATOR if letter == "a" else 0
    return "scalar" if letter == "s" else "vector", first + offset, last - first + 1


def constant_bits(operand, dtype):
    bits = 8 * dtype.itemsize
    if operand in _NAMED_CONSTANTS:
        value = _NAMED_CONSTANTS[operand]
    elif re.fullmatch(r"-?\d+\.\d+", operand):
        value = int(np.array(float(operand), f"f{dtype.itemsize}").view(UNSIGNED[dtype.itemsize]))
    elif re.fullmatch(r"-?(\d+|0x[0-9a-f]+)", operand):
        value = int(operand, 0)
        if bits == 64 and "x" in operand and value < 2**32:  # a literal has 32 bits, widened as its type says
            value = {"f": value << 32, "i": (value ^ 2**31) - 2**31, "u": value}[dtype.kind]
    else:
        raise UnknownInstruction(f"operand {operand}")
    return value % 2**bits


def _bits_reader(operand, dtype):
    """The operand's 32 or 64 bits, unsigned."""
    if operand in _NAMED_CONSTANTS or not register(operand):
        value = np.full((1, 1), constant_bits(operand, dtype), UNSIGNED[max(dtype.itemsize, 4)])
        return lambda waves: value
    file, first, _ = register(operand)
    if dtype.itemsize <= 4:
        return (lambda waves: waves.vector[first]) if file == "vector" else (lambda waves: waves.scalar[first])

    def read_pair(waves):
        registers = getattr(waves, file)
        pair = np.empty((*registers.shape[1:], 2), np.uint32)
        pair[..., 0], pair[..., 1] = registers[first], registers[first + 1]
        return pair.view(np.uint64)[..., 0]

    return read_pair


def _then(read, change):
    return lambda waves: change(read(waves))


@functools.cache
def reader(operand, type_name, part="DWORD"):
    """A function from Waves to the operand's values."""
    dtype = DTYPES[type_name]
    if match := re.fullmatch(r"-([|sva].*)|neg\((.*)\)", operand):
        return _with_sign(reader(match[1] or match[2], type_name, part), dtype, lambda bits, sign: bits ^ sign)
    if match := re.fullmatch(r"\|(.*)\|", operand):
        return _with_sign(reader(match[1], type_name, part), dtype, lambda bits, sign: bits & ~sign)
    signed = operand.startswith("sext(")
    operand = re.sub(r"(?:sext|lit)\((.*)\)", r"\1", operand)
    part = {".l": "WORD_0", ".h": "WORD_1"}.get(operand[-2:], part)

    read = _bits_reader(operand, dtype)
    if part != "DWORD":
        shift, width = PARTS[part]
        narrow = np.dtype(f"{'i' if signed else 'u'}{width // 8}")
        read = _then(read, lambda bits: (bits >> shift).astype(narrow).astype(np.uint32))
    if dtype.itemsize == 2:
        return _then(read, lambda bits: bits.astype(np.uint16).view(dtype))
    return read if dtype.kind == "u" else _then(read, lambda bits: bits.view(dtype))


def _with_sign(read, dtype, change):
    unsigned = UNSIGNED[dtype.itemsize]
    sign = unsigned.type(1 << 8 * dtype.itemsize - 1)
    return _then(read, lambda values: change(values.view(unsigned), sign).view(dtype))


def mask_reader(operand):
    """A function from Waves to a bool for each lane."""
    if operand == "null" or not register(operand):
        bits = constant_bits(operand, DTYPES["u64"])
        lanes = np.array([[bits >> lane & 1 for lane in range(64)]], bool)
        return lambda waves: lanes[:, : waves.width]
    first = register(operand)[1]
    return lambda waves: waves.read_mask(first)


def to_bits(values, dtype):
    return values.astype(dtype, copy=False).view(UNSIGNED[dtype.itemsize])


@functools.cache
def writer(operand, type_name, part="DWORD", keep_rest=False):
    """A function that stores values. With `part` it writes only that, and clears or keeps the rest."""
    dtype = DTYPES[type_name]
    file, first, _ = register(operand)
    if operand.endswith((".l", ".h")):
        part, keep_rest = "WORD_0" if operand.endswith(".l") else "WORD_1", True
    shift, width = PARTS[part]
    field = np.uint32((2**width - 1) << shift)

    def words(values):
        bits = to_bits(values, dtype)
        if dtype.itemsize == 8:
            return bits.astype(np.uint32), (bits >> 32).astype(np.uint32)
        return (bits.astype(np.uint32, copy=False),)

    def write_scalar(waves, values):
        waves.write_scalars(first, np.array(words(values)))

    def write_whole(waves, values):
        for number, word in enumerate(words(values), first):
            waves.write_vector(number, word)

    def write_part(waves, values):
        placed = words(values)[0] << shift & field
        waves.write_vector(first, placed | waves.vector[first] & ~field if keep_rest else placed)

    return write_scalar if file == "scalar" else write_whole if part == "DWORD" else write_part
