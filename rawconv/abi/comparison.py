"""Where a caller's account of some bytes departs from the kernel's, field by field."""

import bisect
import itertools
import re
from collections.abc import Iterator

from rawconv.abi.spelling import spell
from rawconv.abi.types import Array, BitField, Field, Integer, Opaque, Pointer, Scalar, Struct, Type, Vector, members
from rawconv.text import counted

_PADDING_NAME = re.compile(r"_*(pad|padding|reserved|unused)_?\d*_*|_+p?\d*", re.IGNORECASE)
_ALSO_A_QUANTITY = re.compile(r"(?<![^.])(pad(ding)?_?\d*|_+\d+)(\[\d+\])*$", re.IGNORECASE)
_MOST_LEAVES = 1 << 16  # more than a parameter can hold; only a struct behind a pointer can have more


def is_padding_name(path: str) -> bool:
    """Whether the field, or one that holds it, is named as people name padding."""
    return any(map(_PADDING_NAME.fullmatch, re.findall(r"\w+", path)))


def is_filler(field: Field) -> bool:
    """Whether it is surely padding. Numbers called `pad` or `padding` may be a convolution's, `_0` a tuple's."""
    if not is_padding_name(field.name):
        return False
    element = field.type
    while isinstance(element, Array | Vector):
        element = element.element
    is_quantity = _ALSO_A_QUANTITY.search(field.name) and element.size >= 2 and isinstance(element, Scalar)
    return not is_quantity and not (isinstance(element, Pointer) and field.name.endswith("_p"))


def first_difference(given: Type, expected: Type, subject: str) -> str | None:
    return next(differences(given, expected, subject), None)


def differences(given: Type, expected: Type, subject: str) -> Iterator[str]:
    """Sentences about each place where the kernel would read other bits than were meant. Names may differ."""
    if isinstance(given, Struct) and isinstance(named := _with_names(expected), Struct):
        moved = list(_moved(given, named, subject, ""))
        if moved:
            yield from moved
            return
    ours = sorted(itertools.islice(_leaves(given, 0, ""), _MOST_LEAVES), key=lambda leaf: leaf.offset)
    end = ours[-1].offset if len(ours) == _MOST_LEAVES else expected.size
    ours = [leaf for leaf in ours if not is_filler(leaf)]
    starts = [leaf.offset for leaf in ours]
    reach = list(itertools.accumulate((leaf.offset + leaf.type.size for leaf in ours), max))
    theirs, is_clear = list(itertools.islice(_leaves(expected, 0, ""), _MOST_LEAVES)), True
    for wanted in theirs:
        if isinstance(wanted.type, Opaque) or wanted.offset >= end or is_filler(wanted):
            continue
        first, last = bisect.bisect(reach, wanted.offset), bisect.bisect_left(starts, wanted.offset + wanted.type.size)
        there = ours[first:last]
        if not any(_serves(leaf, wanted) for leaf in there) and (there or not is_padding_name(wanted.name)):
            is_clear, reads = False, f"the kernel reads {_described(wanted)}"
            yield f"{reads}, where {subject} has {_described(there[0]) if there else 'only padding'}"
    if is_clear and len(theirs) < _MOST_LEAVES:
        yield from _started_early(ours, theirs, subject)


def _started_early(ours: list[Field], theirs: list[Field], subject: str) -> Iterator[str]:
    """An array that starts in the kernel's padding and runs into a field. Its types all fit, and it is shifted."""
    starts = {leaf.offset for leaf in theirs}
    marked = [leaf for leaf in ours if leaf.name.endswith("[0]") or leaf.offset in starts]
    for first, second in itertools.pairwise(marked):
        is_one_array = first.name.endswith("[0]") and second.name.startswith(first.name.removesuffix("0]"))
        if is_one_array and first.offset not in starts and not any(8 * first.offset in leaf.bits for leaf in theirs):
            name = first.name.removesuffix("[0]").removeprefix(".")
            yield f"{name} starts at offset {first.offset} in {subject}, but the kernel reads from {second.offset}"


def _with_names(kind: Type) -> Type:
    if not isinstance(kind, Vector):
        return kind
    fields = [Field(name, offset, member) for name, (_, offset, member) in zip("xyzw", members(kind), strict=False)]
    return Struct(spell(kind), tuple(fields), kind.size, 1)


def _described(leaf: Field) -> str:
    return f"{spell(leaf.type)} {leaf.name.removeprefix('.')} at offset {leaf.offset}".replace("  ", " ")


def _moved(given: Struct, expected: Struct, subject: str, path: str, at: int = 0) -> Iterator[str]:
    """The fields that both sides name, and place differently."""
    theirs = {field.name: field for field in expected.fields if not is_filler(field)}
    for field in given.fields:
        if (other := theirs.get(field.name)) is None:
            continue
        name, kinds = f"{path}.{field.name}".removeprefix("."), (field.type, other.type)
        if field.offset != other.offset and not any(isinstance(kind, BitField) for kind in kinds):
            here, there = at + field.offset, at + other.offset
            yield f"{name} is at offset {here} in {subject}, but the kernel reads it at {there}"
            continue
        ours, wanted = kinds
        while isinstance(ours, Array) and isinstance(wanted, Array):
            ours, wanted, name = ours.element, wanted.element, f"{name}[0]"
        if isinstance(ours, Struct) and isinstance(named := _with_names(wanted), Struct):
            yield from _moved(ours, named, subject, name, at + field.offset)
        elif isinstance(ours, Scalar) and isinstance(wanted, Scalar) and ours.size > wanted.size:
            yield f"{name} has {counted(ours.size, 'byte')} in {subject}, but {wanted.size} in the kernel"


def _leaves(kind: Type, start: int, path: str) -> Iterator[Field]:
    """The numbers and pointers in a type. Bytes that could be anything, as in a union, are one Opaque."""
    if isinstance(kind, Array) and kind.element in (Scalar("uint8", 1), Scalar("int8", 1), Integer(1), Opaque(1)):
        yield Field(path, start, Opaque(kind.size))
    elif isinstance(kind, Scalar) and kind.dtype.startswith("complex"):
        part = Scalar(f"float{4 * kind.size}", kind.size // 2)
        yield from (Field(f"{path}.real", start, part), Field(f"{path}.imag", start + part.size, part))
    elif isinstance(kind, Struct):
        for field in kind.fields:
            member = Opaque(field.type.size) if field.name in kind.alternatives else field.type
            yield from _leaves(member, start + field.offset, f"{path}.{field.name}")
    elif isinstance(kind, Array | Vector):
        for step, offset, member in members(kind):
            yield from _leaves(member, start + offset, path + step)
    else:
        yield Field(path, start, kind if isinstance(kind, Scalar | Integer | Pointer | BitField) else Opaque(kind.size))


def _is_float(kind: Type) -> bool:
    return isinstance(kind, Scalar) and "float" in kind.dtype


def _serves(given: Field, wanted: Field) -> bool:
    """Whether a leaf of the caller's that overlaps one of the kernel's can be meant for it."""
    ours, theirs = given.type, wanted.type
    if isinstance(ours, Opaque):
        return True
    if isinstance(ours, BitField) and isinstance(theirs, BitField):
        return (given.offset, ours.shift, ours.width) == (wanted.offset, theirs.shift, theirs.width)
    if isinstance(ours, BitField) or isinstance(theirs, BitField):
        return not _is_float(ours) and not _is_float(theirs)
    if _is_float(theirs) and theirs.size < 4 and not _is_float(ours):
        # ctypes has no narrow floats, so their bits travel in integers, a pair of halves in one.
        return ours.size == theirs.size or (ours.size > theirs.size and wanted.name.endswith("]"))
    if (given.offset, ours.size) != (wanted.offset, theirs.size):
        return False
    return ours == theirs if _is_float(ours) or _is_float(theirs) else True
