"""MFMA and WMMA: D = A * B + C, with each matrix spread over the lanes of a wave. `numerics` has the sums."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import Operand, Part, Unsupported
from rawconv.cpu.amdgpu.instructions.arithmetic import bits
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.operands import reader
from rawconv.cpu.amdgpu.waves import Step, Waves
from rawconv.cpu.machine.values import F32, F64, U32, Value
from rawconv.numerics import matrix_cores, rounding
from rawconv.numerics.types import FLOATS

_NAME = re.compile(
    r"v_(?P<family>mfma|wmma)_(?:scale_)?(?P<result>[a-z]+\d+)_(?P<size>\d+)x\d+x(?P<depth>\d+)(?:_\d+b)?_?"
    r"(?P<a>f8f6f4|[a-z]+\d+)(?:_(?P<b>fp8|bf8))?(?P<is_1k>_1k)?"
)
_WIDE = {"f16": "fp16", "bf16": "bf16", "f32": "fp32", "xf32": "tf32", "f64": "fp64"}
_FORMATS = ("fp8", "bf8", "fp6", "bf6", "fp4")  # of an f8f6f4 operand, by its cbsz or blgp
_LANE = np.arange(64)
_B_LANES = (_LANE, _LANE % 32, _LANE % 32 + 32, (_LANE + 16) % 64, *(_LANE % 16 + 16 * row for row in range(4)))
_SCALED_TOGETHER = 32  # elements along k

Chosen = Value  # the active waves, as an index
Fetch = Callable[[Waves, Chosen], Value]


class Element(NamedTuple):
    """A type of the numerics table, or "int8", "uint4" and the like."""

    name: str

    @property
    def width(self) -> int:
        return FLOATS[self.name].bits if self.name in FLOATS else int(self.name.rpartition("t")[2])

    def values(self, data: Value) -> Value:
        if self.name in FLOATS:
            return rounding.decode(bits.items(data, self.width), FLOATS[self.name])
        return bits.integers(data, self.width, signed=self.name.startswith("int"))

    def data(self, values: Value) -> Value:
        if self.name in FLOATS:
            return np.ascontiguousarray(rounding.encode(values, FLOATS[self.name])).view(np.uint8)
        return np.ascontiguousarray(values, np.int32).view(np.uint8)


def _lane_values(waves: Waves, chosen: Chosen, operand: Operand, element: Element) -> Value:
    """[wave, lane, item]"""
    words = waves.vector[operand.row : operand.row + operand.count][:, chosen]
    return element.values(np.ascontiguousarray(words.transpose(1, 2, 0)).view(np.uint8))


class _Product:
    """What the two families share. Their layouts are in the subclasses."""

    def __init__(self, context: Context, name: re.Match[str]) -> None:
        self.context, self.name = context, name
        self.size, self.depth = int(name["size"]), int(name["depth"])
        self.result = Element(_WIDE.get(name["result"], "int32"))
        self.destination, self.a, self.b, self.c = context.operands[:4]

    def element(self, spelling: str, signed: bool = True) -> Element:
        if spelling in ("i8", "iu8", "iu4"):
            return Element(f"{'' if signed else 'u'}int{spelling[-1]}")
        return Element((_WIDE | self.context.chip.small_floats)[spelling])

    def summation(self, a: Element, b: Element, saturate: bool = False) -> Callable[[Value, Value, Value], Value]:
        """From [..., m, k], [..., n, k] and [..., m, n]."""
        if a.name not in FLOATS:
            limit = 2**31 if saturate else 2**62

            def add_integers(left: Value, right: Value, addend: Value) -> Value:
                product = left.astype(F32) @ right.astype(F32).swapaxes(-1, -2)  # exact: it stays below 2^24
                return np.clip(product.astype(np.int64) + addend, -limit, limit - 1)

            return add_integers
        unit = matrix_cores.unit(self.context.chip.name, a.name, b.name, sums=self.result.name)
        if self.context.chip.cdna == 2 and a.name == "bf16" and not self.name["is_1k"]:
            unit = dataclasses.replace(unit, block=2)
        return lambda left, right, addend: matrix_cores.multiply_add(left, right.swapaxes(-1, -2), addend, unit)

    def addend(self, items: int) -> Fetch:
        """[wave, lane, item]"""
        if self.c.is_vector:
            return lambda waves, chosen: _lane_values(waves, chosen, self.c, self.result)
        read = reader(self.c, self.name["result"])

        def constant(waves: Waves, chosen: Chosen) -> Value:
            value = self.result.values(bits.as_bytes(read(waves)))
            return np.broadcast_to(value, (*waves.shape, items))[chosen]

        return constant

    def write(self, waves: Waves, chosen: Chosen, data: Value) -> None:
        """Every lane of an active wave is written, whatever EXEC says."""
        rows = waves.vector[self.destination.row : self.destination.row + self.destination.count]
        rows[:, chosen] = data.view(U32).transpose(2, 0, 1)


def _active(waves: Waves) -> Chosen:
    return slice(None) if waves.all_active else waves.active[:, 0]


def _accumulate(total: Callable[[Value], Value], addend: Value, places: Value, shape: tuple[int, ...]) -> Value:
    """`places` gives each [lane, item] its place in the row-major result, which has that shape."""
    matrix = np.empty((len(addend), places.size), addend.dtype)
    matrix[:, places] = addend
    return total(matrix.reshape(-1, *shape)).reshape(len(addend), -1).take(places, axis=1)


@functools.cache
def _mfma_places(size: int, blocks: int, is_double: bool) -> Value:
    lane, item = np.ogrid[:64, : blocks * size * size // 64]
    group, groups = lane // size, 64 // size
    if size == 4:
        block, row = (group % 4, group // 4) if is_double else (group, item)
    else:
        height, per_block = 1 if is_double else 4, size * size // 64
        block, within = np.divmod(item, per_block)
        row = height * (groups * (within // height) + group) + within % height
    return (block * size + row) * size + lane % size


class _Mfma(_Product):
    """Lane l holds row l % size of block l / size, and further lanes hold the next stretches of k."""

    def factor(self, operand: Operand, element: Element, blocks: int, lanes: Value) -> Fetch:
        is_mixed_fp8 = self.name["a"] == "f8f6f4" and element.width == 8

        def fetch(waves: Waves, chosen: Chosen) -> Value:
            values = _lane_values(waves, chosen, operand, element)
            values = values if lanes is _LANE else values[:, lanes]
            # With 32 bytes a lane, the first four registers cover the first half of k, and the others the second.
            stretches = values.reshape(
                len(values), -1, blocks, self.size, 1 + is_mixed_fp8, values.shape[2] >> is_mixed_fp8
            )
            return stretches.transpose(0, 2, 3, 4, 1, 5).reshape(len(values), blocks, self.size, self.depth)

        return fetch

    def scaled(self, fetch: Fetch, index: int, low_bits: int, high_bits: int) -> Fetch:
        operand = self.context[f"scale{index}"]
        byte = (high_bits >> index & 1) << 1 | low_bits >> index & 1
        is_float = operand.file == "inline" and "." in operand.name  # then its exponent counts
        read = reader(operand._replace(part=Part(23 if is_float else 8 * byte, 8)), "b32")

        def scale(waves: Waves, chosen: Chosen) -> Value:
            factors = rounding.decode(np.broadcast_to(read(waves), waves.shape)[chosen], FLOATS["e8m0"]).astype(F64)
            by_row = factors.reshape(len(factors), 1, -1, self.size).swapaxes(-1, -2)
            return fetch(waves, chosen) * np.repeat(by_row, _SCALED_TOGETHER, axis=-1)

        return scale

    def step(self) -> Step:
        context, is_double = self.context, self.result.name == "fp64"
        items = self.destination.count >> is_double
        blocks = 64 * items // self.size**2
        spread, source, permutation = map(context.take, ("cbsz", "abid", "blgp"))
        a_lanes = b_lanes = _LANE
        spellings, signs = (self.name["a"], self.name["b"] or self.name["a"]), 0
        if self.name["a"] == "f8f6f4":
            if max(spread, permutation) >= len(_FORMATS):
                raise Unsupported("an operand's format")
            spellings = _FORMATS[spread], _FORMATS[permutation]
        elif is_double:
            signs = permutation if context.chip.cdna > 2 else 0
        else:
            b_lanes = _B_LANES[permutation]
            if spread and blocks > 1:  # one block of A stands for its 2^cbsz neighbours
                block = _LANE // self.size
                a_lanes = _LANE + self.size * ((block >> spread << spread | source % (1 << spread)) - block) & 63
        a, b = map(self.element, spellings)
        left, right = self.factor(self.a, a, blocks, a_lanes), self.factor(self.b, b, blocks, b_lanes)
        total = self.summation(a, b)
        if context.get("scale0"):
            selection = context.take("op_sel"), context.take("op_sel_hi")
            left, right, total = self.scaled(left, 0, *selection), self.scaled(right, 1, *selection), _in_doubles
        addend, places = self.addend(items), _mfma_places(self.size, blocks, is_double)

        def step(waves: Waves) -> None:
            chosen = _active(waves)
            x, y, z = (fetch(waves, chosen) for fetch in (left, right, addend))
            x, y, z = (-values if signs >> i & 1 else values for i, values in enumerate((x, y, z)))
            result = _accumulate(functools.partial(total, x, y), z, places, (blocks, self.size, self.size))
            self.write(waves, chosen, self.result.data(result))

        return step


def _in_doubles(left: Value, right: Value, addend: Value) -> Value:
    """Scaled factors are of no small type any more. gfx950's sums are assumed to be rounded once, as here."""
    return left @ right.swapaxes(-1, -2) + addend


@functools.cache
def _wmma_places(generation: int, width: int) -> Value:
    lane, item = np.ogrid[:width, : 256 // width]
    group = lane // 16
    row = width // 16 * item + group if generation == 11 else 8 * (group % 2) + 4 * (group // 2) + item
    return 16 * row + lane % 16


class _Wmma(_Product):
    """Lane l holds row l % 16: on gfx11 all of it, repeated in every 16 lanes, and on gfx12 a stretch of it."""

    def factor(self, operand: Operand, element: Element, signs: list[int]) -> Fetch:
        def fetch(waves: Waves, chosen: Chosen) -> Value:
            if self.context.chip.generation == 11:
                self.check_repeats(waves, operand)
            values = _lane_values(waves, chosen, operand, element)
            if -1 in signs:
                values = values * np.resize(F32.type(signs), values.shape[2])
            stretches = values.reshape(len(values), -1, 16, values.shape[2])[:, : self.depth // values.shape[2]]
            return stretches.swapaxes(1, 2).reshape(len(values), 16, self.depth)

        return fetch

    def check_repeats(self, waves: Waves, operand: Operand) -> None:
        words = waves.vector[operand.row : operand.row + operand.count]
        if (differs := (words != np.tile(words[..., :16], waves.width // 16)).any(axis=0) & waves.active).any():
            raise waves.fault(f"every 16 lanes of {operand} must repeat lanes 0 to 15", differs)

    def step(self) -> Step:
        context, generation = self.context, self.context.chip.generation
        low, high, is_upper = context.take("neg"), context.take("neg_hi"), context.take("op_sel") >> 2
        context.take("op_sel_hi")
        spellings = self.name["a"], self.name["b"] or self.name["a"]
        a, b = (self.element(spelling, bool(low >> i & 1)) for i, spelling in enumerate(spellings))
        signs = [[1 - 2 * (flags >> i & 1) * (a.name in FLOATS) for flags in (low, high)] for i in range(2)]
        left, right = self.factor(self.a, a, signs[0]), self.factor(self.b, b, signs[1])
        total, places = self.summation(a, b, bool(context.take("clamp"))), _wmma_places(generation, context.width)
        is_spaced = generation == 11 and self.result.width == 16  # one result a register, in the half that op_sel names
        used = slice(is_upper, None, 2) if is_spaced else slice(None)
        addend = self.addend(places.shape[1] << is_spaced)

        def step(waves: Waves) -> None:
            if not waves.all_lanes and (disabled := waves.active & ~waves.lanes).any():
                raise waves.fault("WMMA needs every lane of the wave enabled", disabled)
            chosen = _active(waves)
            z = addend(waves, chosen)[..., used]
            z = np.abs(z) if high & 4 else z
            product = functools.partial(total, left(waves, chosen), right(waves, chosen))
            data = self.result.data(_accumulate(product, -z if low & 4 else z, places, (16, 16)))
            if is_spaced:
                halves = _lane_values(waves, chosen, self.destination, Element("uint16")).astype(np.uint16)
                halves[..., used] = data.view(np.uint16)
                data = halves.view(np.uint8)
            self.write(waves, chosen, data)

        return step


def product(context: Context) -> Step | None:
    if not (name := _NAME.fullmatch(context.name)):
        return None
    return (_Mfma if name["family"] == "mfma" else _Wmma)(context, name).step()


BUILDERS = (product,)
