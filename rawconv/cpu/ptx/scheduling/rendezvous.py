"""Shuffles and votes that the lanes of a warp reach in different places, as they may from sm_70 on."""

from rawconv.cpu.machine.values import ballot, blend
from rawconv.cpu.ptx.batch import Threads
from rawconv.cpu.ptx.scheduling.groups import Group
from rawconv.cpu.ptx.site import Layout, Site
from rawconv.cpu.ptx.syntax import Register, Several, items


def meet(waiting: list[Group]) -> tuple[list[Group], list[Group]]:
    """The groups that have now done their instruction together with others, and those that still wait."""
    alike: dict[str, list[Group]] = {}
    done, held = [], []
    for group in waiting:
        if group.block.exchange:
            alike.setdefault(group.block.instructions[0].opcode, []).append(group)
        else:
            held.append(group)
    for groups in alike.values():
        batch = groups[0].batch
        elsewhere = ~groups[0].active if batch.alive is None else batch.alive
        for group in groups:
            elsewhere = elsewhere & ~group.active
        absent = ballot(elsewhere, batch.threads)
        complete = []
        for group in groups:
            assert group.block.members is not None
            present, rest = group.divide(group.block.members(group.registers) & absent == 0)
            complete += [present] if present else []
            held += [rest] if rest else []
        if complete:
            _run_together(complete)
        done += complete
    return done, held


def _run_together(groups: list[Group]) -> None:
    """Bind the instruction to registers of its own, fill those from every group, and hand the results back."""
    exchanges = [(group, group.block.exchange) for group in groups if group.block.exchange]
    first, exchange = exchanges[0]
    first.batch.memory.checker.history.calls = first.calls
    mask, sources = first.active, [read(first.registers) for read in exchange.sources]
    for group, exchange in exchanges[1:]:
        mask = mask | group.active
        theirs = [read(group.registers) for read in exchange.sources]
        sources = [blend(group.active, *pair) for pair in zip(theirs, sources, strict=True)]

    step = first.block.node.code[0]
    most_results = max(len(items(group.block.node.code[0].operands[0])) for group in groups)
    registers = sources + [None] * most_results
    names = [Register("", "b32") for _ in registers]
    own = first.program.layout
    layout = Layout(own.unit, own.function, {name: slot for slot, name in enumerate(names)}, [], set(), {})
    assert step.semantics.bind is not None
    site = Site(step.instruction, [Several(tuple(names[len(sources) :])), *names[: len(sources)]], layout)
    step.semantics.bind(site)(registers, Threads(first.batch, mask))

    for group, exchange in exchanges:
        for target, result in zip(exchange.targets, registers[len(sources) :], strict=False):
            group.registers[target] = result
