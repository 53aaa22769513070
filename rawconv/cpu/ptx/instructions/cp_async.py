"""cp.async. The bytes move at once; the race detector treats them as in flight until the copy is waited for."""

import numpy as np

from rawconv.cpu.machine.access import Access
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.memory import Memory
from rawconv.cpu.machine.values import CELLS, PRED, U8, U32, U64, Mask, Value, any_set, both, first_set, join
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.instructions.moves import CACHE_HINTS, bind_access
from rawconv.cpu.ptx.instructions.table import Opcode, Semantics, instruction
from rawconv.cpu.ptx.site import Reader, Site
from rawconv.cpu.ptx.syntax import Negated, Register, Unsupported


def _read_prefix(memory: Memory, access: Access, base: Value, length: Value, mask: Mask) -> Value:
    """The first `length` bytes at each address, then zeros. Bytes past those are not touched."""
    cells = CELLS[access.size].type(0)
    if any_set(whole := both(mask, length == access.size)):
        everyone = np.count_nonzero(whole) == whole.size
        loaded = memory.load(access, base, None if everyone else np.atleast_2d(whole))
        cells = loaded if everyone else np.where(whole, loaded, cells)
    if not any_set(partial := both(mask, (length != 0) & (length != access.size))):
        return cells
    if any_set(too_long := partial & (length > access.size)):
        raise Fault(f"cp.async is asked to read more than the {access.size} bytes that it copies", first_set(too_long))
    if any_set(misaligned := partial & ((base.view(U64) + access.offset % access.size) % access.size != 0)):
        memory.resolve(access, base, np.atleast_2d(misaligned))  # raises
    parts = []
    for position in range(access.size):
        wanted = np.atleast_2d(partial & (length > position))
        byte = access._replace(offset=access.offset + position, size=1)
        parts.append(memory.load(byte, base, wanted) * wanted if any_set(wanted) else U8.type(0))
    return np.where(partial, join(parts), cells)


def _bind_length(opcode: Opcode, site: Site, size: int) -> Reader | None:
    """How many bytes to read, if the instruction says."""
    extra = site.operands[3 : -1 if opcode.has("L2::cache_hint") else None]
    if not extra:
        return None
    if isinstance(extra[0], Negated) or (isinstance(extra[0], Register) and extra[0].type == "pred"):
        ignores_source = site.reader(extra[0], PRED)
        return lambda registers: ~ignores_source(registers) * np.uint32(size)
    return site.reader(extra[0], U32)


@instruction("cp", modifiers="async commit_group wait_group wait_all")
def _manage(opcode: Opcode) -> Semantics:
    action = opcode.choice("commit_group wait_group wait_all")

    def bind(site: Site) -> Step:
        site.expect(1 if action == "wait_group" else 0)
        left_open = site.integer(site.operands[0]) if site.operands else 0

        def step(registers: Registers, threads: Threads) -> None:
            if action != "wait_group":
                threads.batch.commits = threads.batch.commits + (1 if threads.mask is None else threads.mask)
            if action != "commit_group":
                complete_copies(threads, left_open)

        return step

    return Semantics(bind, writes=False)


def complete_copies(threads: Threads, left_open: int | None) -> None:
    """Those of all but the latest `left_open` groups; with None, all, in a group or not."""
    batch = threads.batch
    checker = batch.memory.checker
    if not (shadow := checker.shared):
        return
    copies, batch.copies, shadow.in_flight = batch.copies, [], 0
    for access, piece, group in copies:
        done = threads.active if left_open is None else both(threads.mask, group < batch.commits - left_open)
        if np.count_nonzero(done) == done.size:
            checker.land(access, piece)
            continue
        if any_set(landing := both(piece.mask, done)):
            checker.land(access, piece._replace(mask=landing))
            piece = piece._replace(mask=both(piece.mask, ~done))
        if piece.mask is None or any_set(piece.mask):
            batch.copies.append((access, piece, group))
            shadow.in_flight |= shadow.chunks_between(piece.low, piece.end)


@instruction("cp", modifiers=f"async ca cg shared shared::cta global {CACHE_HINTS}")
def _copy(opcode: Opcode) -> Semantics:
    opcode.choice("async")

    def bind(site: Site) -> Step:
        site.expect(3, 4, 5)
        size = site.integer(site.operands[2])
        if size not in (4, 8, 16):
            raise Unsupported("it copies 4, 8 or 16 bytes")
        to, write = bind_access(site, "shared", site.operands[0], size, "write", False)
        source, read = bind_access(site, "global", site.operands[1], size, "read", False)
        read_length = _bind_length(opcode, site, size)

        def step(registers: Registers, threads: Threads) -> None:
            batch, mask = threads.batch, threads.mask
            memory = batch.memory
            if read_length:
                cells = _read_prefix(memory, read, registers[source], read_length(registers), mask)
            else:
                cells = memory.load(read, registers[source], mask)
            for piece in memory.resolve(write, registers[to], mask):
                memory.store_piece(write, piece, cells, in_flight=True)
                if memory.checker.shared:
                    batch.copies.append((write, piece, batch.commits))

        return step

    return Semantics(bind, writes=False)
