"""Runs one HSA dispatch packet: sets up each wave as the command processor would, and schedules them."""

import collections
import ctypes
import math
import struct
from typing import NamedTuple

import numpy as np

from tests.amd.isa.errors import Fault
from tests.amd.isa.loader import LoadedObject, program_of
from tests.amd.isa.memory import GlobalMemory, Lds, Partitioned
from tests.amd.isa.waves import EXEC, Waves, pack_mask

LANES_AT_ONCE = 1 << 14
_PRELOAD_PROLOGUE = 256  # bytes of code that firmware which preloads arguments skips


class Packet(NamedTuple):
    """hsa_kernel_dispatch_packet_t. The grid counts work-items."""

    block: tuple[int, int, int]
    grid: tuple[int, int, int]
    scratch_size: int
    lds_size: int
    descriptor: int
    arguments: int

    _LAYOUT = "<4x3H2x3I2I2Q16x"
    SIZE = struct.calcsize(_LAYOUT)

    @classmethod
    def read(cls, address):
        fields = struct.unpack(cls._LAYOUT, ctypes.string_at(address, cls.SIZE))
        return cls(fields[:3], fields[3:6], *fields[6:])

    def pack(self):
        return struct.pack(self._LAYOUT, *self.block, *self.grid, *self[2:])


class Descriptor:
    """The 64 bytes at a kernel's `.kd` symbol."""

    def __init__(self, address):
        fields = struct.unpack("<2I8xq28xI2H4x", ctypes.string_at(address, 64))
        self.lds_size, self.scratch_size, entry_offset, resources, self.properties, preload = fields
        self.width = 32 if self.properties >> 10 & 1 else 64
        self.user_registers = resources >> 1 & 31
        self.group_id_axes = [axis for axis in range(3) if resources >> 7 + axis & 1]
        self.item_id_axes = 1 + (resources >> 11 & 3)
        self.preload_count, self.preload_offset = preload & 127, preload >> 7
        self.entry = address + entry_offset + _PRELOAD_PROLOGUE * bool(self.preload_count)

    def user_values(self, packet, packet_address):
        """What the first scalar registers start with."""
        offered = (  # in the order of the bits that ask for them: a length in registers, and a value
            (4, 0),  # the scratch buffer's descriptor
            (2, packet_address),
            (2, 0),  # the queue
            (2, packet.arguments),
            (2, 0),  # the dispatch's number
            (2, 0),  # flat scratch
            (1, packet.scratch_size),
        )
        asked = b"".join(
            value.to_bytes(4 * length, "little")
            for bit, (length, value) in enumerate(offered)
            if self.properties >> bit & 1
        )
        preloaded = ctypes.string_at(packet.arguments + 4 * self.preload_offset, 4 * self.preload_count)
        return np.frombuffer(asked + preloaded, np.uint32)


class Machine:
    """A GPU's memory and loaded code. `profile` counts each instruction that a wave executed, when it is a Counter."""

    def __init__(self, capacity=4 << 30, instruction_limit=20_000_000):
        self.memory = GlobalMemory(capacity)
        self.objects = {}
        self.instruction_limit = instruction_limit
        self.executed = collections.defaultdict(set)  # for each image, the addresses of the instructions reached
        self.profile = None

    def load(self, image):
        loaded = LoadedObject(image, self.memory)
        self.objects[loaded.base] = loaded
        return loaded

    def unload(self, base):
        del self.objects[base]
        self.memory.free(base)

    def dispatch(self, packet):
        loaded = next((it for it in list(self.objects.values()) if it.holds(packet.descriptor)), None)
        if loaded is None:
            raise Fault("a kernel was started after its code object was unloaded")
        descriptor = Descriptor(packet.descriptor)
        counts = [-(-items // size) for items, size in zip(packet.grid, packet.block, strict=True)]
        groups_at_once = max(1, LANES_AT_ONCE // max(math.prod(packet.block), descriptor.width))
        visible_packet = self.memory.allocate(Packet.SIZE)
        ctypes.memmove(visible_packet.start, packet.pack(), Packet.SIZE)
        try:
            for first in range(0, math.prod(counts), groups_at_once):
                numbers = np.arange(first, min(first + groups_at_once, math.prod(counts)))
                group_ids = np.unravel_index(numbers, counts, order="F")
                waves = self._start_waves(loaded.target, descriptor, packet, visible_packet.start, group_ids)
                with np.errstate(all="ignore"):
                    self._run(loaded, descriptor.entry - loaded.base, waves)
        except Fault as fault:
            raise Fault(f"{loaded.name_at(packet.descriptor).removesuffix('.kd')}: {fault}") from None
        finally:
            self.memory.free(visible_packet.start)

    def _start_waves(self, target, descriptor, packet, packet_address, group_ids):
        width, groups, items = descriptor.width, len(group_ids[0]), math.prod(packet.block)
        per_group = -(-items // width)
        count = groups * per_group
        lds = Lds(groups, per_group, packet.lds_size)
        waves = Waves(count, width, self.memory, lds, Partitioned("scratch", count * width, packet.scratch_size))

        group_ids = [np.repeat(ids, per_group)[:, None] for ids in group_ids]
        user_values = descriptor.user_values(packet, packet_address)
        waves.scalar[: len(user_values)] = user_values[:, None, None]
        for number, axis in enumerate(descriptor.group_id_axes, descriptor.user_registers):
            waves.scalar[number] = group_ids[axis]

        # The last workgroup of a dimension is smaller where the grid is no multiple of the block.
        x, y, z = (
            np.minimum(size, total - ids * size)
            for size, total, ids in zip(packet.block, packet.grid, group_ids, strict=True)
        )
        item = np.tile(np.arange(per_group * width).reshape(per_group, width), (groups, 1))
        item_ids = (item % x, item // x % y, item // (x * y))[: descriptor.item_id_axes]
        if target == "gfx908":
            waves.vector[: len(item_ids)] = item_ids
        else:
            waves.vector[0] = sum(ids << 10 * axis for axis, ids in enumerate(item_ids))
        exists = item < x * y * z
        waves.scalar[EXEC : EXEC + width // 32] = pack_mask(exists)
        waves.activate(exists.any(axis=1, keepdims=True))
        return waves

    def _run(self, loaded, entry, waves):
        """The waves at the lowest address go first, so that those which parted meet again."""
        program = program_of(loaded.image)
        ready, at_barrier = {entry: waves.active}, {}
        budget, executed = self.instruction_limit, self.executed[loaded.image]
        while ready:
            start = min(ready)
            waves.activate(ready.pop(start))
            block = program.block(start)
            try:
                for address, step in block.steps:  # noqa: B007
                    step(waves)
                address = block.addresses[-1]
                successors = block.successors(waves, loaded.base)
            except Fault as fault:
                raise Fault(f"{fault}; at {address:#x}, `{program.lines[address].text}`") from None
            executed.update(block.addresses)
            self._count(program, block, waves)
            if (budget := budget - len(block.addresses)) < 0:
                raise Fault(f"still running after {self.instruction_limit} instructions, at {start:#x}")
            queue = at_barrier if block.ends_at_barrier else ready
            for successor, going in successors:
                queue[successor] = queue[successor] | going if successor in queue else going
            if not ready:
                waves.lds.barrier()
                ready, at_barrier = at_barrier, {}

    def _count(self, program, block, waves):
        if self.profile is not None:
            times = int(waves.active.sum())
            for name, count in collections.Counter(program.lines[at].name for at in block.addresses).items():
                self.profile[name] += count * times
