"""Readers and writers of operands. A type is a mnemonic's suffix, such as "f16", and values have its NumPy dtype."""

import functools
from collections.abc import Callable

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import (
    EXEC,
    INLINE_FLOATS,
    INLINE_INTEGERS,
    NULL,
    SPECIAL_SOURCES,
    VCC,
    WHOLE,
    Operand,
    Unsupported,
)
from rawconv.cpu.amdgpu.waves import Reader, Waves, Writer
from rawconv.cpu.machine.memory import WINDOWS
from rawconv.cpu.machine.values import U16, U32, U64, UNSIGNED, DType, Value

_KINDS = {"b": "u", "u": "u", "i": "i", "f": "f"}
DTYPES: dict[str, DType] = {
    **{f"{kind}{8 * size}": np.dtype(f"{code}{size}") for kind, code in _KINDS.items() for size in (2, 4, 8)},
    **{"bf16": U16, "f16x2": U32, "bf16x2": U32},  # as bits
}
_APERTURES = {
    f"src_{name}_{end}": WINDOWS[space] + offset
    for name, space in {"shared": "shared", "private": "local"}.items()
    for end, offset in {"base": 0, "limit": 0xFFFF_FFFF}.items()
}
_FLAGS: dict[str, Reader] = {
    "src_scc": lambda waves: waves.scc,
    "src_vccz": lambda waves: ~waves.has_any_bit(VCC),
    "src_execz": lambda waves: ~waves.has_any_bit(EXEC),
}
_REMEMBERED = 1 << 14


def literal(value: int, field: str = "literal") -> Operand:
    return Operand(field, "literal", value & 0xFFFF_FFFF)


def constant_bits(operand: Operand, type_name: str) -> int:
    """32 bits, or 64 for a type that has them."""
    dtype, number = DTYPES[type_name], operand.number
    if operand.file == "s":  # null
        value = 0
    elif operand.file == "literal":
        widened = {"f": number << 32, "i": (number ^ 1 << 31) - (1 << 31), "u": number}
        value = widened[dtype.kind] if dtype.itemsize == 8 else number
    elif number in INLINE_INTEGERS:
        value = INLINE_INTEGERS[number]
    elif number in INLINE_FLOATS:
        size = 2 if type_name.startswith("f16") else max(dtype.itemsize, 4)
        value = int(np.array(INLINE_FLOATS[number], f"f{size}").view(UNSIGNED[size]))
        value = value >> 16 if type_name.startswith("bf16") else value
    elif SPECIAL_SOURCES.get(number) in _APERTURES:
        value = _APERTURES[SPECIAL_SOURCES[number]]
    else:
        raise Unsupported(f"operand {operand}")
    return value % (1 << max(8 * dtype.itemsize, 32))


def is_constant(operand: Operand) -> bool:
    if operand.file == "inline":
        return operand.name not in _FLAGS
    return operand.file == "literal" or (operand.file == "s" and operand.number == NULL)


def _bits_reader(operand: Operand, type_name: str) -> Reader:
    """The operand's 32 or 64 bits, unsigned."""
    unsigned, row = U64 if DTYPES[type_name].itemsize == 8 else U32, operand.row
    if is_constant(operand):
        value = np.full((1, 1), constant_bits(operand, type_name), unsigned)
        return lambda waves: value
    if operand.file == "inline":
        return then(_FLAGS[operand.name], lambda flag: flag.astype(unsigned))
    if unsigned is U32:
        return (lambda waves: waves.vector[row]) if operand.is_vector else (lambda waves: waves.scalar[row])

    def read_pair(waves: Waves) -> Value:
        registers = waves.vector if operand.is_vector else waves.scalar
        pair = np.empty((*registers.shape[1:], 2), U32)
        pair[..., 0], pair[..., 1] = registers[row], registers[row + 1]
        return pair.view(U64)[..., 0]

    return read_pair


def _check_part(operand: Operand, dtype: DType) -> None:
    if operand.part != WHOLE and dtype.itemsize == 8:
        raise Unsupported(f"a part of {operand}")


def then(read: Reader, change: Callable[[Value], Value]) -> Reader:
    return lambda waves: change(read(waves))


@functools.lru_cache(maxsize=_REMEMBERED)
def reader(operand: Operand, type_name: str) -> Reader:
    """What it gives may be the register itself, and must not be changed."""
    dtype = DTYPES[type_name]
    _check_part(operand, dtype)
    read = _bits_reader(operand, type_name)
    if operand.part != WHOLE:
        shift, width = operand.part
        narrow = np.dtype(f"{'i' if operand.sign_extended else 'u'}{width // 8}")
        read = then(read, lambda bits: (bits >> shift).astype(narrow).astype(U32))
    if dtype.itemsize == 2:
        read = then(read, lambda bits: bits.astype(U16))
    sign = UNSIGNED[dtype.itemsize].type(1 << 8 * dtype.itemsize - 1)
    if operand.absolute:
        read = then(read, lambda bits: bits & ~sign)
    if operand.negated:
        read = then(read, lambda bits: bits ^ sign)
    return read if dtype.kind == "u" else then(read, lambda bits: bits.view(dtype))


def mask_reader(operand: Operand) -> Reader:
    """A bool for each lane."""
    if is_constant(operand):
        bits = constant_bits(operand, "u64")
        lanes = np.array([[bits >> lane & 1 for lane in range(64)]], bool)
        return lambda waves: lanes[:, : waves.width]
    if operand.file != "s":
        raise Unsupported(f"{operand} as a mask")
    return lambda waves: waves.read_mask(operand.number)


def to_bits(values: Value, dtype: DType) -> Value:
    return values.astype(dtype, copy=False).view(UNSIGNED[dtype.itemsize])


@functools.lru_cache(maxsize=_REMEMBERED)
def writer(operand: Operand, type_name: str, rest: str = "keep") -> Writer:
    """For an operand that is a part of a register, `rest` is "keep", "clear", or "sign" for the bits above it."""
    dtype, row = DTYPES[type_name], operand.row
    if operand.file not in ("v", "a", "s"):
        raise Unsupported(f"{operand} as a destination")
    _check_part(operand, dtype)
    shift, width = operand.part
    field = np.uint32((1 << width) - 1 << shift)
    put = Waves.write_vector if operand.is_vector else Waves.write_scalar

    def write_word(waves: Waves, values: Value) -> None:
        put(waves, row, to_bits(values, dtype))

    def write_pair(waves: Waves, values: Value) -> None:
        bits = to_bits(values, dtype)
        put(waves, row, bits.astype(U32))
        put(waves, row + 1, (bits >> 32).astype(U32))

    def write_part(waves: Waves, values: Value) -> None:
        bits = to_bits(values, dtype).astype(U32, copy=False)
        if rest == "sign":
            put(waves, row, bits.astype(f"i{width // 8}").astype(U32) << shift)
        else:
            placed = bits << shift & field
            put(waves, row, placed | waves.vector[row] & ~field if rest == "keep" else placed)

    if not operand.is_vector and row == NULL:
        return lambda waves, values: None
    return write_pair if dtype.itemsize == 8 else write_word if operand.part == WHOLE else write_part
