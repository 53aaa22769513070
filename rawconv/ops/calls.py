"""A call of an operation with everything worked out but the addresses, so that repeating it costs little."""

import operator
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rawconv.errors import ArgumentError
from rawconv.kernels.family import Buffers
from rawconv.ops.binding import Bindings
from rawconv.ops.executable import Executable
from rawconv.ops.frameworks import Framework
from rawconv.ops.plan import Workspaces
from rawconv.ops.strides import Layout, dense_strides
from rawconv.problems.base import Problem
from rawconv.runtime.array import DeviceArray, as_device_array
from rawconv.runtime.device import Device

INPUTS = ("x", "w", "bias", "scale", "residual")
_WORKSPACE_SHARE = 1 / 16  # of a device's memory, for all the workspaces that calls keep


@dataclass(frozen=True)
class Arrangement:
    """A problem, and how its kernels need each array to lie, in the caller's own order of axes."""

    problem: Problem
    inputs: Mapping[str, tuple[Layout, Layout]]  # as it is, and as needed
    y: Layout
    empty: bool = False  # there is no output, and `problem` stands in
    names: Mapping[str, str] = field(default_factory=lambda: {"y": "out"})  # the call's for the operands, if others


class _Copy(NamedTuple):
    slot: int
    target: Layout
    bindings: Bindings


def _copier(device: Device, source: Layout, target: Layout) -> Bindings:
    from rawconv.kernels.portable.copy import copy_program

    dtype = source.dtype
    program = copy_program(device, target.shape, source.strides, target.strides, dtype, target.dtype)
    return Bindings(lambda addresses: program.bind(Buffers(x=addresses[0], w=0, y=addresses[1])))


def _same_bytes(have: Layout, need: Layout) -> bool:
    axes = zip(need.shape, have.strides, need.strides, strict=True)
    return have.dtype == need.dtype and all(extent == 1 or first == second for extent, first, second in axes)


@dataclass
class _WorkspaceCache:
    """A workspace for each executable, stream and thread. The oldest go when they take too much memory."""

    entries: dict[tuple[Executable, int, int], Bindings] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def get(self, executable: Executable, stream: int) -> Bindings:
        key = (executable, stream, threading.get_ident())
        if (found := self.entries.get(key)) is not None:
            return found
        device = executable.device
        with self.lock:
            here = [other for other in self.entries if other[0].device is device]
            held = executable.program.workspace_size + sum(other[0].program.workspace_size for other in here)
            while here and held > _WORKSPACE_SHARE * device.info.memory:
                device.synchronize()
                held -= here[0][0].program.workspace_size
                del self.entries[here.pop(0)]
            workspaces = Workspaces(executable, lambda size: device.zeros(size, "uint8"))
            found = self.entries[key] = Bindings(workspaces.bind)
        return found


_workspaces = _WorkspaceCache()
_captured: set["Call"] = set()  # a graph may point into what these own, for as long as the process lives


class Call:
    def __init__(self, arrangement: Arrangement, executable: Executable, out: Layout | None) -> None:
        self.executable, self.device, self.y = executable, executable.device, arrangement.y
        self.constants: list[tuple[int, DeviceArray]] = []  # a bias or scale that came as one number, and its slot
        self._empty = arrangement.empty
        slots = [*INPUTS, "out"]
        names = [arrangement.names.get(operand.name, operand.name) for operand in arrangement.problem.operands]
        self._in_operand_order = operator.itemgetter(*map(slots.index, names))
        self._copies = [
            _Copy(INPUTS.index(name), need, _copier(self.device, have, need))
            for name, (have, need) in arrangement.inputs.items()
            if not (self._empty or _same_bytes(have, need))
        ]
        self._copy_out = None
        if out is not None and not self._empty:
            _check_out(out, self.y)
            if not _same_bytes(out, self.y):
                self._copy_out = _copier(self.device, self.y, out)
        self._alignment = executable.choice.candidate.alignment
        # With no workspace, one set of bindings serves every stream and thread.
        needs_workspace = executable.program.workspace_size > 0
        self._shared = None if needs_workspace else Bindings(Workspaces(executable, self.device.empty).bind)

    def run(self, framework: Framework, inputs: list[int], out: int | None, stream: int) -> Any:
        """Queue the work, given the addresses of INPUTS and `out`. Returns the new result if there is no `out`."""
        device, result, held = self.device, None, []
        if out is None or self._copy_out is not None:
            result, keeper, y = framework.empty(self.y, device)
            held.append(keeper)
        else:
            y = out
        if self._empty:
            return result
        for slot, constant in self.constants:
            inputs[slot] = constant.address
        for slot, target, copier in self._copies:
            temporary = framework.empty(target, device)
            held.append(temporary)
            copier.run((inputs[slot], temporary[2]), stream)
            inputs[slot] = temporary[2]

        addresses = self._in_operand_order((*inputs, y))
        capturing = stream != 0 and framework.capturing()
        if capturing:
            _captured.add(self)
        bindings = self._shared
        if bindings is None or (inputs[0] | inputs[1] | inputs[4] | y) % self._alignment:
            bindings = self._with_workspace(framework, stream, capturing)
        bindings.run(addresses, stream)
        if stream in device.captures:
            device.captures[stream].append((self, bindings, held, result))
        if self._copy_out is not None and out is not None:
            self._copy_out.run((y, out), stream)
        return result

    def _with_workspace(self, framework: Framework, stream: int, capturing: bool) -> Bindings:
        if not capturing:
            return _workspaces.get(self.executable, stream)

        def allocate_in_graph(size: int) -> DeviceArray:
            memory = as_device_array(framework.empty(Layout((size,), (1,), "int8"), self.device)[0])
            self.device.backend.fill(memory.address, 0, size, stream)
            return memory

        return Bindings(Workspaces(self.executable, allocate_in_graph).bind)


def _check_out(out: Layout, y: Layout) -> None:
    if (out.shape, out.dtype) != (y.shape, y.dtype):
        raise ArgumentError(f"out must be {y.dtype} of shape {y.shape}, got {out.dtype} of shape {out.shape}")
    span = 1
    for stride, extent in sorted((abs(stride), extent) for stride, extent in zip(out.strides, out.shape, strict=True)):
        if extent > 1 and stride < span:
            raise ArgumentError(f"out has strides {out.strides}, so some of its elements share their memory")
        span += stride * (extent - 1)


def dense(array: Layout, order: Sequence[int] | None = None) -> tuple[Layout, Layout]:
    return array, array._replace(strides=dense_strides(array.shape, order))
