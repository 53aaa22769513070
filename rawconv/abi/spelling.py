"""Types as C text, for messages and listings."""

from rawconv.abi.signature import Param
from rawconv.abi.types import Array, BitField, Integer, Opaque, Pointer, Scalar, Struct, TensorMapType, Type, Vector

_C_NAMES = {
    "int32": "int",
    "uint32": "unsigned",
    "float16": "half",
    "float32": "float",
    "float64": "double",
    "complex64": "complex<float>",
    "complex128": "complex<double>",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 64)},
}
_VECTOR_STEMS = {
    "int8": "char",
    "uint8": "uchar",
    "int16": "short",
    "uint16": "ushort",
    "int32": "int",
    "uint32": "uint",
    "int64": "longlong",
    "uint64": "ulonglong",
    "float16": "half",
    "float32": "float",
    "float64": "double",
}


def spell(type_: Type) -> str:
    """`const float*`, `int[4]`; and in words where little is known: `32-bit integer`, `12 bytes`."""
    match type_:
        case Scalar(dtype=dtype):
            return _C_NAMES.get(dtype, dtype)
        case Integer(size=size, maybe_pointer=maybe_pointer):
            return f"pointer or {8 * size}-bit integer" if maybe_pointer else f"{8 * size}-bit integer"
        case BitField(base=base, width=width):
            return f"{spell(base)} : {width}"
        case Pointer(pointee=Pointer() as pointee, const=const):
            return f"{spell(pointee)}{' const' if const else ''}*"
        case Pointer(pointee=pointee, const=const):
            return f"{'const ' if const else ''}{'void' if pointee is None else spell(pointee)}*"
        case Array():
            extents = ""
            while isinstance(type_, Array):
                extents += f"[{type_.count}]"
                type_ = type_.element
            return spell(type_) + extents
        case Vector(element=element, count=count):
            return f"{_VECTOR_STEMS.get(element.dtype, element.dtype + 'x')}{count}"
        case Struct(name=name):
            return name or "struct"
        case TensorMapType():
            return "CUtensorMap"
        case Opaque(size=size, name=name):
            return name or ("1 byte" if size == 1 else f"{size} bytes")


def declare(param: Param) -> str:
    """`const float* x`, or only the type if the parameter has no name."""
    return f"{spell(param.type)} {param.name}" if param.name else spell(param.type)
