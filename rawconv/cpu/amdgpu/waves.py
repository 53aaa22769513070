"""The registers of a batch's waves. A vector register is an array [wave, lane], and a scalar one [wave, 1]."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import EXEC, NULL
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.memory import Memory
from rawconv.cpu.machine.values import Value

SPARE = 512  # a vector register that no kernel can name
_VECTOR_ROWS = SPARE + 32  # room for the longest operand to start at the last register
_SCALAR_ROWS = 128 + 16
POISON = 0x7FDE_7FAD  # a NaN as fp32, fp16 and bf16, and far out of range as an index


class Waves:
    """`active` marks the waves that are at the present instruction, and `lanes` those of their lanes that EXEC enables.

    Instructions compute for every wave and lane, and these two masks decide what is kept.
    """

    def __init__(self, memory: Memory, width: int, base: int, rows: Iterable[range]) -> None:
        """`base` is where the code object lies, and `rows` are the vector registers that the kernel may use."""
        self.memory, self.width, self.base = memory, width, base
        self.blocks, threads = memory.shape
        self.per_block = threads // width
        self.count = self.blocks * self.per_block
        self.shape = (self.count, width)
        self.vector: Value = np.empty((_VECTOR_ROWS, *self.shape), np.uint32)
        for used in rows:
            self.vector[used.start : used.stop] = POISON
        self.scalar: Value = np.full((_SCALAR_ROWS, self.count, 1), POISON, np.uint32)
        self.scalar[NULL : NULL + 1] = 0
        self.scc: Value = np.zeros((self.count, 1), bool)
        self.lane_numbers: Value = np.arange(width, dtype=np.uint32)
        self.site = 0  # the address of the present instruction
        self.changes = 0  # how often memory may have changed
        self.clock = 0
        self.checks_waits = os.environ.get("RAWCONV_CPU_WAITS") != "0"
        self.copies: list[Any] = []  # the loads to LDS that are in flight
        self.issued: Value = np.zeros((self.count, 1), np.int64)  # vector memory operations, if there are such loads
        self.active: Value = None
        self.lanes: Value = None
        self.all_active = self.all_lanes = self.any_lane = False

    def activate(self, active: Value) -> None:
        if active is not self.active:
            self.active = active
            self.all_active = bool(active.all())
            self.follow_exec()

    def follow_exec(self) -> None:
        self.enable(self.read_mask(EXEC) & self.active)

    def enable(self, lanes: Value) -> None:
        self.lanes = lanes
        enabled = int(np.count_nonzero(lanes))
        self.all_lanes, self.any_lane = enabled == lanes.size, enabled > 0

    def grouped_by(self, values: Value) -> Iterator[int]:
        """Each value that an active wave has, with only the waves that have it active meanwhile."""
        active = self.active
        values = np.broadcast_to(values, active.shape).copy()
        distinct = np.unique(values[active]).tolist()
        for value in distinct:
            self.activate(active & (values == value) if len(distinct) > 1 else active)
            yield value
        self.activate(active)

    def write_vector(self, row: int | slice, values: Value) -> None:
        if self.all_lanes:
            self.vector[row] = values
        else:
            np.copyto(self.vector[row], values, where=self.lanes)

    def write_scalar(self, register: int, values: Value) -> None:
        if register != NULL:
            if self.all_active:
                self.scalar[register] = values
            else:
                np.copyto(self.scalar[register], values, where=self.active)
            if register >= EXEC:
                self.follow_exec()

    def write_scalars(self, first: int, values: Value) -> None:
        """`values` is [register, wave, 1]."""
        if first != NULL:
            np.copyto(self.scalar[first : first + len(values)], values, where=self.all_active or self.active)
            if first + len(values) > EXEC:
                self.follow_exec()

    def write_scc(self, values: Value) -> None:
        np.copyto(self.scc, values, where=self.all_active or self.active)

    def read_mask(self, register: int) -> Value:
        """The bits of one or two scalar registers, a lane each."""
        words = np.ascontiguousarray(self.scalar[register : register + self.width // 32, :, 0].T)
        return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)

    def write_mask(self, register: int, bits: Value) -> None:
        """Disabled lanes get 0."""
        self.write_scalars(register, pack_mask(bits & self.lanes))

    def has_any_bit(self, register: int) -> Value:
        low = self.scalar[register]
        return (low if self.width == 32 else low | self.scalar[register + 1]) != 0

    def fault(self, what: str, lanes: Value = None, *, kind: str = "fault", advice: str = "") -> Fault:
        """For the first of some lanes, or of the active waves."""
        wave, lane = np.argwhere(self.active if lanes is None else lanes)[0].tolist()
        block, member = divmod(wave, self.per_block)
        return Fault(what, (block, member * self.width + lane), kind=kind, site=self.site, advice=advice)


Step = Callable[[Waves], None]
Reader = Callable[[Waves], Value]
Writer = Callable[[Waves, Value], None]


def pack_mask(bits: Value) -> Value:
    return np.packbits(bits, axis=1, bitorder="little").view(np.uint32).T[:, :, None]
