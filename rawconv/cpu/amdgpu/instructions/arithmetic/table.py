"""The tables that arithmetic instructions are entered in, and the evaluation of an entry."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rawconv.cpu.amdgpu.waves import Reader
from rawconv.cpu.machine.values import Value

Function = Callable[..., Value]


class Operation(NamedTuple):
    function: Function
    result: str
    sources: tuple[str, ...]

    def source_types(self, count: int) -> tuple[str, ...]:
        """The last type stands for all further sources."""
        return (*self.sources, *self.sources[-1:] * count)[:count]


class Table(dict[str, Operation]):
    def define(self, names: str, types: str, function: Function, signature: str = "T = T") -> None:
        """Enter each name for each type. `{}` in a name and `T` in the signature stand for the type."""
        for type_name in types.split():
            result, _, *sources = signature.replace("T", type_name).split()
            for name in names.split():
                self[name.format(type_name)] = Operation(function, result, tuple(sources))


def applied(function: Function, readers: Sequence[Reader]) -> Reader:
    """Spelled out for the usual numbers of sources, since this runs for nearly every instruction."""
    match readers:
        case [a]:
            return lambda waves: function(a(waves))
        case [a, b]:
            return lambda waves: function(a(waves), b(waves))
        case [a, b, c]:
            return lambda waves: function(a(waves), b(waves), c(waves))
    return lambda waves: function(*[read(waves) for read in readers])
