"""C prototypes. They give a signature its types and names, and never its offsets."""

import dataclasses
import functools

from rawconv.abi.c.parser import Declared, Parser, Prototype
from rawconv.abi.signature import Param, Signature
from rawconv.abi.spelling import spell
from rawconv.abi.types import Integer, Pointer, Scalar, Struct, Type, Vector
from rawconv.errors import ArgumentError

__all__ = ["Declared", "Prototype", "apply", "parse"]

_TENSOR_MAP_ALIGNMENTS = (64, 128)  # in the headers of CUDA 12 and of CUDA 13
_LARGEST_CERTAIN_ALIGNMENT = 16  # above it, ptxas aligns the place in the constant bank, not the offset


@functools.lru_cache(maxsize=512)
def parse(text: str, tensor_map_align: int = 64) -> Prototype:
    try:
        return Parser(text, tensor_map_align).parse()
    except RecursionError:
        raise ArgumentError("cannot read the prototype: it is nested too deeply") from None


def apply(signature: Signature, text: str) -> Signature:
    """The signature with the prototype's types and names. ArgumentError if the two disagree."""
    if not isinstance(text, str):
        raise ArgumentError(f'a prototype is a string such as "float* x, int n", not {type(text).__name__}')
    first, second = _TENSOR_MAP_ALIGNMENTS
    try:
        return _apply(signature, parse(text, first))
    except ArgumentError as error:
        try:
            return _apply(signature, parse(text, second))
        except ArgumentError:
            raise error from None


def _apply(signature: Signature, prototype: Prototype) -> Signature:
    params = list(signature.params)
    explicit = [index for index, param in enumerate(params) if not param.hidden]
    called = [index for index in explicit if not params[index].is_automatic]
    with_pads = [index for index in explicit if not params[index].is_scratch]
    positions = next((each for each in (called, with_pads) if len(each) == len(prototype.params)), None)
    if positions is None:
        sizes = ", ".join(str(params[index].size) for index in called)
        raise ArgumentError(
            f"{signature.short_name}: the prototype has {len(prototype.params)} parameters, "
            f"and the object has {len(called)}{f' (of {sizes} bytes)' if called else ''}."
        )
    for number, (index, declared) in enumerate(zip(positions, prototype.params, strict=True), 1):
        param = params[index]
        if reason := _disagreement(param, declared):
            spelled = f"{spell(declared.type)} {declared.name or ''}".strip()
            raise ArgumentError(f"{signature.short_name}, argument {number} ({spelled}): the prototype {reason}.")
        name = declared.name or param.name
        params[index] = dataclasses.replace(param, type=declared.type, type_source="prototype", name=name)
    return dataclasses.replace(signature, params=tuple(params))


def _disagreement(param: Param, declared: Declared) -> str | None:
    if declared.type.size != param.size:
        return f"makes it {declared.type.size} bytes, and the object {param.size}"
    needed = min(declared.align, _LARGEST_CERTAIN_ALIGNMENT)
    if isinstance(declared.type, Struct | Vector) and (param.offset or 0) % needed:
        return f"aligns it to {declared.align} bytes, and the object puts it at offset {param.offset}"
    ours, theirs = _classes(declared.type), _classes(param.type)
    if ours and theirs and not ours & theirs:
        source = "the mangled name" if param.type_source == "mangled name" else "the object"
        return f"makes it {' or '.join(sorted(ours))}, and {source} {' or '.join(sorted(theirs))}"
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
        case Scalar() if "float" in kind.dtype:
            return {"a float"}
        case Integer() | Scalar():
            return {"an integer"}
    return set()
