"""The registers of many waves. A vector register is an array [wave, lane] and a scalar one [wave, 1]."""

import numpy as np

VCC, M0, NULL, EXEC = 106, 124, 125, 126
FIRST_ACCUMULATOR = 256
POISON = 0x7FDE_7FAD  # a NaN as fp32, fp16 and bf16, and far out of range as an index


class Waves:
    """`active` marks the waves that are at the present instruction, and `lanes` those of their lanes that EXEC enables.

    Instructions compute for every wave and lane, and these two masks decide what is kept.
    """

    def __init__(self, count, width, memory, lds, scratch):
        self.count, self.width = count, width
        self.shape = (count, width)
        self.memory, self.lds, self.scratch = memory, lds, scratch
        self.vector = np.full((2 * FIRST_ACCUMULATOR, count, width), POISON, np.uint32)
        self.scalar = np.full((128, count, 1), POISON, np.uint32)
        self.scc = np.zeros((count, 1), bool)
        self.lane_numbers = np.arange(width, dtype=np.uint32)
        self.active = None

    def activate(self, active):
        if active is not self.active:
            self.active = active
            self.all_active = bool(active.all())
            self._exec_changed()

    def _exec_changed(self):
        self.lanes = self.read_mask(EXEC) & self.active
        self.all_lanes = bool(self.lanes.all())
        self._enabled = None

    @property
    def enabled(self):
        """`lanes` as indices into a flattened vector register."""
        if self._enabled is None:
            self._enabled = np.flatnonzero(self.lanes)
        return self._enabled

    def select(self, values):
        """The values of the enabled lanes, in one row."""
        if values.shape != self.shape:
            values = np.broadcast_to(values, self.shape)
        return values.reshape(-1) if self.all_lanes else values.reshape(-1)[self.enabled]

    def write_vector(self, register, values):
        if self.all_lanes:
            self.vector[register] = values
        else:
            np.copyto(self.vector[register], values, where=self.lanes)

    def write_scalars(self, first, values):
        """`values` is [register, wave, 1]."""
        if first == NULL:
            return
        end = first + len(values)
        if self.all_active:
            self.scalar[first:end] = values
        else:
            np.copyto(self.scalar[first:end], values, where=self.active)
        if end > EXEC:
            self._exec_changed()

    def write_scc(self, values):
        np.copyto(self.scc, values, where=self.active)

    def read_mask(self, register):
        """The bits of one or two scalar registers, a lane each."""
        words = np.ascontiguousarray(self.scalar[register : register + self.width // 32, :, 0].T)
        return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)

    def write_mask(self, register, bits):
        """Disabled lanes get 0."""
        self.write_scalars(register, pack_mask(bits & self.lanes))

    def read_rows(self, first, count):
        """`count` vector registers as bytes: a row for each enabled lane."""
        registers = self.vector[first : first + count].reshape(count, -1)
        return np.ascontiguousarray((registers if self.all_lanes else registers[:, self.enabled]).T).view(np.uint8)

    def write_rows(self, first, rows):
        """The reverse of `read_rows`."""
        words = rows.view(np.uint32).T
        registers = self.vector[first : first + len(words)].reshape(len(words), -1)
        registers[:, slice(None) if self.all_lanes else self.enabled] = words


def pack_mask(bits):
    return np.packbits(bits, axis=1, bitorder="little").view(np.uint32).T[:, :, None]
