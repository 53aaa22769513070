"""How the Itanium C++ ABI lays out a struct, a class or a union."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rawconv.abi.types import BitField, Field, Integer, Scalar, Struct, Type


class Unreadable(Exception):
    """Why a declaration cannot be read."""


class NeedsCompiler(Unreadable):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} needs a compiler: put the definitions in a file, and pass it as header= (--header)")


class CType(NamedTuple):
    """A type, with what laying it out inside another needs."""

    type: Type
    align: int
    const: bool = False
    plain: bool | None = True  # a POD, whose tail padding is its own; None where compilers differ
    data_size: int | None = None  # without tail padding; 0 for an empty class
    empties: frozenset[str] = frozenset()  # the empty classes at offset 0: two of one type may not share a place


class Member(NamedTuple):
    name: str | None  # None for an anonymous struct or union, and for a bit-field that only pads
    type: CType
    forced_align: int = 0
    width: int | None = None  # of a bit-field
    packed: bool = False


@dataclass
class Record:
    """A definition, as it is read."""

    name: str
    union: bool = False
    bases: list[CType] = field(default_factory=list)
    members: list[Member] = field(default_factory=list)
    forced_align: int = 0
    packed: bool = False
    pack: int | None = None  # from #pragma pack
    plain: bool | None = True

    def laid_out(self) -> CType:
        return _Layout(self).finish()


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def with_inherited(inherited: Sequence[tuple[str, Field]], own: Sequence[Field]) -> tuple[Field, ...]:
    """A class's fields. One of a base, given with that base's name, is `Base::name` if another has its name too."""
    counts = Counter(member.name for member in (*(member for _, member in inherited), *own))
    qualified = [
        member if counts[member.name] == 1 else replace(member, name=f"{base}::{member.name}")
        for base, member in inherited
    ]
    return (*qualified, *own)


def bit_field(name: str, kind: Scalar | Integer, first_bit: int, width: int) -> Field:
    return Field(name, first_bit // 8, BitField(kind, first_bit % 8, width))


class _Layout:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._inherited: list[tuple[str, Field]] = []
        self._fields: list[Field] = []
        self._end = 0  # in bits
        self._doubtful_end = 0  # of a base's tail padding, which only some compilers would fill
        self._align = 1
        self._empties: frozenset[str] = frozenset()
        for base in record.bases:
            self._add_base(base)
        for member in record.members:
            if member.width is None:
                self._add_member(member)
            else:
                self._add_bit_field(member, member.width)

    def finish(self) -> CType:
        record = self._record
        if 0 < record.forced_align < self._align:
            raise Unreadable(
                f"{record.name} is aligned to less than its fields need, which nvcc and clang lay out differently"
            )
        repeated = [name for name, count in Counter(each.name for each in self._fields).items() if count > 1]
        if repeated:
            raise Unreadable(f"two fields are named {repeated[0]}")
        align, data_size = max(self._align, record.forced_align), round_up(self._end, 8) // 8
        fields = with_inherited(self._inherited, self._fields)
        struct = Struct(record.name, fields, round_up(max(data_size, 1), align), align)
        votes = [record.plain, not record.bases, *(member.type.plain for member in record.members)]
        plain = False if False in votes else None if None in votes else True
        empties = self._empties | {record.name} if not data_size else self._empties
        return CType(struct, align, plain=plain, data_size=data_size, empties=empties)

    def _capped(self, align: int) -> int:
        return min(align, self._record.pack or align)

    def _place(self, kind: CType, align: int, *, is_empty_base: bool = False) -> int:
        offset = 0 if self._record.union or is_empty_base else round_up(self._end, 8 * align) // 8
        if offset == 0 and not self._record.union and self._empties & kind.empties:
            raise NeedsCompiler(f"{self._record.name}, which starts with one empty class twice,")
        if not is_empty_base:
            self._check_tail(8 * offset)
        if offset == 0:
            self._empties |= kind.empties
        self._align = max(self._align, align)
        return offset

    def _check_tail(self, first_bit: int) -> None:
        if first_bit < self._doubtful_end:
            raise NeedsCompiler(f"whether {self._record.name} fills its base's tail padding")

    def _add_base(self, base: CType) -> None:
        if not isinstance(base.type, Struct) or base.data_size is None:
            raise NeedsCompiler(f"the base of {self._record.name}")
        offset = self._place(base, self._capped(base.align), is_empty_base=not base.data_size)
        self._inherited += [(base.type.name, replace(each, offset=offset + each.offset)) for each in base.type.fields]
        if base.data_size:
            self._end = 8 * (offset + (base.type.size if base.plain else base.data_size))
            self._doubtful_end = 8 * (offset + base.type.size) if base.plain is None else 0

    def _add_member(self, member: Member) -> None:
        kind = member.type.type
        if self._record.packed and not member.type.plain:
            raise NeedsCompiler(f"{self._record.name}, which packs a class that is not plain data,")
        natural = 1 if member.packed or self._record.packed else member.type.align
        offset = self._place(member.type, self._capped(max(natural, member.forced_align)))
        if member.name is not None:
            self._fields.append(Field(member.name, offset, kind))
        elif isinstance(kind, Struct):
            self._fields += [replace(each, offset=offset + each.offset) for each in kind.fields]
        self._end = max(self._end, 8 * (offset + kind.size))

    def _add_bit_field(self, member: Member, width: int) -> None:
        kind, record = member.type.type, self._record
        if (
            not isinstance(kind, Scalar | Integer)
            or "float" in getattr(kind, "dtype", "")
            or not 0 <= width <= 8 * kind.size
        ):
            raise Unreadable(f"the bit-field {member.name or ''} needs an integer type of at least {width} bits")
        if record.packed or record.pack or member.packed or member.forced_align:
            raise NeedsCompiler(f"a packed or aligned bit-field, as in {record.name},")
        unit = 8 * kind.size
        first = 0 if record.union else self._end
        if not width or first // unit != (first + width - 1) // unit:
            first = round_up(first, unit)
        self._check_tail(first)
        if member.name is not None:
            self._fields.append(bit_field(member.name, kind, first, width))
            self._align = max(self._align, kind.size)
        self._end = max(self._end, first + width)
