"""A launch as a plain record."""

import math
from collections.abc import Sequence
from typing import Any

from rawconv.abi.signature import Dim3, Param, Signature
from rawconv.abi.spelling import spell
from rawconv.objects import bytemap
from rawconv.objects.explain import values as argument_values
from rawconv.tracing.function import Extras, Function, Values
from rawconv.tracing.listing import Format


class TracedKernel:
    """A kernel as one tracer sees it, with whatever types that tracer was given."""

    def __init__(self, function: Function, signature: Signature) -> None:
        self.function, self.signature = function, signature
        self.format = Format(function.device, signature)


class TracedLaunch:
    """One launch, as `rc.trace` lists it. It holds the arguments' bytes, and keeps no array alive."""

    __slots__ = ("capture", "extras", "number", "of", "problems", "shape", "source", "stream", "values", "warnings")

    def __init__(
        self,
        number: int,
        of: TracedKernel,
        shape: Sequence[int],
        stream: int,
        values: Values,
        extras: Extras,
        source: str | None,
    ) -> None:
        self.number, self.of, self.shape, self.stream = number, of, shape, stream
        self.values, self.extras = values, extras
        self.source = source  # "train.py:12", the Python line that caused it
        self.problems: tuple[str, ...] = ()
        self.warnings: tuple[str, ...] = ()
        self.capture: str | None = None  # the file that it was saved to

    @property
    def name(self) -> str:
        """The symbol."""
        return self.of.function.name

    @property
    def kernel(self) -> str:
        """The demangled name, without the parameters."""
        return self.of.function.short_name

    @property
    def signature(self) -> Signature:
        return self.of.signature

    @property
    def device(self) -> str:
        return self.of.function.device

    @property
    def grid(self) -> Dim3:
        return self.shape[0], self.shape[1], self.shape[2]

    @property
    def block(self) -> Dim3:
        return self.shape[3], self.shape[4], self.shape[5]

    @property
    def shared(self) -> int:
        return self.shape[6]

    @property
    def cluster(self) -> Dim3 | None:
        return self.extras.cluster

    @property
    def graph(self) -> int | None:
        """The number of the graph that it ran in."""
        return self.extras.graph

    @property
    def data(self) -> bytes:
        """The packed arguments, with zeros between them."""
        packed = bytearray(self.signature.size or 0)
        for param, value in zip(self.signature.explicit, self.values, strict=True):
            start = param.offset or 0
            packed[start : start + param.size] = value
        return bytes(packed[: self.extras.buffer_size])

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, or as "#1": numbers, lists and dicts of fields, and bytes where the type is unknown."""
        return {label: argument_values.decode(param.type, value) for label, param, value in self._labelled()}

    def _labelled(self) -> list[tuple[str, Param, bytes]]:
        """Each parameter but the pads, with its label and its bytes."""
        pairs = zip(bytemap.labels(self.signature), self.signature.params, strict=True)
        explicit = [(label, param) for label, param in pairs if not param.hidden]
        return [(*pair, value) for pair, value in zip(explicit, self.values, strict=True) if not pair[1].is_pad]

    def to_json(self) -> dict[str, Any]:
        arguments = [
            {"name": label, "type": spell(param.type), "value": _plain(argument_values.decode(param.type, value))}
            for label, param, value in self._labelled()
        ]
        listed = ("number", "device", "kernel", "name", "grid", "block", "shared", "cluster", "stream", "graph")
        return {
            **{key: getattr(self, key) for key in listed},
            "cooperative": self.extras.cooperative,
            "source": self.source,
            "arguments": arguments,
            "data": self.data.hex(),
            "problems": self.problems,
            "warnings": self.warnings,
        }

    def __str__(self) -> str:
        line = self.of.format.line(self.shape, self.stream, self.values, self.extras)
        return f"#{self.number} {line} at {self.source}" if self.source else f"#{self.number} {line}"

    __repr__ = __str__


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_plain(member) for member in value]
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value.hex() if isinstance(value, bytes) else value
