"""A call of an operation with everything worked out but the addresses, so that repeating it costs little."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rawconv.errors import ArgumentError
from rawconv.kernels.family import Buffers
from rawconv.ops.executable import Executable
from rawconv.ops.running.binding import Bindings
from rawconv.ops.running.frameworks import Framework
from rawconv.ops.running.runner import Runner
from rawconv.ops.strides import Layout, dense_strides
from rawconv.problems.base import Problem
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device

INPUTS = ("x", "w", "bias", "scale", "residual")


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
        self._runner = Runner(executable)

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
        kept = self._runner.run(addresses, stream, framework)
        if kept is not None:
            kept.append(self if framework.pool_knows_graph(device, stream) else (self, held, result))
        if self._copy_out is not None and out is not None:
            self._copy_out.run((y, out), stream)
        return result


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
