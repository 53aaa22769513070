"""DWARF's types as ours, as nvcc (version 2) and clang (4 and 5) write them."""

import bisect
import re
from dataclasses import replace
from typing import NamedTuple

from elftools.dwarf.die import DIE

from rawconv.abi.c import records, type_names
from rawconv.abi.mangled import demangled_text
from rawconv.abi.types import (
    TUPLE_ITEM,
    Array,
    Enumeration,
    Field,
    Integer,
    Opaque,
    Pointer,
    Scalar,
    Struct,
    Type,
    Vector,
    is_empty,
)
from rawconv.errors import FormatError
from rawconv.objects.formats.debug import entries
from rawconv.objects.limits import MAX_FIELDS, MAX_TYPE_MEMBERS, MAX_TYPE_NESTING

_QUALIFIERS = frozenset({"const_type", "volatile_type", "restrict_type", "atomic_type"})
_POINTERS = frozenset({"pointer_type", "reference_type", "rvalue_reference_type"})
_RECORDS = frozenset({"structure_type", "class_type", "union_type"})
_BOOLEAN, _COMPLEX, _FLOAT = 2, 3, 4  # DW_ATE_*
_SIGNED, _UNSIGNED = (5, 6), (7, 8, 16)
_PLUS_UCONST = 0x23
_POINTER_SIZE = 8
# nvcc describes classes after it has lowered them to C structs.
_NVCC_BASE = re.compile(r"__[bv]_(?:\d|N|S)")
_NVCC_PREFIX = re.compile(r"^__SO_(?=.)")  # a base without its tail padding
_GENERATED_TYPE = re.compile(r"__[CT]\d+|.*\{unnamed type#\d+\}|.*'unnamed\d*'")
# The base that holds a tuple's element, with its index: in libstdc++, libc++ and libcu++, CuTe and Composable Kernel.
_TUPLE_ELEMENT = re.compile(
    r"(?:[\w:]+::)?(?:_Head_base|__tuple_leaf|EBO|tuple_object|TupleElementKeyData)<[^\d,]*(\d+)"
)
_CUTE_CHAIN = re.compile(r"(?:[\w:]+::)?ESO<")  # its first element, and a chain of the others
_GENERATED_MEMBER = re.compile(r"__nv_no_debug_dummy\w*|__dummy\w*")


class _Read(NamedTuple):
    type: Type
    members: int = 1  # at every depth: a few entries can describe billions
    align: int = 0  # 0 for the type's natural one


class Types:
    """A pointer's target is read, but not the structs that the target's own pointers lead to."""

    def __init__(self) -> None:
        self._read: dict[tuple[int, bool], _Read] = {}
        self._depth = 0

    def of(self, entry: DIE) -> Type:
        self._depth = 0
        read = self._type(entries.target(entry), behind_pointer=False)
        if read.members > MAX_TYPE_MEMBERS:
            raise FormatError(f"a type has over {MAX_TYPE_MEMBERS} members, the limit")
        return read.type

    def _type(self, entry: DIE | None, *, behind_pointer: bool) -> _Read:
        if entry is None:
            return _Read(Opaque(0, "void"))
        key = entry.offset, behind_pointer
        if key not in self._read:
            self._depth += 1
            if self._depth > MAX_TYPE_NESTING:
                raise FormatError(f"its types nest deeper than the limit of {MAX_TYPE_NESTING}")
            self._read[key] = self._convert(entry, behind_pointer)
            self._depth -= 1
        return self._read[key]

    def _convert(self, entry: DIE, behind_pointer: bool) -> _Read:
        tag, name, size = entries.tag(entry), _type_name(entry), entries.number(entry, "byte_size") or 0
        if size < 0:
            raise FormatError(f"the type at offset {entry.offset:#x} has a negative size")
        if tag in _QUALIFIERS:
            return self._type(entries.target(entry), behind_pointer=behind_pointer)
        if tag == "typedef":
            read = self._type(entries.target(entry), behind_pointer=behind_pointer)
            return read._replace(type=_renamed(read.type, name or ""))
        if tag in _POINTERS:
            return self._pointer(entry, size or _POINTER_SIZE, behind_pointer)
        if tag == "base_type":
            return _Read(_number(name or "", entries.number(entry, "encoding"), size))
        if tag == "enumeration_type":
            return _Read(self._enumeration(entry, name or "", size))
        if tag == "array_type":
            return self._array(entry, behind_pointer)
        if tag in _RECORDS and size and not entries.value(entry, "declaration"):
            known = type_names.find_class(name or "", size)
            return _Read(known) if known else self._record(entry, name or "", size, behind_pointer)
        if tag == "ptr_to_member_type":
            pointee = entries.target(entry)
            is_method = pointee is not None and entries.tag(pointee) == "subroutine_type"
            return _Read(Opaque(_POINTER_SIZE * (1 + is_method), "pointer to member"))
        if tag == "unspecified_type" and name == "decltype(nullptr)":
            return _Read(Pointer())
        return _Read(Opaque(0, "void" if tag == "subroutine_type" else name))

    def _pointer(self, entry: DIE, size: int, behind_pointer: bool) -> _Read:
        bare, const = entries.target(entry), False
        for _ in range(MAX_TYPE_NESTING):
            if bare is None or entries.tag(bare) not in (*_QUALIFIERS, "typedef"):
                break
            const |= entries.tag(bare) == "const_type"
            bare = entries.target(bare)
        if bare is not None and behind_pointer and entries.tag(bare) in (*_RECORDS, "array_type"):
            name = _type_name(bare) or "struct"
            read = _Read(type_names.find_class(name, entries.number(bare, "byte_size") or 0) or Opaque(0, name))
        else:
            read = self._type(entries.target(entry), behind_pointer=True)
        pointee = read.type if read.members <= MAX_TYPE_MEMBERS else Opaque(0, getattr(read.type, "name", "array"))
        while isinstance(pointee, Array) and not pointee.count:  # of unknown length
            pointee = pointee.element
        return _Read(Pointer(None if pointee == Opaque(0, "void") else pointee, const, size, inferred=True))

    def _enumeration(self, entry: DIE, name: str, size: int) -> Type:
        values = [
            (entries.name(each) or "", entries.number(each, "const_value") or 0) for each in entries.children(entry)
        ]
        members = tuple((demangled_text(member).rpartition("::")[2], value) for member, value in values)
        base = self._type(entries.target(entry), behind_pointer=True).type
        size = size or base.size
        if size not in (1, 2, 4, 8):
            return Opaque(size, name)
        if not isinstance(base, Scalar) or base.size != size or "float" in base.dtype:  # nvcc leaves it out
            base = type_names.integer(size, signed=all(value < 1 << 8 * size - 1 for _, value in members))
        return Enumeration(base.dtype, size, name, members)

    def _array(self, entry: DIE, behind_pointer: bool) -> _Read:
        read = self._type(entries.target(entry), behind_pointer=behind_pointer)
        kind, total = read.type, read.members
        if isinstance(kind, Opaque) and not kind.size:
            return _Read(Opaque(0, f"{kind.name}[]"))
        ranges = [each for each in entries.children(entry) if entries.tag(each) == "subrange_type"]
        if len(ranges) > MAX_TYPE_NESTING - self._depth:
            raise FormatError(f"its types nest deeper than the limit of {MAX_TYPE_NESTING}")
        for extent in reversed(ranges):
            last = entries.number(extent, "upper_bound")
            count = max(entries.number(extent, "count") or (0 if last is None else last + 1), 0)
            kind, total = Array(kind, count), total * max(count, 1)
        size = entries.number(entry, "byte_size")
        if entries.value(entry, "GNU_vector") and isinstance(kind, Array) and isinstance(kind.element, Scalar):
            kind = Vector(kind.element, (size or kind.size) // kind.element.size)  # three are padded to four
            total = kind.count
        return _Read(kind, total, read.align)

    def _record(self, entry: DIE, name: str, size: int, behind_pointer: bool) -> _Read:
        inherited: list[tuple[str, Field]] = []
        own: list[Field] = []
        count, align = 1, entries.number(entry, "alignment") or 1
        for member in entries.children(entry):
            tag, member_name = entries.tag(member), entries.name(member)
            is_static = entries.value(member, "declaration") or entries.value(member, "external")
            if tag not in ("member", "inheritance") or is_static or _GENERATED_MEMBER.fullmatch(member_name or ""):
                continue
            offset = _location(member)
            if offset is None:
                return _Read(Opaque(size, name))  # a virtual base, which only the running program can find
            read = self._type(entries.target(member), behind_pointer=behind_pointer)
            kind, count = read.type, count + read.members
            natural = read.align or type_names.alignment(kind) or 1
            align = max(align, natural if offset % natural == 0 == size % natural else 1)
            is_base = tag == "inheritance" or bool(_NVCC_BASE.match(member_name or ""))
            if (width := entries.number(member, "bit_size")) is not None:
                own += [_bit_field(member, member_name, kind, offset, width)] if member_name else []
            elif isinstance(kind, Struct) and is_base:
                inherited += [(kind.name, replace(each, offset=offset + each.offset)) for each in kind.fields]
            elif isinstance(kind, Struct) and not member_name:
                own += [replace(each, offset=offset + each.offset) for each in kind.fields]
            elif kind.size or isinstance(kind, Opaque):
                label = "base" if is_base else member_name or f"unnamed{offset}"
                own.append(Field(label, offset, _renamed(kind, label) if member_name else kind))
            if len(inherited) + len(own) > MAX_FIELDS:
                raise FormatError(f"a struct has over {MAX_FIELDS} fields, the limit")
        own = own if inherited else _as_items(name, own)
        fields = _with_undescribed(_distinct(records.with_inherited(inherited, own)), size)
        if any(each.offset < 0 or each.offset + each.type.size > size for each in fields if not is_empty(each.type)):
            raise FormatError(f"the struct at offset {entry.offset:#x} has a field outside it")
        return _Read(Struct(name, fields, size, align), count, align)


def _as_items(name: str, fields: list[Field]) -> list[Field]:
    """If the class holds a tuple's elements, they are named by their index."""
    if len(fields) == 1 and (element := _TUPLE_ELEMENT.match(name)):
        return [replace(fields[0], name=f"{TUPLE_ITEM}{element[1]}")]
    first, rest = ([each for each in fields if each.name == wanted] for wanted in ("first_", "rest_"))
    if not _CUTE_CHAIN.match(name) or len(first) + len(rest) != len(fields):
        return fields
    items = [replace(each, name=f"{TUPLE_ITEM}0") for each in first]
    for link in rest:
        if not isinstance(link.type, Struct) or not (link.type.items or is_empty(link.type)):
            return fields
        for each in link.type.fields:
            if each.name in link.type.items:
                index = int(each.name.removeprefix(TUPLE_ITEM))
                items.append(Field(f"{TUPLE_ITEM}{index + 1}", link.offset + each.offset, each.type))
    return items


def _type_name(entry: DIE) -> str | None:
    name = entries.name(entry)
    if name is None:
        return None
    name = demangled_text(_NVCC_PREFIX.sub("", name))
    return None if _GENERATED_TYPE.fullmatch(name) else name


def _renamed(kind: Type, name: str) -> Type:
    """A type as a typedef or a member names it."""
    if isinstance(kind, Struct | Enumeration) and not kind.name:
        return replace(kind, name=name)
    return Integer(kind.size, maybe_pointer=True) if name == "CUdeviceptr" and kind.size == _POINTER_SIZE else kind


def _number(name: str, encoding: int | None, size: int) -> Type:
    if encoding == _BOOLEAN and size == 1:
        return Scalar("bool", 1)
    if encoding in (*_SIGNED, *_UNSIGNED) and size in (1, 2, 4, 8, 16):
        return Integer(1) if name == "char" and size == 1 else type_names.integer(size, signed=encoding in _SIGNED)
    if encoding == _COMPLEX and size in (8, 16):
        return Scalar(f"complex{8 * size}", size)
    known = type_names.find(name, type_names.Dialect()) if encoding == _FLOAT else None
    return known.type if known and known.type.size == size else Opaque(size, name)


def _location(member: DIE) -> int | None:
    place = entries.value(member, "data_member_location") or 0
    if isinstance(place, int):
        return place
    if place[0] != _PLUS_UCONST or len(place) > 10:
        return None
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(place[1:]))


def _bit_field(member: DIE, name: str, kind: Type, offset: int, width: int) -> Field:
    if (
        not isinstance(kind, Scalar | Integer)
        or not 0 < width <= 8 * kind.size
        or "float" in getattr(kind, "dtype", "")
    ):
        raise FormatError(f"the bit-field at offset {member.offset:#x} is not of an integer type that holds it")
    first = entries.number(member, "data_bit_offset")
    if first is None:  # before DWARF 4, bits are counted from the top of the word that holds them
        from_top = entries.number(member, "bit_offset") or 0
        from_top -= (from_top >> 63 << 64) if from_top > 0 else 0  # negative in a packed struct
        first = 8 * (offset + (entries.number(member, "byte_size") or kind.size)) - from_top - width
    return records.bit_field(name, kind, first, width)


def _with_undescribed(fields: tuple[Field, ...], size: int) -> tuple[Field, ...]:
    """clang may only name a class that another file defines. Such a member reaches as far as the next one."""
    starts = sorted({size, *(each.offset for each in fields if not is_empty(each.type))})

    def sized(field: Field) -> Field:
        if not isinstance(field.type, Opaque) or field.type.size or field.offset >= size:
            return field
        return replace(field, type=replace(field.type, size=starts[bisect.bisect(starts, field.offset)] - field.offset))

    return tuple(map(sized, fields))


def _distinct(fields: tuple[Field, ...]) -> tuple[Field, ...]:
    """Two bases may lead to one class, and so to one name twice."""
    seen: dict[str, int] = {}
    renamed = []
    for each in fields:
        seen[each.name] = seen.get(each.name, 0) + 1
        renamed.append(each if seen[each.name] == 1 else replace(each, name=f"{each.name}#{seen[each.name]}"))
    return tuple(renamed)
