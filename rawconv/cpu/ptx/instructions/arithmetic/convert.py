"""cvt: between integers and floats of every width."""

import numpy as np

from rawconv.cpu.machine.values import F32, F64, S32, U16, U32, U64, UNSIGNED, DType, Value, any_set
from rawconv.cpu.ptx.floats import FORMATS, HALF, SINGLE, canonical, flush, round_to, saturate, to_single
from rawconv.cpu.ptx.instructions.arithmetic.half import high_half, low_half, pair_of, relu
from rawconv.cpu.ptx.instructions.table import Opcode, Operation, Semantics, instruction, pure
from rawconv.cpu.ptx.syntax import Unsupported
from rawconv.cpu.ptx.types import TYPES
from rawconv.numerics import rounding
from rawconv.numerics.rounding import TO_INTEGER, odd_sum, two_sum
from rawconv.numerics.types import BY_PTX, NumberType

_INTEGERS = "u8 u16 u32 u64 s8 s16 s32 s64"
_FLOATS = "f16 bf16 f32 f64"
_ROUNDINGS = "rn rz rm rp"
_WHOLE_ROUNDINGS = "rni rzi rmi rpi"
_TF32_ULP = np.uint32(1 << 13)
_NAN8 = np.uint8(0x7F)
_NARROW_RANGES = {"u4": (4, 0, 15), "s4": (4, -8, 7), "u2": (2, 0, 3), "s2": (2, -2, 1)}


@instruction("cvt", _INTEGERS, "sat", type_counts=(2,))
def _between_integers(opcode: Opcode) -> Semantics:
    result, source = (TYPES[name] for name in opcode.types)
    if not opcode.has("sat"):
        return pure(lambda a: a.astype(result), source, widens=True)
    lowest = max(np.iinfo(result).min, np.iinfo(source).min)
    highest = min(np.iinfo(result).max, np.iinfo(source).max)
    return pure(lambda a: np.minimum(np.maximum(a, lowest), highest).astype(result), source, widens=True)


@instruction("cvt", "u16 s16 u8 s8 s32 b32", "pack sat u4 s4 u2 s2", type_counts=(2, 3))
def _pack(opcode: Opcode) -> Semantics:
    opcode.choice("pack")
    narrow = _NARROW_RANGES.get(opcode.choice(" ".join(_NARROW_RANGES), ""))
    bits, lowest, highest = narrow or (opcode.bits, np.iinfo(opcode.dtype).min, np.iinfo(opcode.dtype).max)

    def field(value: Value) -> Value:
        return np.minimum(np.maximum(value, lowest), highest).view(U32) & (1 << bits) - 1

    if bits == 16:
        return pure(lambda a, b: field(a) << bits | field(b), S32, S32)
    return pure(lambda a, b, rest: rest << 2 * bits | field(a) << bits | field(b), S32, S32, U32)


def _integer_to_double(value: Value, mode: str | None) -> Value:
    """Rounded by `mode`; with None, to odd, ready for rounding to a narrower type."""
    if value.itemsize < 8 or mode == "rn":
        return value.astype(F64)
    high, low = (value >> 32).astype(F64) * 2.0**32, (value & 0xFFFFFFFF).astype(F64)
    if mode is None:
        return odd_sum(high, low, "rn")
    nearest, error = two_sum(high, low)
    wrong_side = {"rz": error * nearest < 0, "rm": error < 0, "rp": error > 0}[mode]
    return np.where(wrong_side, np.nextafter(nearest, np.copysign(np.inf, error)), nearest)


def _to_integer(whole: Value, result: DType, for_nan: Value) -> Value:
    limits = np.iinfo(result)
    too_high, too_low = whole >= float(limits.max + 1), whole < float(limits.min)
    converted = whole.astype(result)
    if any_set(too_high | too_low | (whole != whole)):
        converted = np.where(too_high, result.type(limits.max), np.where(too_low, result.type(limits.min), converted))
        converted = np.where(whole != whole, for_nan, converted)
    return converted


def _decoder(opcode: Opcode) -> Operation:
    """The source as float32 or float64."""
    result, source = opcode.types
    if source == "f64":
        return lambda a: a
    if source not in FORMATS:
        mode = opcode.choice(_ROUNDINGS, "rn") if result == "f64" else None
        return lambda a: _integer_to_double(a, mode)
    form = FORMATS[source]
    if opcode.has("ftz") and form is SINGLE and result != "f16":
        return lambda a: canonical(flush(a))
    return lambda a: to_single(a, form)


def _encoder(opcode: Opcode) -> Operation:
    """From float32 or float64 to the result."""
    result, source = opcode.types
    if result == "f64":
        return lambda value: value.astype(F64)
    if result not in FORMATS:
        dtype = opcode.dtype
        top_bit = np.uint64(1 << opcode.bits - 1).astype(dtype)
        for_nan = top_bit if source == "f64" or opcode.bits == 64 else dtype.type(0)
        return lambda value: _to_integer(value, dtype, for_nan)
    form, mode = FORMATS[result], opcode.choice(_ROUNDINGS, "rn")
    if opcode.has("satfinite"):
        return lambda value: round_to(np.clip(value.astype(F64), -form.largest, form.largest), form, mode)
    flushes = opcode.has("ftz") and form is SINGLE
    if source == "f64":
        return lambda value: _keep_payload(value, round_to(value, form, mode, flushes=flushes), form)
    if (result, source) == ("f32", "bf16"):  # only a shift, which leaves a NaN as it is
        return lambda value: value
    return lambda value: round_to(value, form, mode, flushes=flushes)


def _keep_payload(double: Value, rounded: Value, form: NumberType) -> Value:
    """A float64 NaN keeps its sign and the top of its payload, and becomes quiet."""
    if not any_set(is_nan := double != double):
        return rounded
    width, fraction = 8 * rounded.itemsize, form.precision - 1
    bits = double.view(U64)
    quiet = (1 << width - 1) - (1 << fraction - 1)
    nan = bits >> 63 << width - 1 | quiet | bits >> 52 - fraction & (1 << fraction) - 1
    return np.where(is_nan, nan.astype(UNSIGNED[rounded.itemsize]).view(rounded.dtype), rounded)


@instruction("cvt", "e4m3x2 e5m2x2 f32 f16x2", "rn satfinite relu", type_counts=(2,), needs="e4m3x2 e5m2x2")
def _with_fp8(opcode: Opcode) -> Semantics:
    result, source = opcode.types
    limit = relu if opcode.has("relu") else lambda value: value
    form = BY_PTX[(source if result == "f16x2" else result).removesuffix("x2")]

    def widened(byte: Value) -> Value:
        return round_to(limit(rounding.decode(byte, form)), HALF, "rn")

    def narrowed(value: Value) -> Value:
        return np.where(value != value, _NAN8, rounding.encode(limit(value), form, saturate=True)).astype(U16)

    def from_singles(high: Value, low: Value) -> Value:
        return narrowed(high) << 8 | narrowed(low)

    def from_halves(pair: Value) -> Value:
        return from_singles(to_single(high_half(pair), HALF), to_single(low_half(pair), HALF))

    if result == "f16x2":
        return pure(lambda pair: pair_of(widened(pair & 0xFF), widened(pair >> 8)), U16)
    return (
        pure(from_singles, F32, F32, widens=True, costly=True)
        if source == "f32"
        else pure(from_halves, U32, widens=True, costly=True)
    )


@instruction("cvt", "tf32 f32", "rn rz relu satfinite", type_counts=(2,), needs="tf32")
def _round_to_tensor_float(opcode: Opcode) -> Semantics:
    mode, limit = opcode.choice("rn rz"), relu if opcode.has("relu") else lambda value: value

    def operation(value: Value) -> Value:
        rounded = rounding.rounded(limit(value), BY_PTX["tf32"], mode, saturate=opcode.has("satfinite"))
        return canonical(rounded.astype(F32)).view(U32) & -_TF32_ULP

    return pure(operation, F32, costly=True)


@instruction("cvt", "tf32 f32", "rna satfinite", type_counts=(2,), needs="tf32")
def _to_tensor_float(opcode: Opcode) -> Semantics:
    """The hardware does this on the bits, which shows in what becomes of a NaN."""
    if opcode.types != ("tf32", "f32"):
        raise Unsupported("the CPU device lacks this instruction")
    saturates = opcode.has("satfinite")

    def operation(bits: Value) -> Value:
        rounded = bits + np.isfinite(bits.view(F32)) * (_TF32_ULP >> 1) & -_TF32_ULP
        return rounded - ~np.isfinite(rounded.view(F32)) * _TF32_ULP if saturates else rounded

    return pure(operation, U32, costly=True)


@instruction(
    "cvt",
    f"{_INTEGERS} {_FLOATS} f16x2 bf16x2",
    f"{_ROUNDINGS} {_WHOLE_ROUNDINGS} ftz sat relu satfinite",
    type_counts=(2,),
)
def _with_floats(opcode: Opcode) -> Semantics:
    result, source = opcode.types
    stages = [_decoder(opcode)]
    if whole := opcode.choice(_WHOLE_ROUNDINGS, ""):
        stages.append(TO_INTEGER[whole[:2]])
    if opcode.has("sat") and "f" in result:
        stages.append(saturate)
    if opcode.has("relu"):
        stages.append(relu)
    stages.append(_encoder(opcode))

    def convert(value: Value) -> Value:
        for stage in stages:
            value = stage(value)
        return value

    if result.endswith("x2"):
        return pure(lambda high, low: pair_of(convert(low), convert(high)), F32, F32, costly=True)
    return pure(convert, TYPES[source], widens=True, costly=True)
