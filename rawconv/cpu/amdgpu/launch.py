"""A launch: what the runtime puts in the argument segment, and what the command processor puts in each wave."""

import functools
import math
import struct
from dataclasses import dataclass

import numpy as np

from rawconv.abi.signature import Dim3, Signature
from rawconv.cpu.amdgpu.decoding.instruction import EXEC, TTMP
from rawconv.cpu.amdgpu.instructions.memory import copies
from rawconv.cpu.amdgpu.instructions.memory.addressing import ADDS_LANE, SWIZZLED
from rawconv.cpu.amdgpu.program import Program
from rawconv.cpu.amdgpu.scheduler import Scheduler
from rawconv.cpu.amdgpu.waves import Waves, pack_mask
from rawconv.cpu.machine.blocks import Blocks, Grid, coordinate
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.grid import run_grid
from rawconv.cpu.machine.heap import Heap
from rawconv.cpu.machine.memory import WINDOWS
from rawconv.cpu.machine.values import U32, Value
from rawconv.drivers.backend import LaunchConfig
from rawconv.objects.formats.binary import align_up

PACKET = struct.Struct("<2H3H2x3I2I2Q16x")  # hsa_kernel_dispatch_packet_t

_KERNEL_DISPATCH = 2
_DYNAMIC_STACK = 1024  # HIP's default
_SEGMENT_SLACK = 256  # kernels load more of the segment than they use, and runtimes allocate it in large pools
_SCRATCH_DESCRIPTOR = sum(bit << 32 * word for word, bit in (SWIZZLED, ADDS_LANE))
_SERVICES = {  # of the runtime, by the hidden argument that is null here
    "hidden_hostcall_buffer": "printf or a failed assert",
    "hidden_printf_buffer": "printf",
    "hidden_heap_v1": "malloc",
    "hidden_multigrid_sync_arg": "a grid-wide barrier",
}
_NEAR_NULL = 1 << 20


@dataclass(frozen=True)
class Dispatch:
    """A kernel as its packet describes it."""

    program: Program
    base: int  # of the code object
    packet: int  # its address
    arguments: int  # the segment's address
    segment: bytes
    items: Dim3  # the grid in work-items, which need not fill the last workgroups
    lds_size: int
    scratch_size: int


def _hidden_arguments(config: LaunchConfig) -> dict[str, int]:
    by_axis = {"block_count": config.grid, "group_size": config.block}
    return {
        **{
            f"hidden_{name}_{axis}": size
            for name, sizes in by_axis.items()
            for axis, size in zip("xyz", sizes, strict=True)
        },
        "hidden_grid_dims": 3,
        "hidden_dynamic_lds_size": config.shared,
        "hidden_shared_base": WINDOWS["shared"] >> 32,
        "hidden_private_base": WINDOWS["local"] >> 32,
    }


def _segment(signature: Signature, config: LaunchConfig, arguments: bytes) -> bytes:
    size = max(len(arguments), signature.segment_size or 0) + _SEGMENT_SLACK
    segment, values = bytearray(arguments.ljust(size, b"\0")), _hidden_arguments(config)
    for param in signature.params:
        if param.hidden and param.offset is not None:
            value = values.get(param.kind or "", 0) % (1 << 8 * param.size)
            segment[param.offset : param.offset + param.size] = value.to_bytes(param.size, "little")
    return bytes(segment)


def run_kernel(
    heap: Heap, program: Program, base: int, signature: Signature, config: LaunchConfig, arguments: bytes
) -> None:
    descriptor, segment = program.descriptor, _segment(signature, config, arguments)
    x, y, z = (blocks * threads for blocks, threads in zip(config.grid, config.block, strict=True))
    lds_size = descriptor.lds_size + config.shared
    scratch_size = descriptor.scratch_size + _DYNAMIC_STACK * descriptor.has_dynamic_stack
    memory = heap.allocate(PACKET.size + len(segment), "the dispatch packet and the arguments")
    try:
        at = memory.start + PACKET.size
        packet = PACKET.pack(_KERNEL_DISPATCH, 3, *config.block, x, y, z, scratch_size, lds_size, 0, at)
        memory.data[0] = np.frombuffer(packet + segment, np.uint8)
        dispatch = Dispatch(program, base, memory.start, at, segment, (x, y, z), lds_size, scratch_size)
        run_dispatch(heap, dispatch, signature, config)
    finally:
        heap.free(memory.start)


def run_dispatch(heap: Heap, dispatch: Dispatch, signature: Signature, config: LaunchConfig) -> None:
    program = dispatch.program
    grid = Grid(
        signature,
        config,
        dispatch.segment,
        heap,
        shared_bytes=dispatch.lds_size,
        local_bytes=align_up(dispatch.scratch_size, 4),
        describe=program.describe,
        warp=program.width,
        lockstep=True,
        may_run_again=True,  # spills of dead lanes are reloaded and the LDS is read ahead, with no effect on results
        register_bytes=4 * sum(map(len, program.vector_rows)),
    )
    run_grid(grid, functools.partial(_run_batch, dispatch))


def _run_batch(dispatch: Dispatch, blocks: Blocks) -> None:
    program = dispatch.program
    waves = Waves(blocks.memory, program.width, dispatch.base, program.vector_rows)
    blocks.memory.checker.copier = copies.AGENT
    numbers = np.repeat(blocks.numbers, waves.per_block)[:, None]
    group_ids = [coordinate(numbers, blocks.grid.config.grid, axis) for axis in range(3)]
    _set_scalars(dispatch, waves, group_ids)
    _set_work_items(dispatch, waves, group_ids, blocks.grid.config.block)
    try:
        with np.errstate(all="ignore"):
            Scheduler(program, waves, blocks).run()
    except Fault as fault:
        services = [_SERVICES[param.kind] for param in blocks.grid.signature.params if param.kind in _SERVICES]
        if services and fault.address is not None and fault.address < _NEAR_NULL:
            fault.advice = f"The kernel may have reached {', or '.join(services)}, which the CPU device cannot serve."
        raise


def _user_registers(dispatch: Dispatch) -> Value:
    descriptor = dispatch.program.descriptor
    offered = (  # in the order of the bits that ask for them: a length in registers, and a value
        (4, _SCRATCH_DESCRIPTOR),
        (2, dispatch.packet),
        (2, 0),  # the queue
        (2, dispatch.arguments),
        (2, 0),  # the dispatch's number
        (2, 0),  # flat scratch
        (1, dispatch.scratch_size),
    )
    asked = (
        value.to_bytes(4 * length, "little")
        for bit, (length, value) in enumerate(offered)
        if descriptor.properties >> bit & 1
    )
    words = descriptor.preloaded_words
    preloaded = dispatch.segment[4 * words.start : 4 * words.stop].ljust(4 * len(words), b"\0")
    return np.frombuffer(b"".join(asked) + preloaded, U32)


def _set_scalars(dispatch: Dispatch, waves: Waves, group_ids: list[Value]) -> None:
    resources, user = dispatch.program.descriptor.resources_2, _user_registers(dispatch)[:TTMP]
    waves.scalar[: len(user)] = user[:, None, None]
    member = np.arange(waves.count)[:, None] % waves.per_block
    group_info = (member == 0) << 31 | member << 20 | waves.per_block
    by_bit = {7: group_ids[0], 8: group_ids[1], 9: group_ids[2], 10: group_info, 0: 0}  # the last is the scratch offset
    asked = (value for bit, value in by_bit.items() if resources >> bit & 1)
    for number, value in enumerate(asked, resources >> 1 & 31):
        waves.scalar[number] = value
    x, y, z = group_ids
    if dispatch.program.chip.generation >= 12:
        temporaries = {7: z << 16 | y, 8: member << 25, 9: x}
    else:
        temporaries = {8: x, 9: y, 10: z, 11: member}
    for number, value in temporaries.items():
        waves.scalar[TTMP + number] = value


def _set_work_items(dispatch: Dispatch, waves: Waves, group_ids: list[Value], block: Dim3) -> None:
    sizes = zip(block, dispatch.items, group_ids, strict=True)
    x, y, z = (np.minimum(size, total - ids * size) for size, total, ids in sizes)
    item = np.arange(math.prod(waves.shape)).reshape(waves.shape) % (waves.per_block * waves.width)
    item_ids = (item % x, item // x % y, item // (x * y))[: 1 + (dispatch.program.descriptor.resources_2 >> 11 & 3)]
    if dispatch.program.chip.cdna == 1:
        waves.vector[: len(item_ids)] = item_ids
    else:
        waves.vector[0] = sum(ids << 10 * axis for axis, ids in enumerate(item_ids))
    exists = item < x * y * z
    waves.scalar[EXEC : EXEC + 2] = 0
    waves.scalar[EXEC : EXEC + waves.width // 32] = pack_mask(exists)
    waves.activate(exists.any(axis=1, keepdims=True))
