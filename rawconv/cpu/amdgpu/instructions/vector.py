"""The vector unit: how the operations of its tables get their operands and leave their results."""

import functools
import re

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import EXEC, HIGH_HALF, INLINE_INTEGERS, LOW_HALF, VCC, WHOLE, Operand
from rawconv.cpu.amdgpu.instructions import evaluation
from rawconv.cpu.amdgpu.instructions.arithmetic import floats, vector_table
from rawconv.cpu.amdgpu.instructions.arithmetic.table import Operation, applied
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.operands import (
    DTYPES,
    constant_bits,
    is_constant,
    literal,
    reader,
    then,
    to_bits,
    writer,
)
from rawconv.cpu.amdgpu.waves import Reader, Step, Waves, Writer
from rawconv.cpu.machine.values import F32, U32, Value

# On gfx9, the 16-bit instructions of gfx8 clear the upper half of their destination, and these newer ones keep it.
_KEEPS_OTHER_HALF = re.compile(r"v_(mad|fma|min3|max3|med3|div_fixup|bitop3)_.16|v_(add|sub)_i16|v_ashr_pk_.*")
_SELECTING_BITS = {"src0": 1, "src1": 2, "src2": 4, "vdst": 8}
_UNUSED_BITS = ("clear", "sign", "keep", "keep")  # of the destination, by SDWA's dst_unused


def _with_halves(context: Context, operands: list[Operand]) -> list[Operand]:
    """VOP3's op_sel chooses the upper half of a 16-bit operand."""
    if context.instruction.encoding == "VOP3P":  # a dot product or a move, which has no halves to choose
        context.take("op_sel_hi")
        return operands
    chosen = context.take("op_sel")
    return [each._replace(part=HIGH_HALF) if chosen & _SELECTING_BITS.get(each.field, 0) else each for each in operands]


def _result_writer(context: Context, destination: Operand, type_name: str) -> Writer:
    if context.instruction.is_sdwa:
        return writer(destination, type_name, _UNUSED_BITS[context.take("dst_unused")])
    keeps = context.chip.is_rdna or _KEEPS_OTHER_HALF.fullmatch(context.name)
    if DTYPES[type_name].itemsize == 2 and keeps and destination.is_vector and destination.part == WHOLE:
        destination = destination._replace(part=LOW_HALF)
    return writer(destination, type_name)


def _truth_table(rows: int, a: Value, b: Value, c: Value) -> Value:
    result = np.zeros_like(a)
    for row in range(8):
        if rows >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _plain_operation(context: Context) -> Operation | None:
    name = context.name
    if name.startswith("v_bitop3_"):
        return Operation(functools.partial(_truth_table, context.take("bitop3")), name[-3:], (name[-3:],))
    if name in ("v_dot4_i32_iu8", "v_dot8_i32_iu4"):
        signed = context.take("neg")
        dot = vector_table.integer_dot(int(name[-1]), bool(signed & 1), bool(signed & 2))
        return Operation(dot, "i32", ("b32", "b32", "i32"))
    return vector_table.OPERATIONS.get(name)


def _evaluate_and_write(context: Context) -> tuple[Reader, Writer] | None:
    if (operation := _plain_operation(context)) is None:
        return None
    destination, *sources = _with_halves(context, context.operands)
    if context.name.startswith(vector_table.ACCUMULATES):
        sources.append(destination)
    return evaluation.result_of(context, operation, sources), _result_writer(context, destination, operation.result)


def plain(context: Context) -> Step | None:
    if (halves := _evaluate_and_write(context)) is None:
        return None
    evaluate, write = halves
    return lambda waves: write(waves, evaluate(waves))


def dual(context: Context) -> Step | None:
    """VOPD: both instructions read before either writes."""
    if (partner := context.instruction.partner) is None:
        return None
    halves = []
    for instruction in (context.instruction, partner):
        half = Context(instruction, context.chip, context.mode, context.width)
        half.name = half.name.replace("v_dual_", "v_")
        if half.name == "v_cndmask_b32":
            half.operands.append(Operand("vcc", "s", VCC))
        if (built := _evaluate_and_write(half)) is None:
            return None
        halves.append(built)
    (evaluate_x, write_x), (evaluate_y, write_y) = halves

    def step(waves: Waves) -> None:
        y = evaluate_y(waves).copy()
        write_x(waves, evaluate_x(waves))
        write_y(waves, y)

    return step


def with_carry(context: Context) -> Step | None:
    if (operation := vector_table.WITH_CARRY.get(context.name)) is None:
        return None
    destination, carry, *sources = context.operands
    evaluate = evaluation.outcome_of(context, operation, sources)
    write = _result_writer(context, destination, operation.result)
    saturates = operation.result == "u32" and context.take("clamp")

    def step(waves: Waves) -> None:
        result, carries = evaluate(waves)
        write(waves, np.clip(result, 0, 0xFFFF_FFFF) if saturates else result)
        waves.write_mask(carry.number, carries)

    return step


def comparison(context: Context) -> Step | None:
    if (operation := vector_table.COMPARISONS.get(context.name.replace("v_cmpx_", "v_cmp_"))) is None:
        return None
    context.take("clamp")  # only makes a NaN signal
    *named, left, right = _with_halves(context, context.operands)
    destinations = [operand.number for operand in named] + [EXEC] * context.name.startswith("v_cmpx_")
    evaluate = evaluation.outcome_of(context, operation, (left, right))

    def step(waves: Waves) -> None:
        holds = evaluate(waves)
        for destination in destinations:
            waves.write_mask(destination, holds)

    return step


def _element_reader(operand: Operand, type_name: str, upper: int, negated: int) -> Reader:
    """One of the two elements of a packed operand."""
    is_short = DTYPES[type_name].itemsize == 2
    if is_constant(operand):
        whole = constant_bits(operand, type_name)
        is_negative_integer = operand.file == "inline" and INLINE_INTEGERS.get(operand.number, 0) < 0
        operand = literal(whole if is_short or not upper else -is_negative_integer)
    elif upper and not is_short:
        operand = operand._replace(number=operand.number + 1)
    part = (HIGH_HALF if upper else LOW_HALF) if is_short else WHOLE
    return reader(operand._replace(count=1, part=part, negated=bool(negated)), type_name)


def packed(context: Context) -> Step | None:
    if not context.name.startswith("v_pk_"):
        return None
    if (operation := vector_table.OPERATIONS.get(context.name.replace("v_pk_", "v_"))) is None:
        return None
    destination, *sources = context.operands
    if context.name.startswith(vector_table.ACCUMULATES):
        sources.append(destination)
        context.modifiers["op_sel_hi"] = 0b111  # its short encoding has no such field
    dtype, function = DTYPES[operation.result], evaluation.function_of(context, operation)
    readers = [
        [_element_reader(each, operation.result, uppers >> i & 1, signs >> i & 1) for i, each in enumerate(sources)]
        for uppers, signs in (map(context.take, names) for names in (("op_sel", "neg"), ("op_sel_hi", "neg_hi")))
    ]
    if context.name == "v_pk_mov_b32":  # each half of the result is one source, chosen by op_sel alone
        readers = [[read] for read in readers[0]]
    lower, upper = (then(applied(function, half), lambda values: to_bits(values, dtype)) for half in readers)
    row = destination.row

    def halves(waves: Waves) -> None:
        waves.write_vector(row, upper(waves).astype(U32) << 16 | lower(waves))

    def words(waves: Waves) -> None:
        second = upper(waves).copy()
        waves.write_vector(row, lower(waves))
        waves.write_vector(row + 1, second)

    return halves if dtype.itemsize == 2 else words


def mixed_precision(context: Context) -> Step | None:
    """op_sel_hi says which sources are fp16, and op_sel which half of those. neg_hi takes absolute values."""
    if not (match := re.fullmatch(r"v_fma_mix(_f32|lo_f16|hi_f16)", context.name)):
        return None
    destination, *sources = context.operands
    are_short, uppers, negated, absolute = map(context.take, ("op_sel_hi", "op_sel", "neg", "neg_hi"))
    readers = []
    for i, source in enumerate(sources):
        source = source._replace(negated=bool(negated >> i & 1), absolute=bool(absolute >> i & 1))
        if are_short >> i & 1:
            read = reader(source._replace(part=HIGH_HALF if uppers >> i & 1 else LOW_HALF), "f16")
            readers.append(then(read, lambda values: values.astype(F32)))
        else:
            readers.append(reader(source, "f32"))
    evaluate = applied(evaluation.function_of(context, Operation(floats.fused, "f32", ("f32",))), readers)
    part = {"_f32": WHOLE, "lo_f16": LOW_HALF, "hi_f16": HIGH_HALF}[match[1]]
    store = evaluation.function_of(context, Operation(floats.convert, match[1][-3:], ("f32",)))
    write = writer(destination._replace(part=part), match[1][-3:])
    return lambda waves: write(waves, store(evaluate(waves).astype(F32)))


BUILDERS = (dual, plain, with_carry, comparison, packed, mixed_precision)
