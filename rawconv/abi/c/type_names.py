"""The type names that a prototype may use without defining them, and how C lays types out."""

import ctypes
from collections.abc import Sequence

from rawconv.abi.types import Array, Field, Integer, Opaque, Scalar, Struct, TensorMapType, Type, Vector

_LARGEST_VECTOR_ALIGNMENT = 16
_LONG = ctypes.sizeof(ctypes.c_long)  # device code follows the host: 4 on Windows
INTEGER_WORDS = frozenset({"signed", "unsigned", "char", "short", "int", "long", "__int128"})


def integer(size: int, *, signed: bool = True) -> Scalar:
    return Scalar(f"{'' if signed else 'u'}int{8 * size}", size)


def from_words(words: Sequence[str]) -> Scalar | Integer | None:
    """The type that some of INTEGER_WORDS spell, in any order."""
    if list(words) == ["char"]:
        return Integer(1)  # signed on x86, unsigned on Arm
    signs = [word for word in words if word.endswith("signed")]
    rest = " ".join(sorted(word for word in words if word not in signs))
    sizes = {"": 4, "int": 4, "char": 1, "short": 2, "int short": 2, "long": _LONG, "int long": _LONG}
    sizes |= {"long long": 8, "int long long": 8, "__int128": 16}
    if len(signs) > 1 or rest not in sizes:
        return None
    return integer(sizes[rest], signed=signs != ["unsigned"])


def _built_in() -> dict[str, Type]:
    half, bfloat16, single = Scalar("float16", 2), Scalar("bfloat16", 2), Scalar("float32", 4)
    double = Scalar("float64", 8)
    spellings: dict[str, Type] = {
        "bool _Bool": Scalar("bool", 1),
        "float": single,
        "double": double,
        "half __half _Float16 __fp16": half,
        "__nv_bfloat16 nv_bfloat16 __hip_bfloat16 hip_bfloat16 __bf16 bfloat16": bfloat16,
        "__nv_fp8_e4m3 __hip_fp8_e4m3": Scalar("float8_e4m3fn", 1),
        "__nv_fp8_e5m2 __hip_fp8_e5m2": Scalar("float8_e5m2", 1),
        "__hip_fp8_e4m3_fnuz": Scalar("float8_e4m3fnuz", 1),
        "__hip_fp8_e5m2_fnuz": Scalar("float8_e5m2fnuz", 1),
        "half2 __half2": Vector(half, 2),
        "__nv_bfloat162 nv_bfloat162 __hip_bfloat162": Vector(bfloat16, 2),
        "cuComplex cuFloatComplex hipFloatComplex": Vector(single, 2),
        "cuDoubleComplex hipDoubleComplex": Vector(double, 2),
        "dim3": Vector(integer(4, signed=False), 3),
        "size_t uintptr_t cudaTextureObject_t cudaSurfaceObject_t": integer(8, signed=False),
        "ssize_t ptrdiff_t intptr_t": integer(8),
        "CUdeviceptr": Integer(8, maybe_pointer=True),
        "CUtensorMap CUtensorMap_st": TensorMapType(),
    }
    names = {name: kind for group, kind in spellings.items() for name in group.split()}
    elements = {"float": single, "double": double}
    for word, size in {"char": 1, "short": 2, "int": 4, "long": _LONG, "longlong": 8}.items():
        elements[word], elements[f"u{word}"] = integer(size), integer(size, signed=False)
        names[f"int{8 * size}_t"], names[f"uint{8 * size}_t"] = elements[word], elements[f"u{word}"]
        names[f"u{word}"] = elements[f"u{word}"]
    for word, element in elements.items():
        names |= {f"{word}{count}": Vector(element, count) for count in range(1, 5)}
    return names


BUILT_IN = _built_in()


def alignment(kind: Type, tensor_map: int = 64) -> int:
    """`tensor_map` is CUtensorMap's alignment: 64 in the headers of CUDA 12, and 128 in those of 13."""
    match kind:
        case Struct():
            return kind.align
        case Array():
            return alignment(kind.element, tensor_map)
        case Vector():
            return kind.element.size if kind.count == 3 else min(kind.size, _LARGEST_VECTOR_ALIGNMENT)
        case TensorMapType():
            return tensor_map
        case Opaque():
            return 1
    return kind.size


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def lay_out(name: str, members: Sequence[tuple[str, Type, int]], align: int = 1, *, union: bool = False) -> Struct:
    """A struct from each member's name, type and alignment."""
    fields, end = [], 0
    for member, kind, member_align in members:
        offset = 0 if union else round_up(end, member_align)
        fields.append(Field(member, offset, kind))
        end, align = max(end, offset + kind.size), max(align, member_align)
    return Struct(name, tuple(fields), round_up(max(end, 1), align), align)
