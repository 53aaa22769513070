"""The value that each argument would receive from a packed buffer, and what looks wrong."""

import functools
from collections.abc import Iterator

from rawconv.abi import coverage, specialisation
from rawconv.abi.signature import Param, Signature
from rawconv.abi.spelling import spell
from rawconv.abi.types import Field, Pointer, Struct, TensorMapType
from rawconv.objects import bytemap
from rawconv.objects.explain import values
from rawconv.objects.explain.explanation import Argument, Explanation
from rawconv.objects.formats.binary import align_up
from rawconv.text import counted

_TENSOR_MAP_ALIGN = 64
_WORD = 8
_SHOWN_PADDING = 16


def explain_buffer(signature: Signature, data: bytes) -> Explanation:
    arguments, problems, notes = [], list(_length_problems(signature, len(data))), list(signature.remarks)
    for name, param in zip(bytemap.labels(signature), signature.params, strict=True):
        if param.hidden or param.is_pad:
            continue
        subject = f"argument {name}"
        value = None
        fields: tuple[Argument, ...] = ()
        if param.offset is None:
            shown = "unknown: its offset depends on the target"
        elif param.offset + param.size > len(data):
            shown = "garbage: it is past the end of the buffer"
            problems.append(f"{subject} ends at byte {param.offset + param.size}, past the end of the buffer")
        else:
            piece = data[param.offset : param.offset + param.size]
            value, shown = values.decode(param.type, piece), values.show(param.type, piece)
            problems += values.suspicions(subject, param.type, piece)
            fields = tuple(_field(leaf, param.offset, data) for leaf in bytemap.leaves(param.type))
            if isinstance(param.type, Pointer) and value == 0 and not param.is_scratch:
                notes.append(f"{subject} is a null pointer")
        arguments.append(Argument(name, param.offset, param.size, spell(param.type), shown, value, fields))
    problems += _padding_problems(signature, data)
    problems += specialisation.broken(signature, data)

    size = signature.size
    if size is None:
        problems.append(
            "PTX does not fix the offsets from an argument aligned above 16 bytes on: use a cubin to check them"
        )
    elif signature.is_for_hip and any(data[size:]):
        notes.append(f"the bytes from offset {size} on are not zero, but the runtime fills or ignores them")
    if any(param.type_source == "size only" for param in signature.explicit if not param.is_pad):
        notes.append("the object gives only a size for some arguments; with a prototype their values can be checked")
    unjudged = tuple(coverage.unjudged(signature, unions=True, doubt=functools.partial(_doubt, data)))
    return Explanation(signature.demangled, "buffer", tuple(arguments), tuple(problems), tuple(notes), unjudged)


def _doubt(data: bytes, param: Param) -> str | None:
    """A word that would do for an integer and not for a pointer, where it is not known which the kernel takes."""
    words = coverage.pointer_or_integer(param)
    piece = b"" if param.offset is None else data[param.offset : param.offset + param.size]
    return words if words and any(values.suspicions("", Pointer(), piece)) else None


def _field(leaf: Field, start: int, data: bytes) -> Argument:
    offset, kind = start + leaf.offset, leaf.type
    piece = data[offset : offset + kind.size]
    return Argument(leaf.name, offset, kind.size, spell(kind), values.show(kind, piece), values.decode(kind, piece))


def _length_problems(signature: Signature, length: int) -> Iterator[str]:
    size = signature.size
    if size is None:
        return
    longest = max(signature.segment_size or 0, size) if signature.is_for_hip else size
    last = signature.explicit[-1] if signature.explicit else None
    if signature.is_for_hip and last and isinstance(last.type, Struct) and last.type.whole:
        longest = max(longest, (last.offset or 0) + last.type.whole.size)  # the prototype tells of its spare bytes
    if size <= length <= longest:
        return
    if length < size:
        outcome = "the driver accepts that, and the kernel reads garbage"
    elif signature.is_for_hip:
        outcome = "HIP ignores the rest"
    else:
        outcome = 'CUDA refuses that with error 701, "out of resources"'
    yield f"the buffer has {counted(length, 'byte')}, but the kernel takes {size}: {outcome}"
    for description, expected in _mistaken_lengths(signature, size):
        if expected == length:
            yield f"{length} bytes is the length {description}"
            break


def _natural_alignment(param: Param) -> int:
    if isinstance(param.type, TensorMapType):
        return param.align or _TENSOR_MAP_ALIGN
    return param.align or min(param.size & -param.size, _WORD) or 1


def _mistaken_lengths(signature: Signature, size: int) -> Iterator[tuple[str, int]]:
    """The lengths that common mistakes give."""
    params = signature.explicit
    widest = max(map(_natural_alignment, params), default=1)
    yield f"of a C struct with its tail padding: pass {size}, not sizeof", align_up(size, widest)
    if any(param.is_scratch for param in params):
        yield "without the scratch pointers that Triton appends", min(p.offset or 0 for p in params if p.is_scratch)
    yield "of the arguments with no padding between them", sum(param.size for param in params if not param.is_pad)
    end = 0
    for param in params:
        end = align_up(end, _natural_alignment(param)) + param.size
    for length in (end, align_up(end, widest)):
        yield "of a C struct of the arguments, but those aligned above 16 bytes lie elsewhere on the GPU", length
    yield "of one 8-byte word for each argument, as in an array of pointers to them", _WORD * len(params)


def _padding_problems(signature: Signature, data: bytes) -> Iterator[str]:
    previous = b""
    for span in bytemap.spans(signature):
        piece = data[span.offset : span.offset + span.size]
        is_unused = span.role == "padding" or (span.param is not None and span.param.is_pad)
        if is_unused and any(piece) and (signature.size is None or span.offset < signature.size):
            contents = piece[:_SHOWN_PADDING].hex(" ")
            yield f"the padding at offset {span.offset} holds {contents}: {values.padding_suspicion(previous, piece)}"
        previous = piece
