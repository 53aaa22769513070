"""Parameter types from a kernel's mangled name. They never move or resize a slot."""

import functools
import itertools
import re
from collections.abc import Iterable
from dataclasses import replace

from rawconv.abi.c import type_names
from rawconv.abi.c.type_names import THIS_HOST, Dialect
from rawconv.abi.mangled import demangled_name
from rawconv.abi.signature import Param, Signature
from rawconv.abi.types import Integer, Opaque, Pointer, Scalar, Type

# In a mangled name these are the language's own types. Any other name is a class, whatever we know by that name.
_BUILT_IN = re.compile(r"bool|float|double|(?:(?:un)?signed )?(?:char|short|int|long|long long)")
_LONGS = {"long": 1, "unsigned long": 1, **{f"{sign}long{n}": n for sign in ("", "u") for n in (1, 2, 3, 4)}}
_MAY_TAKE_A_LONG = re.compile(
    r"^_Z(?!.*J).*(?<![PK])[lm][a-zPKS_\d]{0,64}$"
)  # J starts a pack, which is slow to demangle
_SHORT_NAME, _MOST_TRIED = 256, 16
_HIP_VECTOR_ALIGN = 32
_QUALIFIER = re.compile(r"const|volatile|restrict|__restrict|AS\d+|CL[a-z]+|CU[a-z]+")
_ARRAY_POINTER = re.compile(r"([^()]+) \([*&]\) (?:\[\d*\])+")
_FUNCTION_POINTER = re.compile(r"[^()<]+ \([*&]+\)\(.*\)")


def with_mangled_types(signature: Signature) -> Signature:
    """The signature with the types that its name declares. A name that does not fit the slots says nothing."""
    declared = demangled_name(signature.name).parameters
    if any(param.type_source not in ("size only", "object") for param in signature.params):
        return signature
    return (
        signature
        if declared is None
        else replace(signature, params=_typed_params(declared, signature.params, signature.long_size))
    )


def dialect_of(signature: Signature) -> Dialect:
    """The platform that the kernel was built on, as far as its types tell; else this one."""
    long = _long_size((param.declared or "", param.size) for param in signature.params) or signature.long_size
    vector_align = _HIP_VECTOR_ALIGN if signature.is_for_hip else THIS_HOST.vector_align
    return Dialect(long or THIS_HOST.long, vector_align=vector_align)


def long_size_in(signatures: Iterable[Signature]) -> int | None:
    """The size of `long` in the first of these kernels to take one by value. Only a few short names are tried."""
    likely = (each for each in signatures if len(each.name) < _SHORT_NAME and _MAY_TAKE_A_LONG.search(each.name))
    for signature in itertools.islice(likely, _MOST_TRIED):
        declared = demangled_name(signature.name).parameters or ()
        sizes = [param.size for param in signature.explicit]
        if len(declared) == len(sizes) and (size := _long_size(zip(declared, sizes, strict=True))):
            return size
    return None


def _long_size(sized: Iterable[tuple[str, int]]) -> int | None:
    longs = {size // _LONGS[spelling] for spelling, size in sized if spelling in _LONGS}
    return longs.pop() if longs in ({4}, {8}) else None


@functools.lru_cache(maxsize=1 << 12)  # a template's instances mostly share their parameters
def _typed_params(declared: tuple[str, ...], params: tuple[Param, ...], long: int | None) -> tuple[Param, ...]:
    slots = [index for index, param in enumerate(params) if not param.hidden and not param.is_automatic]
    if len(declared) != len(slots):
        return params
    typed = list(params)
    long = _long_size(zip(declared, (params[index].size for index in slots), strict=True)) or long
    dialect = Dialect(long or THIS_HOST.long)
    for index, spelling in zip(slots, declared, strict=True):
        param = params[index]
        found = _parameter_type(spelling, param.size, dialect)
        if isinstance(found, Opaque) and not isinstance(param.type, Opaque):
            typed[index] = replace(param, declared=spelling)  # an enum or a typedef: the object knows more
        elif _contradicts(found, param):
            return params
        else:
            typed[index] = replace(param, type=found, type_source="mangled name", declared=spelling)
    return tuple(typed)


def _contradicts(found: Type, param: Param) -> bool:
    if found.size != param.size:
        return True
    if isinstance(param.type, Scalar):
        return found != param.type
    if isinstance(param.type, Pointer):
        return not isinstance(found, Pointer)
    is_real = isinstance(found, Scalar) and found.dtype in ("float32", "float64")
    return isinstance(param.type, Integer) and is_real


@functools.lru_cache(maxsize=1 << 12)
def _parameter_type(spelling: str, size: int, dialect: Dialect) -> Type:
    found = type_of(spelling, dialect)
    if isinstance(found, Pointer) and size in (4, 8):
        return replace(found, size=size)
    # A class may share its name with one that we know, and a vector of three may be padded to four.
    if isinstance(found, Opaque) or (found.size != size and not _BUILT_IN.fullmatch(spelling)):
        return Opaque(size, spelling)
    return found


def type_of(spelling: str, dialect: Dialect, depth: int = 0) -> Type:
    name, _ = _unqualified(spelling)
    if name.endswith(("*", "&")) and not name.endswith("::*"):
        return _pointer_to(name.removesuffix("&&") if name.endswith("&&") else name[:-1], dialect, depth)
    if known := type_names.find(name, dialect):
        return type_names.integer(1) if name == "char" else known.type
    if match := _ARRAY_POINTER.fullmatch(name):
        return _pointer_to(match[1], dialect, depth)
    if _FUNCTION_POINTER.fullmatch(name) or name == "std::nullptr_t":
        return Pointer()
    return Opaque(0, name)


def _pointer_to(spelling: str, dialect: Dialect, depth: int) -> Pointer:
    name, const = _unqualified(spelling)
    # No check looks past a pointer to a pointer.
    return Pointer(None if name == "void" or depth > 1 else type_of(name, dialect, depth + 1), const=const)


def _unqualified(spelling: str) -> tuple[str, bool]:
    """The type less its trailing qualifiers, and whether const was among them."""
    words = spelling.split(" ")
    const = False
    while len(words) > 1 and _QUALIFIER.fullmatch(words[-1]):
        const |= words.pop() == "const"
    return " ".join(words), const
