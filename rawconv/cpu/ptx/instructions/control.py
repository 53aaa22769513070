"""Branches, calls and barriers. They end a basic block, and the scheduler carries them out."""

from dataclasses import dataclass

from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import PRED, U32, U64, first_set
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.instructions.table import Ending, Opcode, Semantics, instruction
from rawconv.cpu.ptx.site import Reader, Site
from rawconv.cpu.ptx.syntax import Name, Operand, Register, Several, Unsupported, Variable, items
from rawconv.cpu.ptx.types import TYPES


@dataclass
class Branch(Ending):
    taken: Reader


@dataclass
class Switch(Ending):
    index: Reader


@dataclass
class Call(Ending):
    callee: str | Reader  # its name, or its address
    arguments: list[Reader]  # the local address of each .param variable, or a register's value
    result_addresses: list[Reader]
    result_slots: list[int]


class Return(Ending):
    pass


class Exit(Ending):
    pass


@dataclass
class Barrier(Ending):
    number: Reader
    count: Reader | None  # None: all the block's threads
    aligned: bool  # all threads of a warp must execute this very instruction
    waits: bool = True
    reduction: str | None = None
    vote: Reader | None = None
    target: int = 0


@dataclass
class WarpBarrier(Ending):
    members: Reader


@instruction("bra ret exit", modifiers="uni")
@instruction("brx", modifiers="idx uni")
@instruction("bar barrier", modifiers="cta warp sync arrive aligned")
def _steer(opcode: Opcode) -> Semantics:
    return Semantics(None, writes=False, steers=True)


@instruction("call", modifiers="uni")
@instruction("bar barrier", "u32 pred", "cta red popc and or aligned")
def _steer_with_result(opcode: Opcode) -> Semantics:
    return Semantics(None, steers=True, polls=opcode.name == "call")


@instruction("griddepcontrol", modifiers="launch_dependents wait")  # launches never overlap here
@instruction("pmevent", modifiers="mask")
@instruction("nanosleep", "u32")
@instruction("setmaxnreg", "u32", "inc dec sync aligned")
def _nothing(opcode: Opcode) -> Semantics:
    return Semantics(None, writes=False, polls=opcode.name == "nanosleep")


@instruction("trap brkpt")
def _trap(opcode: Opcode) -> Semantics:
    def step(registers: Registers, threads: Threads) -> None:
        raise Fault(f"the kernel stopped itself with {opcode.name}", first_set(threads.active))

    def bind(site: Site) -> Step:
        return step

    return Semantics(bind, writes=False)


def bind_ending(opcode: Opcode, site: Site) -> Ending:
    if opcode.name == "exit" or (opcode.name == "ret" and site.layout.function.is_kernel):
        return Exit(site.instruction)
    if opcode.name == "ret":
        return Return(site.instruction)
    if opcode.name == "brx":
        site.expect(2)
        return Switch(site.instruction, site.reader(site.operands[0], U32))
    if opcode.name == "call":
        return _bind_call(site)
    if opcode.has("warp"):
        site.expect(1)
        return WarpBarrier(site.instruction, site.reader(site.operands[0], U32))
    return _bind_barrier(opcode, site)


def _bind_barrier(opcode: Opcode, site: Site) -> Barrier:
    reduces = opcode.has("red")
    site.expect(*((3, 4) if reduces else (1, 2)))
    number, *count = (site.reader(operand, U32) for operand in (site.operands[1:-1] if reduces else site.operands))
    aligned = opcode.name == "bar" or opcode.has("aligned")
    barrier = Barrier(site.instruction, number, count[0] if count else None, aligned, waits=not opcode.has("arrive"))
    if reduces:
        barrier.reduction = opcode.choice("popc and or")
        barrier.vote, barrier.target = site.reader(site.operands[-1], PRED), site.target(site.operands[0])
    return barrier


def _flat(operand: Operand) -> tuple[Operand, ...]:
    """A vector register is passed as its elements."""
    return tuple(element for item in items(operand) for element in items(item))


def _bind_call(site: Site) -> Call:
    operands = list(site.operands)
    results = _flat(operands.pop(0)) if isinstance(operands[0], Several) else ()
    if not operands:
        raise Unsupported("it names no function")
    callee = operands[0]
    arguments = _flat(operands[1]) if len(operands) > 1 and isinstance(operands[1], Several) else ()
    dtypes = [TYPES[argument.type] if isinstance(argument, Register) else U64 for argument in arguments]
    if isinstance(callee, Name):
        function = site.layout.unit.functions.get(callee.text)
        if function is None or (len(function.params), len(function.results)) != (len(arguments), len(results)):
            raise Unsupported(f"{callee.text} is not declared with these arguments")
        dtypes = [TYPES[param.type] if isinstance(param, Register) else U64 for param in function.params]
    return Call(
        site.instruction,
        callee.text if isinstance(callee, Name) else site.reader(callee, U64),
        [site.reader(argument, dtype) for argument, dtype in zip(arguments, dtypes, strict=True)],
        [site.reader(result, U64) for result in results if isinstance(result, Variable)],
        [site.target(result) for result in results if not isinstance(result, Variable)],
    )
