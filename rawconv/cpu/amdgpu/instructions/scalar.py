"""The scalar unit's arithmetic."""

import re

from rawconv.cpu.amdgpu.decoding.instruction import EXEC, HIGH_HALF, M0, Operand
from rawconv.cpu.amdgpu.instructions import evaluation
from rawconv.cpu.amdgpu.instructions.arithmetic import scalar_table as table
from rawconv.cpu.amdgpu.instructions.arithmetic import vector_table
from rawconv.cpu.amdgpu.instructions.arithmetic.table import Operation, applied
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.operands import literal, reader, writer
from rawconv.cpu.amdgpu.waves import Reader, Step, Waves

_FLOAT = re.compile(r"s_\w*_f(16|32)(_\w+)?")
_SCALAR_REGISTERS = 128


def _with_immediate(context: Context) -> list[Operand]:
    if context.instruction.encoding != "SOPK":
        return context.operands
    return [*context.operands, literal(context.take("simm16"))]


def _evaluator(context: Context, operation: Operation, sources: list[Operand]) -> Reader:
    readers = [reader(*pair) for pair in zip(sources, operation.source_types(len(sources)), strict=True)]
    if context.name.startswith(table.READS_SCC):
        readers.append(lambda waves: waves.scc)
    return applied(operation.function, readers)


def integer(context: Context) -> Step | None:
    name = context.name
    if not (operation := table.KEEPS_SCC.get(name) or table.SCC_IF_NONZERO.get(name) or table.SETS_SCC.get(name)):
        return None
    operands = _with_immediate(context)
    evaluate = _evaluator(context, operation, operands if name.startswith(table.READS_DESTINATION) else operands[1:])
    write = writer(operands[0], operation.result)

    def testing_result(waves: Waves) -> None:
        result = evaluate(waves)
        waves.write_scc(result != 0)
        write(waves, result)

    def setting_scc(waves: Waves) -> None:
        result, scc = evaluate(waves)
        write(waves, result)
        waves.write_scc(scc)

    if name in table.KEEPS_SCC:
        return lambda waves: write(waves, evaluate(waves))
    return testing_result if name in table.SCC_IF_NONZERO else setting_scc


def comparison(context: Context) -> Step | None:
    if operation := table.COMPARISONS.get(context.name):
        evaluate = _evaluator(context, operation, _with_immediate(context))
    elif _FLOAT.fullmatch(context.name) and (operation := vector_table.COMPARISONS.get(f"v{context.name[1:]}")):
        evaluate = evaluation.outcome_of(context, operation, context.operands)
    else:
        return None
    return lambda waves: waves.write_scc(evaluate(waves))


def floating_point(context: Context) -> Step | None:
    """gfx12 has the vector unit's floating-point operations for scalars too."""
    name = context.name
    if not _FLOAT.fullmatch(name):
        return None
    destination, *sources = context.operands
    if name == "s_cvt_hi_f32_f16":
        name, sources = "s_cvt_f32_f16", [sources[0]._replace(part=HIGH_HALF)]
    if name.startswith("s_fmac_"):
        sources.append(destination)
    if (operation := vector_table.OPERATIONS.get(f"v{name[1:]}")) is None:
        return None
    evaluate, write = evaluation.result_of(context, operation, sources), writer(destination, operation.result)
    return lambda waves: write(waves, evaluate(waves))


def exec_mask(context: Context) -> Step | None:
    """Combine a source with EXEC, and keep the old EXEC or the new."""
    if not (match := re.fullmatch(r"s_(\w+)_(save|wr)exec_(b32|b64)", context.name)):
        return None
    combine, keeps_old, type_name = table.LOGIC[match[1]], match[2] == "save", match[3]
    keep, read = writer(context["sdst"], type_name), reader(context["src0"], type_name)
    mask = Operand("exec", "s", EXEC)
    read_exec, write_exec = reader(mask, type_name), writer(mask, type_name)

    def step(waves: Waves) -> None:
        old = read_exec(waves).copy()
        new = combine(read(waves), old)
        keep(waves, old if keeps_old else new)
        write_exec(waves, new)
        waves.write_scc(new != 0)

    return step


def relative_move(context: Context) -> Step | None:
    """M0 is added to the number of the source or the destination."""
    if not (match := re.fullmatch(r"s_movrel([sd])_(b32|b64)", context.name)):
        return None
    destination, source = context.operands

    def step(waves: Waves) -> None:
        for offset in waves.grouped_by(waves.scalar[M0]):
            origin = source._replace(number=source.number + offset * (match[1] == "s"))
            target = destination._replace(number=destination.number + offset * (match[1] == "d"))
            if (origin if match[1] == "s" else target).number >= _SCALAR_REGISTERS:
                raise waves.fault(f"M0 is {offset}, which leads past the last scalar register")
            writer(target, match[2])(waves, reader(origin, match[2])(waves))

    return step


BUILDERS = (integer, comparison, floating_point, exec_mask, relative_move)
