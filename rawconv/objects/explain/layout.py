"""Where a C prototype, a ctypes Structure or a NumPy dtype departs from a kernel's layout."""

import re
from collections.abc import Iterator
from dataclasses import replace

from rawconv.abi.signature import Param, Signature
from rawconv.abi.spelling import spell
from rawconv.abi.types import Field, Integer, Opaque, Pointer, Scalar, Struct, Type, Vector
from rawconv.errors import ArgumentError
from rawconv.objects import bytemap
from rawconv.objects.compatibility import types_conflict
from rawconv.objects.explain.explanation import Argument, Explanation, is_for_hip
from rawconv.objects.formats.binary import align_up
from rawconv.objects.formats.ptx import MAX_PORTABLE_ALIGN
from rawconv.text import counted

_PADDING_NAME = re.compile(r"_*(pad|padding|reserved|unused)_?\d*_*|_+p?\d*", re.IGNORECASE)
_ADDRESS_TYPES = (Scalar("uint64", 8), Scalar("int64", 8))
_RAW_BITS = {Scalar("uint8", 1): ("float8",), Scalar("uint16", 2): ("float16", "bfloat16")}
_UNKNOWN_OFFSETS = "from the argument aligned above 16 bytes on, offsets depend on the target: check against a cubin"

_Slot = tuple[str, Param]


def explain_prototype(signature: Signature, text: str) -> Explanation:
    from rawconv.abi.c import prototype

    declared = prototype.parse(text).params
    fields = []
    end = 0
    for number, given in enumerate(declared, 1):
        fields.append(Field(given.name or f"#{number}", align_up(end, given.align), given.type))
        end = fields[-1].offset + given.type.size
    slots = [slot for slot in _slots(signature) if not slot[1].is_scratch]
    if len(slots) != len(fields):  # a prototype may name the `pad` arguments or leave them out
        slots = [slot for slot in slots if not slot[1].is_pad]

    refusal = None
    try:
        prototype.apply(signature, text)
    except ArgumentError as error:
        refusal = " ".join(str(error).split())
    # The launcher places a prototype's arguments by the object's offsets, so C's own are no fault if it is taken.
    is_over_aligned = not is_for_hip(signature) and any(param.align > MAX_PORTABLE_ALIGN for param in declared)
    follows_c = not is_over_aligned and not any(param.is_pad for param in signature.params)
    problems = list(_departures(slots, fields, "prototype", check_offsets=follows_c and refusal is not None))
    if refusal and not problems:
        problems = [refusal]

    notes = []
    for (name, param), field in zip(slots, fields, strict=False):
        if not problems and param.offset not in (None, field.offset):
            notes.append(f"a C struct of these arguments would put {name} at offset {field.offset}, not {param.offset}")
            break
    return _explanation(signature, "prototype", slots, fields, problems, notes)


def explain_struct(signature: Signature, struct: Struct, subject: str) -> Explanation:
    slots = [slot for slot in _slots(signature) if not slot[1].is_pad]
    fields = _argument_fields(signature, slots, struct)
    problems = list(_departures(slots, fields, subject, check_offsets=True))
    notes = [_UNKNOWN_OFFSETS] if signature.size is None else []
    size = signature.size
    if size is not None and struct.size < size and not problems:
        problems.append(f"the {subject} has {struct.size} bytes, but the kernel takes {size}")
    elif size is not None and struct.size > size:
        message = f"the {subject} has {struct.size} bytes, but the kernel takes {size}"
        if is_for_hip(signature):
            notes.append(f"{message}; HIP ignores the rest")
        else:
            cause = "" if problems else ": the rest is tail padding"
            problems.append(
                f"{message}{cause}. CUDA refuses a longer buffer with error 701, so pass {size} as the size"
            )
    return _explanation(signature, subject, slots, fields, problems, notes)


def _slots(signature: Signature) -> list[_Slot]:
    return [(name, p) for name, p in zip(bytemap.labels(signature), signature.params, strict=True) if not p.hidden]


def _argument_fields(signature: Signature, slots: list[_Slot], struct: Struct) -> list[Field]:
    """The fields less those that are padding, with each run that spells out one struct argument joined."""
    names = {name for name, _ in slots}
    fields = [field for field in struct.fields if field.name in names or not _PADDING_NAME.fullmatch(field.name)]
    if len(fields) < len(slots) == len(struct.fields):
        return list(struct.fields)  # an argument may itself be called `unused`
    gaps = [span for span in bytemap.spans(signature) if span.role != "argument" or (span.param and span.param.is_pad)]
    if len(fields) > len(slots):
        in_use = [f for f in fields if not any(_lies_within(f, gap.offset, gap.size) for gap in gaps)]
        fields = in_use if len(in_use) >= len(slots) else fields
    for _, param in slots:
        if len(fields) > len(slots) and param.offset is not None and isinstance(param.type, Opaque | Struct | Vector):
            members = [field for field in fields if _lies_within(field, param.offset, param.size)]
            if len(members) > 1 and members[0].offset == param.offset:
                start = fields.index(members[0])
                joined = Field(f"{members[0].name}..{members[-1].name}", param.offset, Opaque(param.size))
                fields[start : start + len(members)] = [joined]
    return fields


def _lies_within(field: Field, offset: int, size: int) -> bool:
    return offset <= field.offset and field.offset + field.type.size <= offset + size


def _departures(slots: list[_Slot], fields: list[Field], subject: str, *, check_offsets: bool) -> Iterator[str]:
    if len(fields) != len(slots):
        yield f"the {subject} has {counted(len(fields), 'argument')}, but the kernel takes {len(slots)}"
    places = {param.name: number for number, (_, param) in enumerate(slots, 1) if param.name}
    for number, ((_, param), field) in enumerate(zip(slots, fields, strict=False), 1):
        about = f"argument {number} ({field.name})" if not field.name.startswith("#") else f"argument {number}"
        if field.name != param.name and places.get(field.name, number) != number:
            yield f"{about} is argument {places[field.name]} in the kernel"
        if check_offsets and param.offset not in (None, field.offset):
            yield f"{about} is at offset {field.offset} in the {subject}, but the kernel reads it at {param.offset}"
        if field.type.size != param.size:
            yield f"{about} has {counted(field.type.size, 'byte')} in the {subject}, but {param.size} in the kernel"
        elif types_conflict(_as_meant(field.type, param.type, subject), param.type):
            yield f"{about} is {spell(field.type)} in the {subject}, but {spell(param.type)} in the kernel"
    for name, param in slots[len(fields) :]:
        yield f"argument {name} ({spell(param.type)}) is missing from the {subject}, so the kernel would read garbage"
    for field in fields[len(slots) :]:
        yield f"{field.name} ({spell(field.type)}) is not an argument of the kernel"


def _as_meant(given: Type, expected: Type, subject: str) -> Type:
    """NumPy has no pointers and ctypes no half floats, so there an integer of the right width stands for them."""
    if subject == "prototype":
        return given
    if given in _ADDRESS_TYPES:
        return Integer(given.size, maybe_pointer=True) if isinstance(expected, Pointer) else given
    if (
        isinstance(given, Scalar)
        and isinstance(expected, Scalar)
        and expected.dtype.startswith(_RAW_BITS.get(given, ()))
    ):
        return expected
    if isinstance(given, Pointer) and isinstance(expected, Pointer) and given.pointee and expected.pointee:
        return replace(given, pointee=_as_meant(given.pointee, expected.pointee, subject))
    return given


def _explanation(
    signature: Signature, subject: str, slots: list[_Slot], fields: list[Field], problems: list[str], notes: list[str]
) -> Explanation:
    arguments = []
    for index, (name, param) in enumerate(slots):
        shown = "nothing"
        if index < len(fields):
            field = fields[index]
            shown = spell(field.type) + ("" if field.name.startswith("#") else f" {field.name}")
            shown += "" if subject == "prototype" else f" at {field.offset}"
        arguments.append(Argument(name, param.offset, param.size, spell(param.type), shown))
    return Explanation(signature.demangled, subject, tuple(arguments), tuple(problems), tuple(notes))
