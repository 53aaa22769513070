"""The parameters of a kernel in Triton's intermediate representation: names, types and what it was specialised for."""

import itertools
import re
import urllib.parse
from dataclasses import replace

from rawconv.abi.c import type_names
from rawconv.abi.mangled import split_outside_brackets
from rawconv.abi.signature import Param, Signature
from rawconv.abi.types import Integer, Pointer, Scalar, TensorMapType, Type
from rawconv.errors import FormatError
from rawconv.text import shortened

_FLOATS = {
    "f16": "fp16",
    "bf16": "bf16",
    "f32": "fp32",
    "f64": "fp64",
    "f8E4M3FN": "e4m3",
    "f8E5M2": "e5m2",
    "f8E4M3FNUZ": "e4m3fnuz",
    "f8E5M2FNUZ": "e5m2fnuz",
}
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*"')
_PARAMETER = re.compile(r"\s*%([\w.$-]+):\s*(!tt\.ptr<(\w+)[^<>]*>|!tt\.tensordesc<|\w+)(.*)", re.DOTALL)
_ATTRIBUTE = re.compile(r"tt\.(\w+) = (\d{1,10})\b")
_NAMED_LOCATION = re.compile(r'loc\("(\d{1,6})"[()]')
_UNNAMED = re.compile(r"arg\d+")
_INTEGER = re.compile(r"[su]?i(8|16|32|64)")
_MOST_SCRATCH_POINTERS = 2


def with_ttir(signature: Signature, text: str) -> Signature:
    """The signature with the function's parameters, or with a note if they are not its own."""
    try:
        return _apply(signature, text)
    except FormatError as error:
        return replace(signature, notes=(*signature.notes, f"the .ttir beside it is not used: {error}"))


def _apply(signature: Signature, text: str) -> Signature:
    header = re.search(rf'tt\.func public @"?{re.escape(signature.name)}"?\((.*)\)(?: attributes \{{.*\}})? \{{', text)
    if header is None:
        raise FormatError(f"it has no function {shortened(signature.name)}")
    strings = _STRING.findall(header[1])
    numbers = itertools.count()
    listed = _STRING.sub(lambda _: f'"{next(numbers)}"', header[1])
    declarations = split_outside_brackets(listed, ",") if listed.strip() else []
    params = list(signature.params)
    slots = [index for index, param in enumerate(params) if not param.hidden and not param.is_scratch]
    unmarked = 0 if signature.triton else _MOST_SCRATCH_POINTERS  # only the JSON says how many there are
    if not len(declarations) <= len(slots) <= len(declarations) + unmarked:
        raise FormatError(f"it has {len(declarations)} parameters, and the object has {len(slots)}")
    located = [_NAMED_LOCATION.search(declaration) for declaration in declarations]
    names = _numbered([found and _as_name(strings[int(found[1])]) for found in located])
    for index, declaration, name in zip(slots, declarations, names, strict=False):
        param = _described(params[index], declaration)
        params[index] = replace(param, name=name or param.name)
    return replace(signature, params=tuple(params))


def _as_name(string: str) -> str | None:
    """MLIR writes each byte beyond ASCII as a backslash and two hex digits."""
    name = urllib.parse.unquote(string[1:-1].replace("\\", "%"))
    return name if all(part.isidentifier() or part.isdecimal() for part in name.split(".")) else None


def _numbered(names: list[str | None]) -> list[str | None]:
    """The parts of a tuple or a descriptor share their argument's name. MLIR's own numbers run on across arguments."""
    taken, numbered = set(names), []
    for position, name in enumerate(names):
        if name and name in names[:position]:
            name = next(each for number in itertools.count() if (each := f"{name}_{number}") not in taken)
            taken.add(name)
        numbered.append(name)
    return numbered


def _described(param: Param, declaration: str) -> Param:
    found = _PARAMETER.fullmatch(declaration)
    if found is None:
        raise FormatError(f"the parameter {shortened(declaration.strip(), 60)!r} is malformed")
    name, spelling, pointee, rest = found.groups()
    attributes = {key: int(value) for key, value in _ATTRIBUTE.findall(rest)}
    kind: Type | None
    if spelling.startswith("!tt.tensordesc") or "nv_tma_desc" in attributes:
        kind = TensorMapType()
    elif pointee:
        element = _number(pointee)
        kind = Pointer(element and type_names.signed_if_unknown(element), inferred=True)
    else:
        kind = _number(spelling)
    if kind is not None and kind.size != param.size:
        raise FormatError(f"it gives {shortened(name)} {kind.size} bytes, and the object {param.size}")
    range_bits = attributes.get("pointer_range", 64)
    return replace(
        param,
        name=param.name if _UNNAMED.fullmatch(name) else name,
        type=kind or param.type,
        type_source="Triton" if kind else param.type_source,
        multiple_of=max(attributes.get("divisibility", 1), 1) if isinstance(kind, Pointer | Integer) else 1,
        largest_array=(1 << range_bits - 1) - 1 if 0 < range_bits < 64 else None,
    )


def _number(spelling: str) -> Scalar | Integer | None:
    if spelling == "i1":
        return Scalar("bool", 1)
    if found := _INTEGER.fullmatch(spelling):
        return Integer(int(found[1]) // 8)  # its integers have no sign
    return type_names.number(_FLOATS[spelling]) if spelling in _FLOATS else None
