"""From a traced launch to a case that runs in another process."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rawconv.abi.types import Opaque, Pointer, Scalar, Type, Vector
from rawconv.drivers.backend import LaunchConfig
from rawconv.errors import LoadError
from rawconv.numerics import dtypes
from rawconv.objects.image import CodeObject
from rawconv.objects.symbols import symbols_of
from rawconv.text import shortened
from rawconv.tracing import words
from rawconv.tracing.record import TracedLaunch
from rawconv.tracing.words import Word
from rawconv.verify.case import ALIGNMENT, POINTER_SIZE, Address, Buffer, Case, Code, Region, Step, View, reach
from rawconv.verify.case.reach import Piece, Reach

_BYTES = np.dtype(np.uint8)


class Snapshot(NamedTuple):
    case: Case
    memory: Reach
    pieces: list[Piece]  # one a region

    def finished(self) -> Case:
        return dataclasses.replace(self.case, results=tuple(map(self.memory.read, self.pieces)))


def take(launch: TracedLaunch, code: CodeObject, limit: int) -> Snapshot:
    """The launch's stream must be idle."""
    function = launch.of.function
    memory = Reach(function.backend, launch.stream, limit)
    missing = _add_variables(launch, code, memory)
    pointers = []
    for word in words.of(launch):
        is_pointer = isinstance(word.type, Pointer)
        if reach.may_be_address(word.value, is_typed=is_pointer) and memory.follow(word.value, word.title):
            pointers.append(word)
        elif is_pointer and reach.may_be_address(word.value, is_typed=True):
            missing.append(f"{word.title} is {word.value:#x}, which is not in device memory")
        elif not is_pointer and word.value in function.handles:
            missing.append(f"{word.title} may be a {function.handles[word.value]} object, which is not saved")
    contents = memory.read_all()
    pieces = [piece for piece, _ in contents]
    regions = tuple(
        Region(data, piece.start % ALIGNMENT, (0, piece.variable) if piece.variable else None, piece.start)
        for piece, data in contents
    )
    placed = [(word, number) for word in pointers if (number := _holder(pieces, word.value)) is not None]
    addresses = tuple(Address(word.param, word.at, n, word.value - pieces[n].start) for word, n in placed)
    values = [bytearray(value) for value in launch.values]
    for address in addresses:
        values[address.param][address.at : address.at + POINTER_SIZE] = bytes(POINTER_SIZE)
    extras = launch.extras
    config = LaunchConfig(launch.grid, launch.block, launch.shared, extras.cluster, extras.cooperative, extras.overlap)
    case = Case(
        name=shortened(launch.kernel),
        device=function.backend.info.name,
        codes=(Code(code.origin, tuple(image.data for image in code.images)),),
        steps=(Step(0, launch.name, config, tuple(map(bytes, values)), addresses),),
        regions=regions,
        buffers=tuple(buffer for n, piece in enumerate(pieces) for buffer in _buffers(n, piece, placed)),
        missing=(*missing, *memory.missing),
        target=function.backend.info.target,
    )
    return Snapshot(case, memory, pieces)


def _add_variables(launch: TracedLaunch, code: CodeObject, memory: Reach) -> list[str]:
    names = list({variable.name: None for image in code.images for variable in symbols_of(image).variables})
    find = launch.of.function.variable
    if find is None:
        return [f"the variables of its library ({', '.join(names[:3])}) are not saved"] if names else []
    for name in names:
        with contextlib.suppress(LoadError):  # the driver drops those that nothing uses
            address, size = find(name)
            if size:
                memory.add_variable(name, address, size)
    return []


def _holder(pieces: list[Piece], address: int) -> int | None:
    inside = [number for number, piece in enumerate(pieces) if piece.start <= address < piece.end]
    return next(iter(inside or [number for number, piece in enumerate(pieces) if address == piece.end]), None)


def _buffers(number: int, piece: Piece, placed: list[tuple[Word, int]]) -> Iterator[Buffer]:
    """No extent is known but the allocation's, so each pointer's buffer runs up to the next pointer."""
    starts: dict[int, Word | None] = {0: None}
    for word, region in reversed(placed):
        if region == number and word.value < piece.end:
            starts[word.value - piece.start] = word
    for start, end in itertools.pairwise([*sorted(starts), piece.size]):
        owner = starts[start]
        dtype = _element(owner.type) if owner else _BYTES
        if (end - start) % dtype.itemsize or (piece.start + start) % dtype.itemsize:
            dtype = _BYTES
        view = View(number, start, ((end - start) // dtype.itemsize,), (dtype.itemsize,), dtype)
        if owner:
            yield Buffer(owner.name, view, owner.position)
        else:
            yield Buffer(piece.variable or f"memory at {piece.start:#x}", view)


def _element(kind: Type) -> np.dtype[Any]:
    pointee = kind.pointee if isinstance(kind, Pointer) else Opaque(0)
    pointee = pointee.element if isinstance(pointee, Vector) else pointee
    return dtypes.resolve(pointee.dtype) if isinstance(pointee, Scalar) and pointee.dtype != "bool" else _BYTES
