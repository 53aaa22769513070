"""Moves, loads and stores."""

import numpy as np

from rawconv.cpu.machine.access import Access
from rawconv.cpu.machine.memory import RANK_SHIFT, WINDOW_SHIFT, WINDOWS
from rawconv.cpu.machine.values import CELLS, U32, U64, UNSIGNED, DType, Value, join, reinterpret, split, widen
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.instructions.table import Opcode, Semantics, bind_operation, instruction, pure
from rawconv.cpu.ptx.site import Site
from rawconv.cpu.ptx.special import CLOCKS
from rawconv.cpu.ptx.syntax import Address, Name, Operand, Register, Unsupported, Variable, items

SPACES = "global shared shared::cta shared::cluster local const param param::entry param::func"
SCOPES = "cta cluster gpu sys"
CACHE_HINTS = (
    "L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last L1::no_allocate "
    "L2::evict_normal L2::evict_first L2::evict_last L2::evict_unchanged L2::cache_hint L2::64B L2::128B L2::256B"
)
_ORDERS = "volatile relaxed acquire release mmio"
_RESTRICTIONS = "mbarrier_init sync_restrict::shared::cta sync_restrict::shared::cluster"
_MEMORY_TYPES = "b8 b16 b32 b64 u8 u16 u32 u64 s8 s16 s32 s64 f32 f64 b128"
_MEMORY_MODIFIERS = f"{SPACES} {SCOPES} {CACHE_HINTS} {_ORDERS} weak v2 v4 ca cg cs lu cv nc wb wt"


def space_of(opcode: Opcode) -> str:
    return opcode.choice(SPACES, "generic").partition("::")[0]


def bind_access(
    site: Site, space: str, operand: Operand, size: int, verb: str, synchronizing: bool
) -> tuple[int, Access]:
    """The place of an address's base, and what is known of the access."""
    base, offset = site.address(operand)
    variable = operand.base if isinstance(operand, Address) and isinstance(operand.base, Variable) else None
    if size not in CELLS:
        raise Unsupported(f"an access of {size} bytes is not supported")
    if space == "generic" and variable:
        space = variable.space
    if space == "param":  # a kernel's are in the packed buffer, and a function's on the stack
        is_argument = variable in site.layout.argument_offsets if variable else site.layout.function.is_kernel
        space = "param" if is_argument else "local"
    return base, Access(space, offset, size, verb, site.instruction.site, synchronizing)


@instruction("mov", "pred b16 b32 b64 u16 u32 u64 s16 s32 s64 f16 f16x2 bf16 bf16x2 f32 f64 b128", "v2 v4")
def _move(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        site.expect(2)
        result, source = site.operands
        if isinstance(source, Name) and source.text in CLOCKS:
            return _bind_clock(site, source.text, opcode.dtype)
        if opcode.modifiers:
            return _bind_vector_move(site, opcode.dtype)
        if opcode.types == ("b128",) and len(items(result)) != len(items(source)):
            return _bind_halves(site)
        if len(items(result)) > 1:
            return _bind_unpack(site, opcode.dtype)
        if len(items(source)) > 1:
            return _bind_pack(site, opcode.dtype)
        if not isinstance(source, Register):
            return bind_operation(site, lambda value: value, (opcode.dtype,))
        target, slot = site.target(result), site.source(source, opcode.dtype)

        def step(registers: Registers, threads: Threads) -> None:
            registers[target] = registers[slot]

        return step

    return Semantics(bind)


def _bind_clock(site: Site, name: str, dtype: DType) -> Step:
    target, clock = site.target(site.operands[0]), CLOCKS[name]

    def step(registers: Registers, threads: Threads) -> None:
        threads.batch.memory.checker.doubts.repeatable = False
        registers[target] = clock().astype(dtype)

    return step


def _bind_vector_move(site: Site, dtype: DType) -> Step:
    targets, readers = site.targets(site.operands[0]), site.readers(site.operands[1], dtype)

    def step(registers: Registers, threads: Threads) -> None:
        for target, value in zip(targets, [read(registers) for read in readers], strict=False):
            registers[target] = value

    return step


def _bind_halves(site: Site) -> Step:
    """To or from 128 bits, on which NumPy cannot shift."""
    targets = site.targets(site.operands[0])
    part = _part_type(CELLS[16], max(len(items(operand)) for operand in site.operands))
    readers = site.readers(site.operands[1], part if len(targets) == 1 else CELLS[16])

    def step(registers: Registers, threads: Threads) -> None:
        whole = join([read(registers) for read in readers])
        for target, value in zip(targets, [whole] if len(targets) == 1 else split(whole, part), strict=True):
            registers[target] = value

    return step


def _part_type(dtype: DType, count: int) -> DType:
    if dtype.itemsize // count not in UNSIGNED or dtype.itemsize % count:
        raise Unsupported(f"its type does not divide into {count} parts")
    return UNSIGNED[dtype.itemsize // count]


def _bind_unpack(site: Site, dtype: DType) -> Step:
    targets, read = site.targets(site.operands[0]), site.reader(site.operands[1], UNSIGNED[dtype.itemsize])
    part = _part_type(dtype, len(targets))
    bits = 8 * part.itemsize

    def step(registers: Registers, threads: Threads) -> None:
        whole = read(registers)
        for position, target in enumerate(targets):
            registers[target] = (whole >> position * bits if position else whole).astype(part)

    return step


def _bind_pack(site: Site, dtype: DType) -> Step:
    part, whole = _part_type(dtype, len(items(site.operands[1]))), UNSIGNED[dtype.itemsize]
    target, (lowest, *higher) = site.target(site.operands[0]), site.readers(site.operands[1], part)
    bits = 8 * part.itemsize

    def step(registers: Registers, threads: Threads) -> None:
        packed = lowest(registers)
        for position, read in enumerate(higher, 1):
            packed = read(registers).astype(whole) << position * bits | packed
        registers[target] = packed

    return step


@instruction("ld ldu", _MEMORY_TYPES, _MEMORY_MODIFIERS)
def _load(opcode: Opcode) -> Semantics:
    dtype, synchronizing = opcode.dtype, bool(opcode.choice(_ORDERS, ""))

    def bind(site: Site) -> Step:
        site.expect(2, 3)
        results, address = items(site.operands[0]), site.operands[1]
        size = dtype.itemsize * len(results)
        base, access = bind_access(site, space_of(opcode), address, size, "read", synchronizing)
        targets = [(site.target(result), result.size if isinstance(result, Register) else 0) for result in results]
        if facts := site.layout.facts:
            access = facts.refine_load(access, results, opcode.has("volatile") or opcode.has("cv"))
            access = access._replace(needed=()) if space_of(opcode) == "param" else access  # a struct has padding
        if (start := _argument_start(site, address, size)) is not None:
            return _bind_argument_load(targets, dtype, start)

        def step(registers: Registers, threads: Threads) -> None:
            cells = threads.batch.memory.load(access, registers[base], threads.mask)
            for (target, target_size), value in zip(targets, split(cells, dtype), strict=True):
                registers[target] = widen(value, target_size)

        return step

    return Semantics(bind, polls=synchronizing or opcode.has("cv"))


def _argument_start(site: Site, address: Operand, size: int) -> int | None:
    """The offset in the packed buffer, if the address is plainly within a kernel's argument."""
    if isinstance(address, Address) and isinstance(address.base, Variable):
        start = site.layout.argument_offsets.get(address.base)
        if start is not None and 0 <= address.offset <= address.base.size - size:
            return start + address.offset
    return None


def _bind_argument_load(targets: list[tuple[int, int]], dtype: DType, start: int) -> Step:
    def step(registers: Registers, threads: Threads) -> None:
        values = np.frombuffer(threads.batch.arguments, dtype, len(targets), start)
        for position, (target, target_size) in enumerate(targets):
            registers[target] = widen(values[position], target_size)

    return step


@instruction("st", _MEMORY_TYPES, _MEMORY_MODIFIERS)
def _store(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        site.expect(2, 3)
        readers = site.readers(site.operands[1], opcode.dtype)
        size, synchronizing = opcode.dtype.itemsize * len(readers), bool(opcode.choice(_ORDERS, ""))
        base, access = bind_access(site, space_of(opcode), site.operands[0], size, "write", synchronizing)
        releases = opcode.has("release")

        def step(registers: Registers, threads: Threads) -> None:
            memory = threads.batch.memory
            if releases:
                memory.fence(threads.mask, beyond_block=not opcode.has("cta"))
            memory.store(access, registers[base], join([read(registers) for read in readers]), threads.mask)

        return step

    return Semantics(bind, writes=False)


@instruction("cvta", "u64", f"{SPACES} to")
def _convert_address(opcode: Opcode) -> Semantics:
    window = np.uint64(WINDOWS.get(space_of(opcode), 0))
    if not window:
        return pure(lambda address: address, U64)
    return pure((lambda address: address - window) if opcode.has("to") else (lambda address: address + window), U64)


@instruction("isspacep", modifiers=SPACES)
def _is_in_space(opcode: Opcode) -> Semantics:
    space = space_of(opcode)

    def bind(site: Site) -> Step:
        site.expect(2)
        target, slot = site.target(site.operands[0]), site.source(site.operands[1], U64)

        def step(registers: Registers, threads: Threads) -> None:
            address = reinterpret(registers[slot], U64)
            if space in WINDOWS:
                registers[target] = address >> WINDOW_SHIFT == WINDOWS[space] >> WINDOW_SHIFT
                if space == "shared" and not opcode.has("shared::cluster"):
                    named = address.astype(U32) >> RANK_SHIFT
                    registers[target] = registers[target] & ((named == 0) | (named == threads.batch.ranks + 1))
                return
            inside: Value = address >> WINDOW_SHIFT == 0
            constant = address != address
            for allocation in threads.batch.memory.heap.constants():
                constant = constant | (address - np.uint64(allocation.start) < allocation.size)
            registers[target] = constant if space == "const" else inside & ~constant

        return step

    return Semantics(bind)


@instruction("membar fence", modifiers=f"{SCOPES} gl sc acq_rel acquire release {_RESTRICTIONS}")
def _fence(opcode: Opcode) -> Semantics:
    def step(registers: Registers, threads: Threads) -> None:
        threads.batch.memory.fence(threads.mask, beyond_block=not opcode.has("cta"))

    return Semantics(lambda site: step, writes=False)


@instruction(
    "membar fence",
    modifiers=f"proxy async async::generic alias tensormap::generic acquire release {SPACES} {SCOPES} {_RESTRICTIONS}",
)
def _proxy_fence(opcode: Opcode) -> Semantics:
    def step(registers: Registers, threads: Threads) -> None:
        if threads.batch.memory.thorough:
            threads.batch.memory.order.fence_proxy(threads.mask)

    return Semantics((lambda site: step) if opcode.has("async") or opcode.has("async::generic") else None, writes=False)


@instruction(
    "prefetch prefetchu applypriority discard", modifiers=f"global local const param tensormap L1 L2 {CACHE_HINTS}"
)
def _cache_advice(opcode: Opcode) -> Semantics:
    return Semantics(None, writes=False)


@instruction("createpolicy", "b64", f"fractional range cvt global L2 {CACHE_HINTS}")
def _cache_policy(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        target = site.target(site.operands[0])

        def step(registers: Registers, threads: Threads) -> None:
            registers[target] = np.uint64(0)

        return step

    return Semantics(bind)
