"""Whether two accounts of an argument's type can both be true. One that knows less contradicts nothing."""

from rawconv.abi.comparison import differences
from rawconv.abi.types import Array, Enumeration, Integer, Opaque, Pointer, Scalar, Struct, TensorMapType, Type, Vector


def types_conflict(first: Type, second: Type) -> bool:
    """For two types of the same size."""
    return _conflict(first, second) or _conflict(second, first)


def _is_integer(type_: Type) -> bool:
    return isinstance(type_, Integer) or (isinstance(type_, Scalar) and type_.dtype.startswith(("int", "uint", "bool")))


def _conflict(first: Type, second: Type) -> bool:
    """Each pair of kinds is decided in one order."""
    match first, second:
        case Scalar(), Scalar() if isinstance(first, Enumeration) or isinstance(second, Enumeration):
            return not (_is_integer(first) and _is_integer(second))  # compilers differ on an enum's sign
        case Scalar(), Scalar():
            return first.dtype != second.dtype
        case Integer(), Scalar():
            return not _is_integer(second)
        case Integer(), Pointer():
            return not first.maybe_pointer
        case Scalar(), Pointer():
            return True
        case Pointer(pointee=old), Pointer(pointee=new) if old is not None and new is not None:
            return _pointees_conflict(old, new)
        case Vector(), Vector():
            return first != second
        case Array(), Array():
            return first.count != second.count or types_conflict(first.element, second.element)
        case Struct(), Struct():
            return len(first.fields) != len(second.fields) or any(
                (old.offset, old.type.size) != (new.offset, new.type.size) or types_conflict(old.type, new.type)
                for old, new in zip(first.fields, second.fields, strict=True)
            )
        case Opaque(name=str(old)), Opaque(name=str(new)):
            return old != new
        case Vector() | TensorMapType(), Scalar() | Pointer():
            return True
        case Struct() | Array(), Scalar() | Integer() | Pointer() | Vector() | Array():
            return any(differences(first, second, ""))
    return False


def _pointees_conflict(first: Type, second: Type) -> bool:
    both_sized = not isinstance(first, Opaque) and not isinstance(second, Opaque)
    return (both_sized and first.size != second.size) or _conflict(first, second)
