"""Laying declared parameters over the slots of an object."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rawconv.abi.c.declared import Declared
from rawconv.abi.comparison import first_difference, is_padding_name
from rawconv.abi.signature import Param, Signature, TypeSource
from rawconv.abi.spelling import spell
from rawconv.abi.types import Array, Field, Integer, Opaque, Pointer, Scalar, Struct, Type, Vector, is_empty, members
from rawconv.errors import ArgumentError

_LARGEST_CERTAIN_ALIGNMENT = 16  # above it, ptxas aligns the place in the constant bank, not the offset


class _NoRun(Exception):
    """Why a struct does not stand for a run of parameters."""


def fit(signature: Signature, declared: Sequence[Declared], source: TypeSource) -> Signature:
    """The signature with these types and names. ArgumentError if they disagree with it."""
    signature = signature.as_stated()
    try:
        return _fit_each(signature, declared, source)
    except ArgumentError as error:
        if not any(isinstance(each.type, Struct) for each in declared):
            raise
        try:
            return _fit_runs(signature, declared, source)
        except _NoRun as reason:
            raise ArgumentError(f"{error}\n  {reason}." if str(reason) else str(error)) from None


def fit_described(signature: Signature, declared: Sequence[Declared], source: TypeSource) -> Signature:
    """As `fit`, for the parameters that a compiler describes. They are the kernel's own, one for one."""
    called = [param for param in signature.explicit if not param.is_scratch]
    names = [given.name for given in declared]
    # The elements of a parameter pack share a name.
    declared = [given._replace(name=None) if names.count(given.name) > 1 else given for given in declared]
    if len(declared) > len(called):  # on AMD an empty struct may take no slot
        declared = [given for given in declared if not is_empty(given.type)]
    if len(declared) == len(called):
        declared = [
            given._replace(type=param.type)
            if not given.type.size or (is_empty(given.type) and not param.size)
            else given
            for given, param in zip(declared, called, strict=True)
        ]
    return _fit_each(signature, declared, source)


def exchanged_names(stated: Signature, typed: Signature) -> list[str]:
    """A sentence for each name that a prototype uses for another parameter than the object does."""
    theirs = [(param.name, param.offset) for param in stated.as_stated().explicit if not param.is_automatic]
    ours = [(param.name, param.offset) for param in typed.explicit if not param.parts]
    for param in typed.explicit:
        if param.parts and isinstance(param.type, Struct):
            ours += [(field.name, (param.offset or 0) + field.offset) for field in param.type.fields]
    offsets = dict(theirs)
    return [
        f"{name} is at offset {offset} in the prototype, but the kernel's {name} is at {offsets[name]}"
        for name, offset in ours
        if name and name in offsets and (name, offset) not in theirs
    ]


def _fit_each(signature: Signature, declared: Sequence[Declared], source: TypeSource) -> Signature:
    params = list(signature.params)
    explicit = [index for index, param in enumerate(params) if not param.hidden]
    called = [index for index in explicit if not params[index].is_automatic]
    with_pads = [index for index in explicit if not params[index].is_scratch]
    positions = next((each for each in (called, with_pads) if len(each) == len(declared)), None)
    if positions is None:
        sizes = ", ".join(str(params[index].size) for index in called)
        raise ArgumentError(
            f"{signature.short_name}: the {source} has {len(declared)} parameters, "
            f"and the object has {len(called)}{f' (of {sizes} bytes)' if called else ''}."
        )
    for number, (index, given) in enumerate(zip(positions, declared, strict=True), 1):
        if reason := _disagreement(params[index], given):
            spelled = f"{spell(given.type)} {given.name or ''}".strip()
            raise ArgumentError(f"{signature.short_name}, argument {number} ({spelled}): the {source} {reason}.")
        params[index] = _typed(params[index], given, source)
    return replace(signature, params=tuple(params))


def _typed(param: Param, given: Declared, source: TypeSource) -> Param:
    if param.is_pad and source != "prototype" and given.name in (None, "pad"):
        return param
    return replace(param, type=given.type, type_source=source, name=given.name or param.name)


def _disagreement(param: Param, declared: Declared) -> str | None:
    if declared.type.size != param.size:
        return f"makes it {declared.type.size} bytes, and the object {param.size}"
    needed = min(declared.align, _LARGEST_CERTAIN_ALIGNMENT)
    if isinstance(declared.type, Struct | Vector) and (param.offset or 0) % needed:
        return f"aligns it to {declared.align} bytes, and the object puts it at offset {param.offset}"
    ours, theirs = _classes(declared.type), _classes(param.type)
    if isinstance(param.type, Pointer) and param.type.inferred:
        theirs.add("an integer")
    if ours and theirs and not ours & theirs:
        source = f"the {param.type_source}" if param.type_source in ("mangled name", "header") else "the object"
        return f"makes it {' or '.join(sorted(ours))}, and {source} {' or '.join(sorted(theirs))}"
    if isinstance(param.type, Struct) and (found := first_difference(declared.type, param.type, "its declaration")):
        return f"disagrees with the {param.type_source}: {found}"
    return None


def _classes(kind: Type) -> set[str]:
    """What a value of the type may be. Empty where that says nothing about the bits."""
    match kind:
        case Pointer():
            return {"a pointer"}
        case Integer(maybe_pointer=True):
            return {"a pointer", "an integer"}
        case Integer() | Scalar() if kind.size < 4:
            return set()  # halves and 8-bit floats often travel as integers
        case Scalar() if kind.dtype.startswith("complex"):
            return set()
        case Scalar() if "float" in kind.dtype:
            return {"a float"}
        case Integer() | Scalar():
            return {"an integer"}
    return set()


def _fit_runs(signature: Signature, declared: Sequence[Declared], source: TypeSource) -> Signature:
    """Let each struct that is not one parameter stand for those that it covers."""
    left = [param for param in signature.explicit if not param.is_scratch]
    others = [param for param in signature.params if param.hidden or param.is_scratch]
    params = []
    for given in declared:
        while left and left[0].is_pad and given.name != "pad":
            params.append(left.pop(0))
        if not left or signature.size is None:
            raise _NoRun
        if _disagreement(left[0], given) is None:
            params.append(_typed(left.pop(0), given, source))
        elif isinstance(given.type, Struct):
            run = [param for param in left if (param.offset or 0) < (left[0].offset or 0) + given.type.size]
            del left[: len(run)]
            params.append(_joined(run, given, given.type, source, may_spare=not left and signature.is_for_hip))
        else:
            raise _NoRun
    if not all(param.is_pad for param in left):
        raise _NoRun
    return replace(signature, params=tuple(sorted([*params, *left, *others], key=lambda param: param.offset or 0)))


def _joined(run: list[Param], given: Declared, struct: Struct, source: TypeSource, *, may_spare: bool) -> Param:
    start = run[0].offset or 0
    size = min((run[-1].offset or 0) + run[-1].size - start, struct.size)
    slots = {(param.offset or 0) - start: param for param in run if not param.is_pad}
    pads = [range((p.offset or 0) - start, (p.offset or 0) - start + p.size) for p in run if p.is_pad]
    lead = f"Nor do the fields of {struct.name} stand for a run of parameters"
    is_one_struct = len(run) == 1 and run[0].size > Pointer().size
    for field in _matched(struct, 0, "", slots):
        if field.offset in slots and slots[field.offset].size == field.type.size:
            if reason := _disagreement(slots.pop(field.offset), Declared(field.name, field.type, 1)):
                raise _NoRun(f"{lead}: for {field.name}, the {source} {reason}")
        elif field.offset in slots and _ends_in_pads(field, slots[field.offset], pads):
            del slots[field.offset]
        elif is_one_struct:
            raise _NoRun
        elif is_padding_name(field.name) or any(field.offset in pad for pad in pads):
            continue
        elif field.offset < size:
            raise _NoRun(f"{lead}: the object has no {field.type.size}-byte parameter at {field.name}'s offset")
        elif not may_spare:
            raise _NoRun(f"{lead}: {field.name} is past the last one, which only HIP allows")
    if slots:
        raise _NoRun(f"{lead}: none is the parameter at offset {start + min(slots)}")
    kept = [f for f in _cut(struct, size).fields if not any(f.offset in pad for pad in pads)]
    kind = replace(struct, fields=tuple(kept), size=size, whole=struct)
    return Param(start, size, kind, source, given.name, parts=tuple(run))


def _ends_in_pads(field: Field, slot: Param, pads: list[range]) -> bool:
    """Hand-written metadata may list a pointer as four bytes and a `pad`."""
    rest = range(field.offset + slot.size, field.offset + field.type.size)
    return isinstance(slot.type, Opaque) and bool(rest) and all(any(byte in pad for pad in pads) for byte in rest)


def _matched(kind: Struct | Array | Vector, start: int, path: str, slots: dict[int, Param]) -> Iterator[Field]:
    """The members, each taken apart until it is as large as the parameter at its place."""
    for step, offset, member in members(kind):
        slot = slots.get(start + offset)
        if isinstance(member, Struct | Array | Vector) and not (slot and slot.size == member.size):
            yield from _matched(member, start + offset, path + step, slots)
        else:
            yield Field((path + step).removeprefix("."), start + offset, member)


def _cut(struct: Struct, size: int) -> Struct:
    """Its first `size` bytes."""
    fields = []
    for field in struct.fields:
        kind, room = field.type, size - field.offset
        if kind.size <= room:
            fields.append(field)
        elif isinstance(kind, Struct) and room > 0:
            fields.append(replace(field, type=_cut(kind, room)))
        elif isinstance(kind, Array | Vector) and room >= kind.element.size:
            fields.append(replace(field, type=Array(kind.element, room // kind.element.size)))
    return replace(struct, fields=tuple(fields), size=size)
