"""Instructions in which the lanes of a warp exchange values."""

import functools

import numpy as np

from rawconv.cpu.machine.values import (
    PRED,
    S32,
    U32,
    WARP,
    Value,
    ballot,
    both,
    by_warp,
    common_shape,
    for_each_lane,
    lane_bits,
    spread,
)
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.checks.warps import check_sources
from rawconv.cpu.ptx.instructions.table import Opcode, Semantics, instruction
from rawconv.cpu.ptx.site import Site
from rawconv.cpu.ptx.syntax import items

_LAST = -1  # the operand that names the lanes
_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _source_threads(mode: str, threads: int, distance: Value, control: Value) -> tuple[Value, Value]:
    """The thread that each one reads from, and whether that was in range."""
    thread = np.arange(threads)[None]
    lane, distance = thread & 31, distance & 31
    segment = control >> 8 & 31
    first = lane & segment
    limit = first | control & 31 & ~segment
    source = {
        "up": lane - distance,
        "down": lane + distance,
        "bfly": lane ^ distance,
        "idx": first | distance & ~segment,
    }[mode]
    in_range = source >= limit if mode == "up" else source <= limit
    return np.where(in_range, thread - lane + source, thread), in_range


_constant_source_threads = functools.lru_cache(maxsize=256)(_source_threads)


@instruction("shfl", "b32", "sync up down bfly idx")
def _shuffle(opcode: Opcode) -> Semantics:
    mode = opcode.choice("up down bfly idx")
    opcode.choice("sync")

    def bind(site: Site) -> Step:
        site.expect(5)
        targets, slot = site.targets(site.operands[0]), site.source(site.operands[1], U32)
        read_distance, read_control = (site.reader(operand, S32) for operand in site.operands[2:4])
        read_members = site.reader(site.operands[_LAST], U32)
        is_needed = site.layout.facts is not None and items(site.operands[0])[0] in site.layout.facts.needed

        def step(registers: Registers, threads: Threads) -> None:
            value, distance, control = registers[slot], read_distance(registers), read_control(registers)
            count = threads.batch.threads
            if distance.ndim or control.ndim:
                source, in_range = _source_threads(mode, count, distance, control)
            else:
                source, in_range = _constant_source_threads(mode, count, int(distance), int(control))
            if is_needed:
                check_sources(threads, read_members(registers), source, site.instruction.site)
            if value.ndim and value.shape[1] > 1:
                value = value.take(source[0], axis=1) if len(source) == 1 else np.take_along_axis(value, source, axis=1)
            for target, result in zip(targets, (value, in_range), strict=False):
                registers[target] = result

        return step

    return Semantics(bind, members=_LAST)


@instruction("vote", "pred b32", "sync all any uni ballot")
def _vote(opcode: Opcode) -> Semantics:
    mode = opcode.choice("all any uni ballot")
    opcode.choice("sync")

    def bind(site: Site) -> Step:
        site.expect(3)
        target = site.target(site.operands[0])
        read_vote, read_members = site.reader(site.operands[1], PRED), site.reader(site.operands[2], U32)

        def step(registers: Registers, threads: Threads) -> None:
            vote, members, count = read_vote(registers), read_members(registers), threads.batch.threads
            ayes = ballot(both(threads.mask, vote), count) & members
            if mode in ("ballot", "any"):
                registers[target] = ayes if mode == "ballot" else ayes != 0
            else:
                noes = ballot(both(threads.mask, ~vote), count) & members
                registers[target] = noes == 0 if mode == "all" else (noes == 0) | (ayes == 0)

        return step

    return Semantics(bind, members=_LAST)


@instruction("elect", modifiers="sync")
def _elect(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        site.expect(2)
        targets, read_members = site.targets(site.operands[0]), site.reader(site.operands[1], U32)

        def step(registers: Registers, threads: Threads) -> None:
            count = threads.batch.threads
            members = ballot(threads.active, count) & read_members(registers)
            lowest = members & -members
            results = np.bitwise_count(lowest - 1).astype(U32), lowest == lane_bits(count)
            for target, result in zip(targets[::-1], results[::-1], strict=False):
                registers[target] = result

        return step

    return Semantics(bind, members=_LAST)


@instruction("activemask", "b32")
def _active_mask(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        site.expect(1)
        target = site.target(site.operands[0])

        def step(registers: Registers, threads: Threads) -> None:
            registers[target] = ballot(threads.active, threads.batch.threads)

        return step

    return Semantics(bind)


@instruction("match", "b32 b64", "sync any all")
def _match(opcode: Opcode) -> Semantics:
    mode = opcode.choice("any all")

    def bind(site: Site) -> Step:
        site.expect(3)
        targets = site.targets(site.operands[0])
        read_value, read_members = site.reader(site.operands[1], opcode.dtype), site.reader(site.operands[2], U32)

        def step(registers: Registers, threads: Threads) -> None:
            count = threads.batch.threads
            members = ballot(threads.active, count) & read_members(registers)
            warps = by_warp(read_value(registers), count)
            equal = np.packbits(warps[..., :, None] == warps[..., None, :], axis=-1, bitorder="little")
            same = equal.view(U32).reshape(len(warps), count) & members
            results = (same,) if mode == "any" else (members * (same == members), same == members)
            for target, result in zip(targets, results, strict=False):
                registers[target] = result

        return step

    return Semantics(bind, members=_LAST)


@instruction("redux", "u32 s32 b32", f"sync {' '.join(_REDUCTIONS)}")
def _reduce(opcode: Opcode) -> Semantics:
    name, dtype = opcode.choice(" ".join(_REDUCTIONS)), opcode.dtype
    limits = np.iinfo(dtype)
    identity = {"min": limits.max, "max": limits.min, "and": ~dtype.type(0)}.get(name, 0)

    def bind(site: Site) -> Step:
        site.expect(3)
        target = site.target(site.operands[0])
        read_value, read_members = site.reader(site.operands[1], dtype), site.reader(site.operands[2], U32)

        def step(registers: Registers, threads: Threads) -> None:
            count, value = threads.batch.threads, read_value(registers)
            members = ballot(threads.active, count) & read_members(registers)
            shape = common_shape(count, value, members)
            warps, members = by_warp(spread(value, shape), count), by_warp(spread(members, shape), count)
            if np.array_equal(members.min(axis=2), members.max(axis=2)):
                members = members[..., :1]  # one reduction serves the warp
            taking_part = members[..., None] & lane_bits(WARP)[0] != 0
            terms = np.where(taking_part, warps[..., None, :], dtype.type(identity))
            result = _REDUCTIONS[name].reduce(terms, axis=-1, dtype=dtype).reshape(shape[0], -1)
            registers[target] = result if result.shape == shape else for_each_lane(result)

        return step

    return Semantics(bind, members=_LAST)
