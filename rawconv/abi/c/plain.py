"""A short cut for prototypes of plain structs and parameters, which spares a program's first launch the C++ parser.

Importing that parser takes longer than loading a kernel. Whatever is not of these few forms is left to it, and so is
every refusal.
"""

import re

from rawconv.abi.c import type_names
from rawconv.abi.c.declared import Declared, Prototype
from rawconv.abi.c.records import CType, Member, Record, Unreadable
from rawconv.abi.types import Array, Pointer

_STRUCT = re.compile(r"\s*struct\s+([A-Za-z_]\w*)\s*\{([^{}]*);\s*\}\s*;", re.ASCII)
_DECLARATION = re.compile(
    r"\s*(const\s+)?((?:(?:unsigned|signed|long|short)\s+)*\w+)(\s*\*\s*|\s+)([A-Za-z_]\w*)(?:\[([1-9]\d{0,3})\])?\s*",
    re.ASCII,
)
_NOT_NAMES = type_names.INTEGER_WORDS | {"const", "volatile", "restrict", "float", "double", "bool", "void", "complex"}


def parse(text: str, dialect: type_names.Dialect) -> Prototype | None:
    structs: dict[str, CType] = {}
    position = 0
    try:
        while found := _STRUCT.match(text, position):
            members = [_member(each, structs, dialect) for each in found[2].split(";")]
            structs[found[1]] = Record(found[1], members=members).laid_out()
            position = found.end()
        params = [_member(each, structs, dialect) for each in text[position:].split(",")]
    except Unreadable:
        return None
    if len({param.name for param in params}) < len(params) or "[" in text[position:]:
        return None
    return Prototype(tuple(Declared(param.name, param.type.type, param.type.align) for param in params))


def _member(text: str, structs: dict[str, CType], dialect: type_names.Dialect) -> Member:
    found = _DECLARATION.fullmatch(text)
    if found is None or found[4] in _NOT_NAMES or found[4].startswith("_"):
        raise Unreadable
    const, spelling, star, name, count = found.groups()
    known = structs.get(spelling) or type_names.find(spelling, dialect)
    if "*" in star and (known or spelling == "void"):
        kind = CType(Pointer(known.type if known else None, bool(const)), Pointer().size)
    elif known:
        kind = CType(known.type, known.align)
    else:
        raise Unreadable
    return Member(name, kind._replace(type=Array(kind.type, int(count))) if count else kind)
