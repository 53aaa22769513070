"""What changed inside an argument whose fields both builds describe."""

from collections.abc import Iterator

from rawconv.abi.comparison import is_filler
from rawconv.abi.spelling import spell
from rawconv.abi.types import Array, BitField, Enumeration, Field, Pointer, Scalar, Struct, Type, is_empty
from rawconv.objects.compatibility import types_conflict
from rawconv.objects.diff.finding import Finding
from rawconv.text import shortened


def have_parts(old: Type, new: Type) -> bool:
    """Whether `compare_parts` can say more than that the types differ."""
    match old, new:
        case (Struct(), Struct()) | (Enumeration(), Enumeration()):
            return True
        case Array(), Array():
            return old.count == new.count and have_parts(old.element, new.element)
        case Pointer(pointee=before), Pointer(pointee=after) if before and after:
            return have_parts(before, after)
    return False


def compare_parts(
    subject: str, old: Type, new: Type, path: str = "", starts: tuple[int, int] = (0, 0)
) -> Iterator[Finding]:
    """`starts` are the offsets of the two values in their arguments."""
    match old, new:
        case Struct(), Struct():
            yield from _compare_structs(subject, old, new, path, starts)
        case Array(), Array():
            yield from compare_parts(subject, old.element, new.element, f"{path}[0]", starts)
        case Pointer(pointee=before), Pointer(pointee=after) if before and after:
            if before.size != after.size:
                message = f"{_at(subject, path)} points to elements of {after.size} bytes, which had {before.size}"
                yield Finding("resized", message, True)
            yield from compare_parts(subject, before, after, f"{path}->")
        case Enumeration(), Enumeration():
            now = dict(new.members)
            for name, value in old.members:
                if now.get(name, value) != value:
                    yield Finding("retyped", f"{_at(subject, path)}: {name} went from {value} to {now[name]}", True)
                elif value not in now.values():
                    yield Finding("retyped", f"{_at(subject, path)}: {name} ({value}) was removed", True)


def _at(subject: str, path: str) -> str:
    return f"{subject}, field {shortened(path.removeprefix('.').replace('->.', '->'))}" if path else subject


def _place(field: Field, start: int) -> str:
    return f"offset {start + field.offset}" + (f" bit {field.type.shift}" if isinstance(field.type, BitField) else "")


def _compare_structs(subject: str, old: Struct, new: Struct, path: str, starts: tuple[int, int]) -> Iterator[Finding]:
    before, after = (
        {each.name: each for each in side.fields if not is_empty(each.type) and not is_filler(each)}
        for side in (old, new)
    )
    added = {name: each for name, each in after.items() if name not in before}
    for name, field in before.items():
        about = _at(subject, f"{path}.{name}")
        successor = after.get(name) or next((each for each in added.values() if each.bits == field.bits), None)
        if successor is None:
            yield Finding("removed", f"{about} was removed from {_place(field, starts[0])}", True)
            continue
        if added.pop(successor.name, None):
            yield Finding("renamed", f"{about} was renamed to {shortened(successor.name)}", False)
        if field.bits.start != successor.bits.start:
            yield Finding(
                "moved", f"{about} moved from {_place(field, starts[0])} to {_place(successor, starts[1])}", True
            )
        was, now = field.type, successor.type
        if have_parts(was, now):
            yield from compare_parts(
                subject, was, now, f"{path}.{name}", (starts[0] + field.offset, starts[1] + successor.offset)
            )
        if _is_retyped(was, now):
            yield Finding(
                "retyped", f"{about} was retyped from {shortened(spell(was))} to {shortened(spell(now))}", True
            )
    for name, field in added.items():
        # Another way to fill a union's bytes asks nothing of an old caller.
        is_alternative = any(
            field.bits.stop <= after[other].bits.stop for other in new.alternatives.get(name, set()) & before.keys()
        )
        message = f"{_at(subject, f'{path}.{name}')} was inserted at {_place(field, starts[1])}"
        yield Finding("inserted", message, not is_alternative)


def _is_retyped(old: Type, new: Type) -> bool:
    if have_parts(old, new):
        return isinstance(old, Scalar | Array) and old.size != new.size
    if isinstance(old, BitField) and isinstance(new, BitField):
        return old.width != new.width or types_conflict(old.base, new.base)
    return old.size != new.size or isinstance(old, BitField) or isinstance(new, BitField) or types_conflict(old, new)
