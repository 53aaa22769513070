"""Parameter types from a kernel's mangled name. They never move or resize a slot."""

import functools
import re
from dataclasses import replace

from rawconv.abi.mangled import demangled_name
from rawconv.abi.signature import Param, Signature
from rawconv.abi.types import Integer, Opaque, Pointer, Scalar, TensorMapType, Type, Vector

_SPELLINGS = {
    Scalar("bool", 1): "bool",
    Scalar("int8", 1): "char, signed char",
    Scalar("uint8", 1): "unsigned char, char8_t, std::byte",
    Scalar("int16", 2): "short",
    Scalar("uint16", 2): "unsigned short, char16_t",
    Scalar("int32", 4): "int, wchar_t",
    Scalar("uint32", 4): "unsigned int, char32_t",
    Scalar("int64", 8): "long, long long",
    Scalar("uint64", 8): "unsigned long, unsigned long long",
    Scalar("float16", 2): "__half, half, _Float16, c10::Half, cutlass::half_t",
    Scalar("bfloat16", 2): (
        "__nv_bfloat16, __hip_bfloat16, hip_bfloat16, __bf16, std::bfloat16_t, c10::BFloat16, cutlass::bfloat16_t"
    ),
    Scalar("float32", 4): "float, _Float32",
    Scalar("float64", 8): "double, _Float64",
    Scalar("float8_e4m3fn", 1): "__nv_fp8_e4m3, __hip_fp8_e4m3, c10::Float8_e4m3fn, cutlass::float_e4m3_t",
    Scalar("float8_e5m2", 1): "__nv_fp8_e5m2, __hip_fp8_e5m2, c10::Float8_e5m2, cutlass::float_e5m2_t",
    Scalar("float8_e4m3fnuz", 1): "__hip_fp8_e4m3_fnuz, c10::Float8_e4m3fnuz",
    Scalar("float8_e5m2fnuz", 1): "__hip_fp8_e5m2_fnuz, c10::Float8_e5m2fnuz",
}
_SCALARS = {name: scalar for scalar, names in _SPELLINGS.items() for name in names.split(", ")}
_VECTOR_STEMS = {
    "char": "char",
    "uchar": "unsigned char",
    "short": "short",
    "ushort": "unsigned short",
    "int": "int",
    "uint": "unsigned int",
    "long": "long",
    "ulong": "unsigned long",
    "longlong": "long long",
    "ulonglong": "unsigned long long",
    "float": "float",
    "double": "double",
}
_NAMED: dict[str, Type] = {
    **_SCALARS,
    **{f"{stem}{n}": Vector(_SCALARS[name], n) for stem, name in _VECTOR_STEMS.items() for n in (1, 2, 3, 4)},
    "dim3": Vector(_SCALARS["unsigned int"], 3),
    "__half2": Vector(_SCALARS["__half"], 2),
    "__nv_bfloat162": Vector(_SCALARS["__nv_bfloat16"], 2),
    "__hip_bfloat162": Vector(_SCALARS["__nv_bfloat16"], 2),
    "CUtensorMap_st": TensorMapType(),
    "CUtensorMap": TensorMapType(),
}
_COMPLEX_TYPES = {"float": Scalar("complex64", 8), "double": Scalar("complex128", 16)}
_WINDOWS_LONGS = {"long": _SCALARS["int"], "unsigned long": _SCALARS["unsigned int"]}

_QUALIFIER = re.compile(r"const|volatile|restrict|__restrict|AS\d+|CL[a-z]+|CU[a-z]+")
_VECTOR = re.compile(r"HIP_vector_type<([\w ]+), (\d{1,2})u?>|([\w ]+) vector\[(\d{1,2})\]")
_ALIGNED_VECTOR = re.compile(r"([a-z]+4)_(?:16|32)a")
_COMPLEX = re.compile(r"(?:std|cuda::std|thrust|c10|cutlass)(?:::\w+)*::complex<(float|double)>")
_ARRAY_POINTER = re.compile(r"([^()]+) \([*&]\) (?:\[\d*\])+")
_FUNCTION_POINTER = re.compile(r"[^()<]+ \([*&]+\)\(.*\)")


def with_mangled_types(signature: Signature) -> Signature:
    """The signature with the types that its name declares. A name that does not fit the slots says nothing."""
    declared = demangled_name(signature.name).parameters
    return signature if declared is None else replace(signature, params=_typed_params(declared, signature.params))


@functools.lru_cache(maxsize=1 << 12)  # a template's instances mostly share their parameters
def _typed_params(declared: tuple[str, ...], params: tuple[Param, ...]) -> tuple[Param, ...]:
    slots = [index for index, param in enumerate(params) if not param.hidden and not param.is_automatic]
    if len(declared) != len(slots):
        return params
    typed = list(params)
    for index, spelling in zip(slots, declared, strict=True):
        param = params[index]
        found = _parameter_type(spelling, param.size)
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
def _parameter_type(spelling: str, size: int) -> Type:
    found = _type_of(spelling)
    if isinstance(found, Pointer) and size in (4, 8):
        return replace(found, size=size)
    if size == 4 and spelling in _WINDOWS_LONGS:
        return _WINDOWS_LONGS[spelling]
    # A class may share its name with one that we know, and a vector of three may be padded to four.
    is_builtin = isinstance(found, Scalar) and "::" not in spelling and spelling != "half"
    if isinstance(found, Opaque) or (found.size != size and not is_builtin):
        return Opaque(size, spelling)
    return found


def _type_of(spelling: str, depth: int = 0) -> Type:
    name, _ = _unqualified(spelling)
    if name.endswith(("*", "&")) and not name.endswith("::*"):
        return _pointer_to(name.removesuffix("&&") if name.endswith("&&") else name[:-1], depth)
    if name in _NAMED:
        return _NAMED[name]
    if match := _ARRAY_POINTER.fullmatch(name):
        return _pointer_to(match[1], depth)
    if _FUNCTION_POINTER.fullmatch(name) or name == "std::nullptr_t":
        return Pointer()
    if (match := _VECTOR.fullmatch(name)) and (element := _SCALARS.get(match[1] or match[3])):
        return Vector(element, int(match[2] or match[4]))
    if (match := _ALIGNED_VECTOR.fullmatch(name)) and match[1] in _NAMED:
        return _NAMED[match[1]]
    if match := _COMPLEX.fullmatch(name):
        return _COMPLEX_TYPES[match[1]]
    return Opaque(0, name)


def _pointer_to(spelling: str, depth: int) -> Pointer:
    name, const = _unqualified(spelling)
    # No check looks past a pointer to a pointer.
    return Pointer(None if name == "void" or depth > 1 else _type_of(name, depth + 1), const=const)


def _unqualified(spelling: str) -> tuple[str, bool]:
    """The type less its trailing qualifiers, and whether const was among them."""
    words = spelling.split(" ")
    const = False
    while len(words) > 1 and _QUALIFIER.fullmatch(words[-1]):
        const |= words.pop() == "const"
    return " ".join(words), const
