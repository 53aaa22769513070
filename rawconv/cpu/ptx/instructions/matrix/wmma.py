"""wmma, which nvcuda::wmma compiles to. PTX leaves the layout of a fragment open; here it is mma's grid of tiles."""

import re
from dataclasses import dataclass

import numpy as np

from rawconv.cpu.machine.values import F64, U32, U64, UNSIGNED, WARP, Value, join, split
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.instructions.matrix.fragments import (
    ELEMENTS,
    LANES_A_ROW,
    TILE_ROWS,
    accumulator,
    element_types,
    factor,
    multiplier,
    registers_of,
)
from rawconv.cpu.ptx.instructions.moves import bind_access, space_of
from rawconv.cpu.ptx.instructions.table import WHOLE_WARP, Opcode, Semantics, instruction
from rawconv.cpu.ptx.site import Reader, Site
from rawconv.cpu.ptx.syntax import Operand, Unsupported

_SHAPES = "m16n16k16 m8n32k16 m32n8k16 m16n16k8 m8n8k4 m8n8k32 m8n8k128"
_TYPES = "f16 bf16 tf32 f32 f64 s32 s8 u8"
_COMMON = f"sync aligned row col s4 u4 b1 {_SHAPES}"


@dataclass(frozen=True)
class _Fragment:
    """A is M x K and the accumulator M x N; B is held transposed, N x K."""

    rows: int
    columns: int
    bits: int  # of an element
    run: int  # elements side by side in one lane

    @property
    def registers(self) -> int:
        """That hold different data. An f16 factor has eight regardless, and the rest repeat these."""
        return self.rows * self.columns * self.bits // (WARP * max(self.bits, 32))


def _fragment(opcode: Opcode, matrix: str, type_name: str) -> _Fragment:
    m, n, k = map(int, re.findall(r"\d+", opcode.choice(_SHAPES)))
    bits = ELEMENTS[type_name][0]
    if matrix in "cd":
        return _Fragment(m, n, bits, 2)
    return _Fragment(m if matrix == "a" else n, k, bits, max(32 // bits, 1))


class _Transfer:
    """The accesses that move a fragment: for each lane, one an element, in the order of its registers."""

    def __init__(self, opcode: Opcode, site: Site, address: Operand, verb: str) -> None:
        site.expect(2, 3)
        matrix = opcode.choice("a b c d")
        self.fragment = fragment = _fragment(opcode, matrix, element_types(opcode)[0])
        self._by_rows = (opcode.choice("row col") == "row") != (matrix == "b")
        self._base, self.access = bind_access(site, space_of(opcode), address, max(fragment.bits // 8, 1), verb, False)
        self.access = self.access._replace(padded=True)
        dense = np.uint32(fragment.columns if self._by_rows else fragment.rows)
        self._pitch: Reader = site.reader(site.operands[2], U32) if len(site.operands) == 3 else lambda _: dense

    def addresses(self, registers: Registers, threads: Threads) -> list[Value]:
        fragment, base, pitch = self.fragment, registers[self._base], self._pitch(registers).astype(U64)
        lane = np.arange(threads.batch.threads, dtype=U64)[None] % WARP
        down, width = fragment.rows // TILE_ROWS, LANES_A_ROW * fragment.run
        unsigned = UNSIGNED[base.itemsize]
        found = []
        for tile in range(down * fragment.columns // width):
            row = tile % down * TILE_ROWS + lane // LANES_A_ROW
            for element in range(0, fragment.run, max(8 // fragment.bits, 1)):
                column = tile // down * width + lane % LANES_A_ROW * fragment.run + element
                index = row * pitch + column if self._by_rows else column * pitch + row
                found.append(base.view(unsigned) + (index * fragment.bits // 8).astype(unsigned))
        return found


def _synchronize(threads: Threads) -> None:
    """The warp moves a matrix as one, so which lane touched an element must not matter to the race check."""
    threads.batch.memory.order.join_lanes(threads.mask)


@instruction("wmma", _TYPES, f"load a b c global shared shared::cta {_COMMON}", type_counts=(0, 1))
def _load(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        transfer, targets = _Transfer(opcode, site, site.operands[1], "read"), site.targets(site.operands[0])
        count = transfer.fragment.registers

        def step(registers: Registers, threads: Threads) -> None:
            _synchronize(threads)
            memory = threads.batch.memory
            cells = [memory.load(transfer.access, at, threads.mask) for at in transfer.addresses(registers, threads)]
            each = len(cells) // count
            words = [join(cells[start : start + each]) for start in range(0, len(cells), each)]
            for position, target in enumerate(targets):
                registers[target] = words[position % count]
            _synchronize(threads)

        return step

    return Semantics(bind, members=WHOLE_WARP)


@instruction("wmma", _TYPES, f"store d global shared shared::cta {_COMMON}")
def _store(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        transfer = _Transfer(opcode, site, site.operands[0], "write")
        readers = site.readers(site.operands[1], F64 if opcode.dtype is F64 else U32)
        if len(readers) != transfer.fragment.registers:
            raise Unsupported(f"it needs {transfer.fragment.registers} registers")

        def step(registers: Registers, threads: Threads) -> None:
            _synchronize(threads)
            cells = [cell for read in readers for cell in split(read(registers), UNSIGNED[transfer.access.size])]
            for address, cell in zip(transfer.addresses(registers, threads), cells, strict=True):
                threads.batch.memory.store(transfer.access, address, cell, threads.mask)
            _synchronize(threads)

        return step

    return Semantics(bind, writes=False, members=WHOLE_WARP)


@instruction("wmma", _TYPES, f"mma satfinite rn and xor popc {_COMMON}", type_counts=(2, 4))
def _multiply(opcode: Opcode) -> Semantics:
    type_d, *factor_types, type_c = element_types(opcode)
    type_a, type_b = factor_types or ("f16", "f16")
    a, b, c = _fragment(opcode, "a", type_a), _fragment(opcode, "b", type_b), _fragment(opcode, "c", type_c)

    def bind(site: Site) -> Step:
        site.expect(4)
        targets, word = site.targets(site.operands[0]), F64 if type_d == "f64" else U32
        slots_a, slots_b, slots_c = (site.sources(operand, word) for operand in site.operands[1:])
        if len(slots_a) < a.registers or len(slots_b) < b.registers or len(slots_c) != c.registers:
            raise Unsupported("a fragment has the wrong number of registers")
        multiply = multiplier(opcode, site.layout.unit.chip, type_a, type_b, type_d)

        def step(registers: Registers, threads: Threads) -> None:
            batch = threads.batch
            left = factor(batch, [registers[slot] for slot in slots_a[: a.registers]], type_a, a.rows, False)
            right = factor(batch, [registers[slot] for slot in slots_b[: b.registers]], type_b, b.rows, True)
            sums = accumulator([registers[slot] for slot in slots_c], type_c, c.rows, batch.threads)
            for target, result in zip(targets, registers_of(multiply(left, right, sums), type_d), strict=True):
                registers[target] = result

        return step

    return Semantics(bind, members=WHOLE_WARP)
