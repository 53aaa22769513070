"""The one table of C and C++ type names, for prototypes, mangled names and debug information."""

import ctypes
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from rawconv.abi.types import Array, Integer, Opaque, Scalar, Struct, TensorMapType, Type, Vector
from rawconv.numerics.types import TYPES

INTEGER_WORDS = frozenset({"signed", "unsigned", "char", "short", "int", "long", "__int128"})


class Dialect(NamedTuple):
    """What differs between the platforms that an object may have been built on."""

    long: int = ctypes.sizeof(ctypes.c_long)  # device code follows the host: 4 on Windows
    tensor_map_align: int = 64  # 128 in the headers of CUDA 13
    vector_align: int = 16  # the most that a vector gets: 32 in HIP


THIS_HOST = Dialect()


class Known(NamedTuple):
    type: Type
    align: int


_NUMBERS = {
    "fp64": "double _Float64",
    "fp32": "float _Float32",
    "fp16": "__half half _Float16 __fp16 nv_half float16_t c10::Half at::Half cutlass::half_t cute::half_t Eigen::half",
    "bf16": (
        "__nv_bfloat16 nv_bfloat16 __hip_bfloat16 hip_bfloat16 __bf16 bfloat16 bfloat16_t c10::BFloat16 at::BFloat16 "
        "cutlass::bfloat16_t cute::bfloat16_t Eigen::bfloat16"
    ),
    "e4m3": "__nv_fp8_e4m3 __hip_fp8_e4m3 c10::Float8_e4m3fn at::Float8_e4m3fn cutlass::float_e4m3_t",
    "e5m2": "__nv_fp8_e5m2 __hip_fp8_e5m2 c10::Float8_e5m2 at::Float8_e5m2 cutlass::float_e5m2_t",
    "e4m3fnuz": "__hip_fp8_e4m3_fnuz c10::Float8_e4m3fnuz at::Float8_e4m3fnuz",
    "e5m2fnuz": "__hip_fp8_e5m2_fnuz c10::Float8_e5m2fnuz at::Float8_e5m2fnuz",
    "int8": "int8_t int_least8_t",
    "uint8": "uint8_t uint_least8_t u_int8_t uchar char8_t byte __nv_fp8_storage_t",
    "int16": "int16_t int_least16_t",
    "uint16": "uint16_t uint_least16_t u_int16_t ushort char16_t",
    "int32": "int32_t int_least32_t wchar_t",
    "uint32": "uint32_t uint_least32_t u_int32_t uint char32_t",
    "int64": "int64_t int_least64_t intmax_t ssize_t ptrdiff_t intptr_t",
    "uint64": (
        "uint64_t uint_least64_t u_int64_t uintmax_t ulonglong size_t uintptr_t "
        "cudaTextureObject_t cudaSurfaceObject_t CUtexObject CUsurfObject"
    ),
}
_PACKED = {
    ("fp16", 2): "half2 __half2 nv_half2",
    ("bf16", 2): "__nv_bfloat162 nv_bfloat162 __hip_bfloat162",
    ("fp32", 2): "cuComplex cuFloatComplex hipComplex hipFloatComplex",
    ("fp64", 2): "cuDoubleComplex hipDoubleComplex",
    ("uint32", 3): "dim3",
    **{
        (name + kind, count): " ".join(f"__{vendor}_fp8x{count}_{name}{suffix}" for vendor in vendors)
        for name in ("e4m3", "e5m2")
        for kind, suffix, vendors in (("", "", ("nv", "hip")), ("fnuz", "_fnuz", ("hip",)))
        for count in (2, 4)
    },
}
_STANDARD_NAMESPACE = re.compile(r"^(::)?(cuda::(__\w+::)?)?std::(__\w+::)?|^::")
_VECTOR = re.compile(r"HIP_vector_type<([\w ]+), ?(\d{1,2})[uU]?>|([\w ]+) vector\[(\d{1,2})\]")
_COMPLEX_CLASS = re.compile(r"(?:(std|cuda|thrust|c10|cutlass)(?:::\w+)*::)?complex<([\w:]+)>")
_COMPLEX_NUMBER = re.compile(r"(float|double) (?:complex|_Complex)")


def integer(size: int, *, signed: bool = True) -> Scalar:
    return Scalar(f"{'' if signed else 'u'}int{8 * size}", size)


def number(name: str) -> Scalar:
    """The type of a row in the table of number types."""
    return Scalar(TYPES[name].numpy, TYPES[name].size)


def find(name: str, dialect: Dialect) -> Known | None:
    """The built-in or library type with this name."""
    words = name.split()
    if words and INTEGER_WORDS.issuperset(words):
        kind = _from_words(words, dialect.long)
        return Known(kind, kind.size) if kind else None
    if found := _table(dialect).get(_STANDARD_NAMESPACE.sub("", name)):
        return found
    if match := _VECTOR.fullmatch(name):
        element = find(match[1] or match[3], dialect)
        if element and isinstance(element.type, Scalar | Integer):
            vector = Vector(signed_if_unknown(element.type), int(match[2] or match[4]))
            return Known(vector, alignment(vector, dialect))
    if match := _COMPLEX_NUMBER.fullmatch(name):
        return _complex(match[1], dialect, aligned_whole=False)
    if match := _COMPLEX_CLASS.fullmatch(name):
        return _complex(match[2], dialect, aligned_whole=match[1] not in ("std", "cutlass"))
    return None


def find_class(name: str, size: int) -> Type | None:
    """The type that a class stands for. Debug information may give its name without the namespace."""
    for dialect in (Dialect(long=8), Dialect(long=4)):
        known = find(_qualified_names().get(name, name), dialect)
        if known and known.type.size == size and not _is_integer(known.type):
            return known.type
    return None


def _is_integer(kind: Type) -> bool:
    return isinstance(kind, Integer) or (isinstance(kind, Scalar) and kind.dtype.startswith(("int", "uint", "bool")))


@functools.cache
def _qualified_names() -> dict[str, str]:
    return {name.rpartition("::")[2]: name for name in _table(Dialect()) if "::" in name}


def signed_if_unknown(kind: Scalar | Integer) -> Scalar:
    return integer(kind.size) if isinstance(kind, Integer) else kind


def _complex(part_name: str, dialect: Dialect, *, aligned_whole: bool) -> Known | None:
    part = find(part_name, dialect)
    if part is None or not isinstance(part.type, Scalar) or "float" not in part.type.dtype:
        return None
    size = 2 * part.type.size
    kind = Scalar(f"complex{8 * size}", size) if size >= 8 else Vector(part.type, 2)
    return Known(kind, size if aligned_whole else part.align)


def _from_words(words: Sequence[str], long: int) -> Scalar | Integer | None:
    """The type that some of INTEGER_WORDS spell, in any order."""
    if list(words) == ["char"]:
        return Integer(1)  # signed on x86, unsigned on Arm
    signs = [word for word in words if word.endswith("signed")]
    rest = " ".join(sorted(word for word in words if word not in signs))
    sizes = {"": 4, "int": 4, "char": 1, "short": 2, "int short": 2, "long": long, "int long": long}
    sizes |= {"long long": 8, "int long long": 8, "__int128": 16}
    if len(signs) > 1 or rest not in sizes:
        return None
    return integer(sizes[rest], signed=signs != ["unsigned"])


@functools.cache
def _table(dialect: Dialect) -> dict[str, Known]:
    groups: dict[str, Type] = {
        **{names: number(row) for row, names in _NUMBERS.items()},
        **{names: Vector(number(row), count) for (row, count), names in _PACKED.items()},
        "bool _Bool": Scalar("bool", 1),
        "ulong": integer(dialect.long, signed=False),
        "__int128_t": integer(16),
        "__uint128_t": integer(16, signed=False),
        "CUdeviceptr hipDeviceptr_t": Integer(8, maybe_pointer=True),
        "CUtensorMap CUtensorMap_st": TensorMapType(),
    }
    types = {name: kind for names, kind in groups.items() for name in names.split()}
    elements = {"float": number("fp32"), "double": number("fp64")}
    for stem, size in {"char": 1, "short": 2, "int": 4, "long": dialect.long, "longlong": 8}.items():
        elements[stem], elements[f"u{stem}"] = integer(size), integer(size, signed=False)
    for stem, element in elements.items():
        types |= {f"{stem}{count}": Vector(element, count) for count in range(1, 5)}
    table = {name: Known(kind, alignment(kind, dialect)) for name, kind in types.items()}
    for stem in ("long", "ulong", "longlong", "ulonglong", "double"):
        table |= {f"{stem}4_{align}a": Known(types[f"{stem}4"], align) for align in (16, 32)}
    return table


def alignment(kind: Type, dialect: Dialect = THIS_HOST) -> int:
    match kind:
        case Struct():
            return kind.align
        case Array():
            return alignment(kind.element, dialect)
        case Vector():
            return kind.element.size if kind.count == 3 else min(kind.size, dialect.vector_align)
        case TensorMapType():
            return dialect.tensor_map_align
        case Opaque():
            return 1
    return kind.size
