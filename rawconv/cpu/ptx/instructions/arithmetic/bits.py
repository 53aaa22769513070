"""Logic, shifts and bit fields."""

import functools
import operator

import numpy as np

from rawconv.cpu.machine.values import S32, S64, U8, U32, U64, UNSIGNED, WARP, Value, any_set
from rawconv.cpu.ptx.batch import Step
from rawconv.cpu.ptx.instructions.table import Opcode, Semantics, bind_operation, instruction, pure
from rawconv.cpu.ptx.site import Site

_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], U8)
_SIGN_SELECTORS = 0x8888  # prmt's bits for filling a byte with its sign
# For each of prmt's special modes, the selector that each value of its two control bits stands for.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@instruction("and or xor", "pred b16 b32 b64")
def _logic(opcode: Opcode) -> Semantics:
    return pure(_LOGIC[opcode.name], opcode.dtype, opcode.dtype)


@instruction("not", "pred b16 b32 b64")
def _invert(opcode: Opcode) -> Semantics:
    return pure(operator.invert, opcode.dtype)


@instruction("cnot", "b16 b32 b64")
def _logical_not(opcode: Opcode) -> Semantics:
    return pure(lambda a: (a == 0).astype(a.dtype), opcode.dtype)


@instruction("lop3", "b32")
def _truth_table(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        site.expect(5)
        table = site.integer(site.operands[4])
        rows = [row for row in range(8) if table >> row & 1]

        def operation(a: Value, b: Value, c: Value) -> Value:
            result = np.uint32(0)
            for row in rows:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            return result

        return bind_operation(Site(site.instruction, site.operands[:4], site.layout), operation, (U32, U32, U32))

    return Semantics(bind)


@instruction("shl", "b16 b32 b64")
@instruction("shr", "b16 b32 b64 u16 u32 u64 s16 s32 s64")
def _shift(opcode: Opcode) -> Semantics:
    # Like PTX, and unlike C, NumPy defines a shift by the whole width.
    shift = operator.lshift if opcode.name == "shl" else operator.rshift
    dtype, bits = opcode.dtype, opcode.bits

    def clamped(a: Value, count: Value) -> Value:
        return shift(a, np.minimum(count, bits).astype(dtype) if count.ndim else min(int(count), bits))

    return pure(shift if dtype in (U32, U64) else clamped, dtype, U32)


def _concatenate(low: Value, high: Value) -> Value:
    return high.astype(U64) << 32 | low


@instruction("shf", "b32", "l r clamp wrap")
def _funnel_shift(opcode: Opcode) -> Semantics:
    clamps, left = opcode.choice("clamp wrap") == "clamp", opcode.choice("l r") == "l"

    def operation(low: Value, high: Value, count: Value) -> Value:
        count = np.minimum(count, 32) if clamps else count & 31
        return high << count | low >> 32 - count if left else low >> count | high << 32 - count

    return pure(operation, U32, U32, U32)


@instruction("popc", "b32 b64")
def _count_ones(opcode: Opcode) -> Semantics:
    return pure(lambda a: np.bitwise_count(a).astype(U32), opcode.dtype)


def _bit_length(value: Value) -> Value:
    for shift in (1, 2, 4, 8, 16, 32):
        value = value | value >> shift
    return np.bitwise_count(value).astype(U32)


@instruction("clz", "b32 b64")
def _leading_zeros(opcode: Opcode) -> Semantics:
    return pure(lambda a: opcode.bits - _bit_length(a), opcode.dtype)


@instruction("bfind", "u32 u64 s32 s64", "shiftamt")
def _find_highest(opcode: Opcode) -> Semantics:
    def operation(a: Value) -> Value:
        length = _bit_length(np.where(a < 0, ~a, a).view(UNSIGNED[a.itemsize]))
        return np.where(length == 0, ~np.uint32(0), opcode.bits - length if opcode.has("shiftamt") else length - 1)

    return pure(operation, opcode.dtype)


@instruction("brev", "b32 b64")
def _reverse(opcode: Opcode) -> Semantics:
    def operation(a: Value) -> Value:
        return _REVERSED_BYTES.take(np.asarray(a)[..., None].view(U8)[..., ::-1]).view(a.dtype)[..., 0]

    return pure(operation, opcode.dtype)


def _low_ones(count: Value, like: Value) -> Value:
    return ~(~like.dtype.type(0) << count)


def _field_limit(count: Value, bits: int) -> Value:
    """PTX takes the low 8 bits of a field's start and length. In the 64-bit forms, the hardware takes them all."""
    return count & 0xFF if bits == 32 else np.minimum(count, 0xFF)


@instruction("bfe", "u32 u64 s32 s64")
def _extract(opcode: Opcode) -> Semantics:
    bits, signed = opcode.bits, opcode.dtype.kind == "i"

    def operation(a: Value, start: Value, length: Value) -> Value:
        start, length = _field_limit(start, bits), _field_limit(length, bits)
        if not signed:
            return a >> start & _low_ones(length, a)
        kept = _low_ones(np.minimum(length, bits - np.minimum(start, bits)), a)
        negative = (a >> np.minimum(start + length - 1, bits - 1) & 1) * (length != 0)
        return a >> start & kept | ~kept * negative

    return pure(operation, UNSIGNED[bits // 8], U32, U32)


@instruction("bfi", "b32 b64")
def _insert(opcode: Opcode) -> Semantics:
    def operation(field: Value, base: Value, start: Value, length: Value) -> Value:
        start, length = _field_limit(start, opcode.bits), _field_limit(length, opcode.bits)
        place = _low_ones(length, base) << start
        return base & ~place | field << start & place

    return pure(operation, opcode.dtype, opcode.dtype, U32, U32)


@instruction("bmsk", "b32", "clamp wrap")
def _bit_mask(opcode: Opcode) -> Semantics:
    if opcode.choice("clamp wrap") == "wrap":
        return pure(lambda start, length: _low_ones(length & 31, start) << (start & 31), U32, U32)
    return pure(lambda start, length: _low_ones(length, start) << start, U32, U32)


@instruction("szext", "u32 s32", "clamp wrap")
def _extend(opcode: Opcode) -> Semantics:
    def operation(a: Value, length: Value) -> Value:
        unused = (32 - (np.minimum(length, 32) if opcode.has("clamp") else length & 31)).astype(a.dtype)
        return a << unused >> unused

    return pure(operation, opcode.dtype, U32)


@instruction("fns", "b32")
def _find_nth_set(opcode: Opcode) -> Semantics:
    def operation(mask: Value, base: Value, offset: Value) -> Value:
        found = np.where((offset == 0) & (mask >> base & 1 == 1), base, ~np.uint32(0))
        seen = np.int64(0)
        for distance in range(WARP):
            position = (base + distance * np.sign(offset)).astype(U32)
            is_set = mask >> position & 1 == 1
            seen = seen + is_set
            found = np.where(is_set & (seen == np.abs(offset.astype(S64))), position, found)
        return found

    return pure(operation, U32, U32, S32)


@functools.lru_cache(maxsize=1024)
def _byte_moves(selector: int) -> list[tuple[int, int, Value]]:
    """The source, the left shift and the mask for each set of bytes that move together."""
    masks: dict[tuple[int, int], int] = {}
    for place in range(4):
        source, byte = divmod(selector >> 4 * place & 7, 4)
        masks[source, 8 * (place - byte)] = masks.get((source, 8 * (place - byte)), 0) | 0xFF << 8 * place
    return [(source, shift, np.uint32(mask)) for (source, shift), mask in masks.items()]


def _permute(a: Value, b: Value, selector: Value) -> Value:
    if selector.ndim == 0 and not int(selector) & _SIGN_SELECTORS:
        moved = ((b if source else a, shift, mask) for source, shift, mask in _byte_moves(int(selector)))
        return functools.reduce(operator.or_, [(x << by if by >= 0 else x >> -by) & mask for x, by, mask in moved])
    result = np.uint32(0)
    pool = _concatenate(a, b)
    has_signs = any_set(selector & _SIGN_SELECTORS)
    for place in range(4):
        choice = selector >> 4 * place
        byte = (pool >> (choice & 7) * 8).astype(U32) & 0xFF
        result = result | (np.where(choice & 8, (byte >> 7) * 0xFF, byte) if has_signs else byte) << 8 * place
    return result


@instruction("prmt", "b32", " ".join(_PERMUTATIONS))
def _permute_bytes(opcode: Opcode) -> Semantics:
    if not opcode.modifiers:
        return pure(_permute, U32, U32, U32)
    selectors = np.array(_PERMUTATIONS[opcode.modifiers[0]], U32)
    return pure(lambda a, b, control: _permute(a, b, selectors[control & 3]), U32, U32, U32)
