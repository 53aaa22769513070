"""A problem made ready to run."""

import contextlib
import copy
from collections.abc import Hashable, Sequence
from typing import Any

from rawconv.abi.signature import Param
from rawconv.abi.types import Pointer, Scalar
from rawconv.errors import ArgumentError
from rawconv.kernels.family import Config
from rawconv.numerics.order import Order
from rawconv.numerics.types import TYPES
from rawconv.ops import strides
from rawconv.ops.executable import Executable, matching_executable
from rawconv.ops.running.frameworks import OURS, framework_of
from rawconv.ops.running.runner import Runner
from rawconv.ops.running.scratch import Scratch
from rawconv.problems.base import Problem
from rawconv.problems.operands import Operand
from rawconv.runtime.array import DeviceArray, as_device_array
from rawconv.runtime.device import Device
from rawconv.runtime.interop import foreign
from rawconv.runtime.pointers import ptr
from rawconv.runtime.streams import stream_handle

_POINTER_SIZE = 8


class Plan:
    """`plan(x, w, y, stream=None)`, with `bias=`, `scale=` and `residual=` if the problem has them.

    A call neither allocates nor waits. A plan owns its workspace, so it serves one stream at a time. A graph
    that captures it gets a workspace of its own.
    """

    def __init__(self, executable: Executable) -> None:
        self.problem, self.device = executable.problem, executable.device
        self.config, self.algorithm = executable.choice.config, executable.choice.algorithm
        self._choice = executable.choice
        self.kernel = self.name = executable.program.kernel
        self.workspace_size = executable.program.workspace_size
        self.stream: Any = None
        self._tensors = self.problem.operands
        self._accepted: dict[str, Hashable] = {}  # the shape, strides, type and device that each last passed with
        self._scratch = Scratch(self.device)
        if self.workspace_size:
            self._scratch.workspace = self.device.zeros(self.workspace_size, "uint8")
        if executable.program.counters_size:
            self._scratch.counters = self.device.zeros(executable.program.counters_size, "uint8")
        self._runner = Runner(executable, self._scratch)

    @property
    def params(self) -> tuple[Param, ...]:
        pointers = [
            Pointer(Scalar(TYPES[tensor.dtype].numpy, TYPES[tensor.dtype].size), const=tensor.role != "output")
            for tensor in self._tensors
        ]
        return tuple(
            Param(index * _POINTER_SIZE, _POINTER_SIZE, pointers[index], "prototype", tensor.name, _POINTER_SIZE)
            for index, tensor in enumerate(self._tensors)
        )

    @property
    def order(self) -> Order | None:
        """How its kernel adds up an output's products; None if it does not say."""
        return self._choice.order(self.device.info)

    @property
    def workspace(self) -> DeviceArray | None:
        return self._scratch.workspace

    def on(self, stream: Any) -> "Plan":
        """The same plan, workspace included, with another default stream."""
        moved = copy.copy(self)
        moved.stream = stream
        return moved

    def __copy__(self) -> "Plan":
        twin = object.__new__(Plan)
        twin.__dict__.update(self.__dict__)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.problem, self.device, self.config)

    def __repr__(self) -> str:
        return f"<Plan {self.problem.label} on {self.device}: {self.kernel}>"

    def __call__(
        self,
        x: Any,
        w: Any,
        y: Any,
        *more: Any,
        stream: Any = None,
        bias: Any = None,
        scale: Any = None,
        residual: Any = None,
    ) -> None:
        values = {"x": x, "w": w, "y": y, "bias": bias, "scale": scale, "residual": residual, "stream": stream}
        if more:
            self._take_positional(more, values)
        addresses = tuple([self._address(tensor, values.pop(tensor.name)) for tensor in self._tensors])
        stream = values.pop("stream")
        for name, value in values.items():
            if value is not None:
                field = "scaled" if name == "scale" else name
                raise ArgumentError(f"{self.name}: got a {name}, but the problem was not planned with {field}=True")
        owners = [
            (framework, array) for array in (x, w, y) if (framework := framework_of(array)) and framework is not OURS
        ]
        stream = self.stream if stream is None else stream
        if stream is None and owners:
            stream = owners[0][0].current_stream(owners[0][1])
        handle = stream_handle(stream, self.device)
        self._runner.run(addresses, handle, OURS)
        if handle in self.device.captures:
            self.device.captures[handle].append(
                (self, x, w, y, more, bias, scale, residual)
            )  # the graph keeps them alive
        elif any(framework.must_wait for framework, _ in owners):
            self.device.backend.synchronize_stream(handle)

    def _take_positional(self, more: Sequence[Any], values: dict[str, Any]) -> None:
        """After y come the rest of `params`, then the stream."""
        names = [tensor.name for tensor in self._tensors[3:] if values[tensor.name] is None]
        names += ["stream"] if values["stream"] is None else []
        if len(more) > len(names):
            wanted = ", ".join(tensor.name for tensor in self._tensors)
            raise ArgumentError(f"{self.name} takes {wanted} and a stream, but got {3 + len(more)} arguments in a row")
        values.update(zip(names, more, strict=False))

    def _address(self, tensor: Operand, value: Any) -> int:
        key = None
        if (framework := framework_of(value)) is not None:
            with contextlib.suppress(ArgumentError):  # refused below, with the argument's name
                _, address, key = framework.read(value)
                if key == self._accepted.get(tensor.name):
                    return address
        waived = isinstance(value, ptr)
        if waived:
            value = value.target
            if isinstance(value, int):
                return value
        try:
            array = as_device_array(value, self.device)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}, argument {tensor.name}: {error}") from None
        if array.freed:
            raise self._refusal(tensor, "the array was freed")
        if not waived:
            if tensor.role == "output" and (found := foreign.describe(value)) and found.read_only:
                raise self._refusal(tensor, "got a read-only array")
            self._check(tensor, array)
            self._accepted[tensor.name] = key
        return array.address

    def _check(self, tensor: Operand, array: DeviceArray) -> None:
        if strides.short_type_name(array.dtype) != tensor.dtype:
            raise self._refusal(tensor, f"got {array.dtype}")
        if array.shape == tensor.shape and array.contiguous:
            return
        if getattr(self.problem, "layout", None) == "nhwc" and array.ndim == len(tensor.shape) > 2:
            moved = array.transpose(0, *range(2, array.ndim), 1)  # a channels-last tensor is N,C,H,W by its shape
            if moved.shape == tensor.shape and moved.contiguous:
                return
        if array.shape != tensor.shape:
            raise self._refusal(tensor, f"got shape {array.shape}")
        raise self._refusal(tensor, f"got a view with strides {array.strides}. Make it contiguous, or use rawconv.conv")

    def _refusal(self, tensor: Operand, cause: str) -> ArgumentError:
        expected = f"a dense {TYPES[tensor.dtype].numpy} array of shape {tensor.shape} on {self.device}"
        return ArgumentError(f"{self.name}, argument {tensor.name}: expected {expected}; {cause}")


def restore(problem: Problem, device: Device, config: Config) -> Plan:
    """A pickled plan, in another process."""
    return Plan(matching_executable(problem, device, None, config))
