"""The vector unit: how the operations of vector_table get their operands and leave their results."""

import functools
import re

import numpy as np

from tests.amd.isa import vector_table as table
from tests.amd.isa.arithmetic import Operation
from tests.amd.isa.errors import UnknownInstruction
from tests.amd.isa.operands import DTYPES, constant_bits, mask_reader, reader, register, to_bits, writer
from tests.amd.isa.waves import EXEC

# On gfx9, the 16-bit instructions of gfx8 clear the upper half of their destination, and these newer ones keep it.
_KEEPS_UPPER_HALF = re.compile(r"v_(mad|fma|min3|max3|med3|div_fixup|bitop3)_.16|v_(add|sub)_i16")


def _evaluator(instruction, operation, sources, upper_halves=(0, 0, 0)):
    readers = []
    for i, (source, type_name) in enumerate(zip(sources, operation.source_types(len(sources)), strict=True)):
        if type_name == "mask":
            readers.append(mask_reader(source))
        else:
            part = instruction.modifiers.pop(f"src{i}_sel", "WORD_1" if upper_halves[i] else "DWORD")
            readers.append(reader(source, type_name, part))
    function = operation.function
    if instruction.take_flag("clamp"):
        function = _clamped(function, DTYPES[operation.result])
    return lambda waves: function(*[read(waves) for read in readers])


def _clamped(function, dtype):
    if dtype.kind == "f":
        return lambda *values: np.fmin(np.fmax(function(*values), 0), 1)
    limits = np.iinfo(dtype)

    def saturate(*values):
        return np.clip(function(*(value.astype(np.int64) for value in values)), limits.min, limits.max)

    return saturate


def _truth_table(bits, a, b, c):
    result = np.zeros_like(a)
    for row in range(8):
        if bits >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _plain_operation(instruction):
    if instruction.name in ("v_bitop3_b16", "v_bitop3_b32"):
        type_name = instruction.name[-3:]
        return Operation(functools.partial(_truth_table, instruction.take_number("bitop3")), type_name, (type_name,))
    if instruction.name == "v_dot4_i32_iu8" and instruction.take_bits("neg_lo")[:2] == [1, 1]:  # both signed
        return table.OPERATIONS["v_dot4_i32_i8"]
    return table.OPERATIONS.get(instruction.name)


def _plain(instruction):
    """The two halves of a step: evaluating, and writing."""
    if not (operation := _plain_operation(instruction)):
        return None
    destination, *sources = instruction.operands
    if instruction.name.startswith(table.ACCUMULATES):
        sources.append(destination)
    *upper_halves, upper_result = instruction.take_bits("op_sel")
    if "dst_sel" in instruction.modifiers:
        part, rest = instruction.modifiers.pop("dst_sel"), instruction.modifiers.pop("dst_unused")
        if rest == "UNUSED_SEXT":
            raise UnknownInstruction(rest)
        write = writer(destination, operation.result, part, rest == "UNUSED_PRESERVE")
    elif operation.result.endswith("16") and (instruction.rdna or _KEEPS_UPPER_HALF.fullmatch(instruction.name)):
        write = writer(destination, operation.result, "WORD_1" if upper_result else "WORD_0", True)
    else:
        write = writer(destination, operation.result)
    return _evaluator(instruction, operation, sources, upper_halves), write


def decode_plain(instruction):
    if not (halves := _plain(instruction)):
        return None
    evaluate, write = halves
    return lambda waves: write(waves, evaluate(waves))


def dual_step(first, second):
    """VOPD: both instructions read before either writes."""
    halves = []
    for instruction in (first, second):
        instruction.name = instruction.name.replace("v_dual_", "v_")
        if instruction.name == "v_cndmask_b32":
            instruction.operands.append("vcc_lo")
        if not (half := _plain(instruction)):
            raise UnknownInstruction(instruction.name)
        halves.append(half)

    def step(waves):
        results = [evaluate(waves).copy() for evaluate, _ in halves]
        for (_, write), result in zip(halves, results, strict=True):
            write(waves, result)

    return step


def decode_with_carry(instruction):
    if not (operation := table.WITH_CARRY.get(instruction.name)):
        return None
    if "clamp" in instruction.modifiers:
        raise UnknownInstruction("clamp")
    if instruction.modifiers.get("dst_sel") == "DWORD":
        del instruction.modifiers["dst_sel"], instruction.modifiers["dst_unused"]
    destination, carry, *sources = instruction.operands
    evaluate, write = _evaluator(instruction, operation, sources), writer(destination, operation.result)
    carry_register = register(carry)[1]

    def step(waves):
        result, carries = evaluate(waves)
        write(waves, result)
        waves.write_mask(carry_register, carries)

    return step


def decode_comparison(instruction):
    if not (operation := table.COMPARISONS.get(instruction.name.replace("v_cmpx_", "v_cmp_"))):
        return None
    *named, left, right = instruction.operands
    destinations = [register(operand)[1] for operand in named] + [EXEC] * instruction.name.startswith("v_cmpx_")
    evaluate = _evaluator(instruction, operation, (left, right), instruction.take_bits("op_sel"))

    def step(waves):
        holds = evaluate(waves)
        for destination in destinations:
            waves.write_mask(destination, holds)

    return step


def _element_reader(operand, type_name, upper, negate):
    """One of the two elements of a packed operand."""
    dtype = DTYPES[type_name]
    if not register(operand):
        # An integer constant fills the whole operand, and a floating-point one only its lower element.
        whole = constant_bits(operand, dtype if "." in operand else np.dtype(f"u{2 * dtype.itemsize}"))
        element = hex(whole >> 8 * dtype.itemsize * upper & 2 ** (8 * dtype.itemsize) - 1)
        read = reader(element, type_name)
    elif dtype.itemsize == 2:
        read = reader(operand, type_name, "WORD_1" if upper else "WORD_0")
    else:
        read = reader(re.sub(r"\[(\d+):(\d+)\]", r"\2" if upper else r"\1", operand), type_name)
    return (lambda waves: -read(waves)) if negate else read


def decode_packed(instruction):
    if not instruction.name.startswith("v_pk_"):
        return None
    if not (operation := table.OPERATIONS.get(instruction.name.replace("v_pk_", "v_"))):
        return None
    destination, *sources = instruction.operands
    if instruction.name.startswith(table.ACCUMULATES):
        sources.append(destination)
    dtype, function = DTYPES[operation.result], operation.function
    if instruction.take_flag("clamp"):
        function = _clamped(function, dtype)
    readers = [
        [_element_reader(source, operation.result, uppers[i], negations[i]) for i, source in enumerate(sources)]
        for uppers, negations in (
            (instruction.take_bits("op_sel"), instruction.take_bits("neg_lo")),
            (instruction.take_bits("op_sel_hi", default=1), instruction.take_bits("neg_hi")),
        )
    ]
    if instruction.name == "v_pk_mov_b32":  # each half of the result is one source, chosen by op_sel alone
        readers = [[read] for read in readers[0]]
    first = register(destination)[1]

    def step(waves):
        lower, upper = (to_bits(function(*[read(waves) for read in half]), dtype) for half in readers)
        if dtype.itemsize == 2:
            waves.write_vector(first, upper.astype(np.uint32) << 16 | lower)
        else:
            upper = upper.copy()
            waves.write_vector(first, lower)
            waves.write_vector(first + 1, upper)

    return step


def decode_mixed_precision(instruction):
    """op_sel_hi says which sources are fp16, and op_sel which half of those."""
    if not (match := re.fullmatch(r"v_(?:fma|mad)_mix(_f32|lo_f16|hi_f16)", instruction.name)):
        return None
    destination, *sources = instruction.operands
    halves, uppers = instruction.take_bits("op_sel_hi"), instruction.take_bits("op_sel")
    readers = [
        reader(source, "f16", f"WORD_{uppers[i]}") if halves[i] else reader(source, "f32")
        for i, source in enumerate(sources)
    ]
    part = {"_f32": "DWORD", "lo_f16": "WORD_0", "hi_f16": "WORD_1"}[match[1]]
    write = writer(destination, match[1][-3:], part, True)
    return lambda waves: write(waves, table.fused(*[read(waves) for read in readers]).astype(np.float32))


DECODERS = (decode_plain, decode_with_carry, decode_comparison, decode_packed, decode_mixed_precision)
