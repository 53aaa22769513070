"""Where a C prototype, a ctypes Structure or a NumPy dtype departs from a kernel's layout."""

from collections.abc import Iterator
from dataclasses import replace

from rawconv.abi import coverage
from rawconv.abi.comparison import differences, is_padding_name
from rawconv.abi.signature import Param, Signature
from rawconv.abi.spelling import spell
from rawconv.abi.types import Array, BitField, Field, Integer, Opaque, Pointer, Scalar, Struct, Type, Vector
from rawconv.errors import ArgumentError
from rawconv.objects import bytemap
from rawconv.objects.compatibility import types_conflict
from rawconv.objects.explain.explanation import Argument, Explanation
from rawconv.objects.formats.binary import align_up
from rawconv.objects.formats.ptx import MAX_PORTABLE_ALIGN
from rawconv.text import counted

_ADDRESS_TYPES = (Scalar("uint64", 8), Scalar("int64", 8))
_RAW_BITS = {Scalar("uint8", 1): ("float8",), Scalar("uint16", 2): ("float16", "bfloat16")}
_UNKNOWN_OFFSETS = "from the argument aligned above 16 bytes on, offsets depend on the target: check against a cubin"

_Slot = tuple[str, Param]


def explain_prototype(signature: Signature, text: str) -> Explanation:
    from rawconv.abi.c import fitting, prototype

    declared = prototype.parse_for(signature, text).params
    refusal, exchanged = None, []
    try:
        applied = prototype.apply(signature, text)
    except ArgumentError as error:
        refusal = " ".join(str(error).split())
    else:
        exchanged = fitting.exchanged_names(signature, applied)
        signature = applied if any(param.parts for param in applied.params) else signature.as_stated()
        called = [param for param in applied.explicit if not param.is_automatic]
        if len(called) == len(declared):  # as the object has them: a tensor map's alignment, a struct's spare bytes
            declared = tuple(given._replace(type=param.type) for given, param in zip(declared, called, strict=True))
    fields = []
    end = 0
    for number, given in enumerate(declared, 1):
        fields.append(Field(given.name or f"#{number}", align_up(end, given.align), given.type))
        end = fields[-1].offset + given.type.size
    slots = [slot for slot in _slots(signature) if not slot[1].is_scratch]
    if len(slots) != len(fields):  # a prototype may name the `pad` arguments or leave them out
        slots = [slot for slot in slots if not slot[1].is_pad]

    # The launcher places a prototype's arguments by the object's offsets, so C's own are no fault if it is taken.
    is_over_aligned = not signature.is_for_hip and any(param.align > MAX_PORTABLE_ALIGN for param in declared)
    follows_c = not is_over_aligned and not any(param.is_pad for param in signature.params)
    problems = list(_departures(slots, fields, "prototype", check_offsets=follows_c and refusal is not None))
    problems = problems or ([refusal] if refusal else exchanged)

    notes = [
        f"{name} stands for {counted(len(param.parts), 'parameter')}, ending at byte {param.size} of its {whole.size}"
        for name, param in slots
        if isinstance(param.type, Struct) and (whole := param.type.whole)
    ]
    for (name, param), field in zip(slots, fields, strict=False):
        if not problems and param.offset not in (None, field.offset):
            notes.append(f"a C struct of these arguments would put {name} at offset {field.offset}, not {param.offset}")
            break
    return _explanation(signature, "prototype", slots, fields, problems, notes)


def explain_struct(signature: Signature, struct: Struct, subject: str) -> Explanation:
    signature = _with_runs_apart(signature, struct)
    slots = [slot for slot in _slots(signature) if not slot[1].is_pad]
    fields = _argument_fields(signature, slots, struct)
    if bits := next((field for field in fields if isinstance(field.type, BitField)), None):
        raise ArgumentError(f"{struct.name}.{bits.name} is a bit field, which cannot be a kernel's argument")
    spare = [field for field in fields[len(slots) :] if signature.is_for_hip and field.offset >= (signature.size or 0)]
    fields, unseen = [field for field in fields if field not in spare], ", ".join(field.name for field in spare)
    problems = list(_departures(slots, fields, subject, check_offsets=True))
    notes = [_UNKNOWN_OFFSETS] if signature.size is None else []
    size = signature.size
    if size is not None and struct.size < size and not problems:
        problems.append(f"the {subject} has {struct.size} bytes, but the kernel takes {size}")
    elif size is not None and struct.size > size:
        message = f"the {subject} has {struct.size} bytes, but the kernel takes {size}"
        if signature.is_for_hip:
            notes.append(f"{message}; HIP ignores the rest" + (f" ({unseen})" if unseen else ""))
        else:
            cause = "" if problems else ": the rest is tail padding"
            problems.append(
                f"{message}{cause}. CUDA refuses a longer buffer with error 701, so pass {size} as the size"
            )
    return _explanation(signature, subject, slots, fields, problems, notes)


def _with_runs_apart(signature: Signature, struct: Struct) -> Signature:
    """A struct that stands for several parameters becomes its fields, unless the caller has it as one field too."""
    whole = {field.offset for field in struct.fields if isinstance(field.type, Struct)}
    params = []
    for param in signature.params:
        if not param.parts or not isinstance(param.type, Struct):
            params.append(param)
        elif param.offset in whole:
            params.append(replace(param, size=(param.type.whole or param.type).size))
        else:
            start = param.offset or 0
            params += [Param(start + f.offset, f.type.size, f.type, "prototype", f.name) for f in param.type.fields]
    return replace(signature, params=tuple(params))


def _slots(signature: Signature) -> list[_Slot]:
    return [(name, p) for name, p in zip(bytemap.labels(signature), signature.params, strict=True) if not p.hidden]


def _argument_fields(signature: Signature, slots: list[_Slot], struct: Struct) -> list[Field]:
    """The fields less those that are padding, with each run that spells out one struct argument joined."""
    names = {name for name, _ in slots}
    fields = [field for field in struct.fields if field.name in names or not is_padding_name(field.name)]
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
                inner = tuple(replace(member, offset=member.offset - param.offset) for member in members)
                kind = Struct(f"{param.size} bytes", inner, param.size, 1)
                joined = Field(f"{members[0].name}..{members[-1].name}", param.offset, kind)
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
        if inside := _inner_differences(field, param, subject):
            yield from (f"{about}: {difference}" for difference in inside)
        elif field.type.size != param.size:
            yield f"{about} has {counted(field.type.size, 'byte')} in the {subject}, but {param.size} in the kernel"
        elif not _both_have_members(field, param) and types_conflict(
            _as_meant(field.type, param.type, subject), param.type
        ):
            yield f"{about} is {spell(field.type)} in the {subject}, but {spell(param.type)} in the kernel"
    for name, param in slots[len(fields) :]:
        yield f"argument {name} ({spell(param.type)}) is missing from the {subject}, so the kernel would read garbage"
    for field in fields[len(slots) :]:
        yield f"{field.name} ({spell(field.type)}) is not an argument of the kernel"


def _both_have_members(field: Field, param: Param) -> bool:
    kinds = field.type, param.type
    return any(isinstance(kind, Struct | Array) for kind in kinds) and not any(isinstance(k, Opaque) for k in kinds)


def _inner_differences(field: Field, param: Param, subject: str) -> list[str]:
    return list(differences(field.type, param.type, f"the {subject}")) if _both_have_members(field, param) else []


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
    if either := [name for name, param in slots if coverage.pointer_or_integer(param)]:
        notes = [*notes, f"PTX does not tell a pointer from an integer, so either would pass for {', '.join(either)}"]
    return Explanation(
        signature.demangled,
        subject,
        tuple(arguments),
        tuple(problems),
        (*signature.remarks, *notes),
        tuple(coverage.unjudged(signature)),
    )
