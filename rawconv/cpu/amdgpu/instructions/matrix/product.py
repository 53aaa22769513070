"""What CDNA's and RDNA's matrix instructions share."""

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import Operand
from rawconv.cpu.amdgpu.instructions.arithmetic import bits
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.operands import reader
from rawconv.cpu.amdgpu.waves import Waves
from rawconv.cpu.machine.values import F32, U32, Value
from rawconv.numerics import matrix_cores, rounding
from rawconv.numerics.types import FLOATS

NAME = re.compile(
    r"v_(?P<family>mfma|smfmac|wmma|swmmac)_(?:scale_)?(?P<result>[a-z]+\d+)_(?P<size>\d+)x\d+x(?P<depth>\d+)"
    r"(?:_\d+b)?_?(?P<a>f8f6f4|[a-z]+\d+)(?:_(?P<b>fp8|bf8))?(?P<is_1k>_1k)?"
)
_WIDE = {"f16": "fp16", "bf16": "bf16", "f32": "fp32", "xf32": "tf32", "f64": "fp64"}

Chosen = Value  # the active waves, as an index
Fetch = Callable[[Waves, Chosen], Value]
Summation = Callable[[Value, Value, Value], Value]  # from [..., m, k], [..., n, k] and [..., m, n]


class Element(NamedTuple):
    """A float of the table of number types, or "int8", "uint4" and the like."""

    name: str

    @property
    def is_float(self) -> bool:
        return self.name in FLOATS

    @property
    def width(self) -> int:
        return FLOATS[self.name].bits if self.is_float else int(self.name.rpartition("t")[2])

    def values(self, data: Value) -> Value:
        if self.is_float:
            return rounding.decode(bits.items(data, self.width), FLOATS[self.name])
        return bits.integers(data, self.width, signed=self.name.startswith("int"))

    def data(self, values: Value) -> Value:
        if self.name in ("fp32", "int32"):
            return np.ascontiguousarray(values, F32 if self.is_float else np.int32).view(np.uint8)
        return np.ascontiguousarray(rounding.encode(values, FLOATS[self.name])).view(np.uint8)


def active(waves: Waves) -> Chosen:
    return slice(None) if waves.all_active else waves.active[:, 0]


def lane_values(waves: Waves, chosen: Chosen, operand: Operand, element: Element) -> Value:
    """[wave, lane, item]"""
    words = waves.vector[operand.row : operand.row + operand.count][:, chosen]
    return element.values(np.ascontiguousarray(words.transpose(1, 2, 0)).view(np.uint8))


def accumulate(total: Callable[[Value], Value], addend: Value, places: Value, shape: tuple[int, ...]) -> Value:
    """`places` gives each [lane, item] its place in the row-major result, which has that shape."""
    matrix = np.empty((len(addend), places.size), addend.dtype)
    matrix[:, places] = addend
    return total(matrix.reshape(-1, *shape)).reshape(len(addend), -1).take(places, axis=1)


class Product:
    def __init__(self, context: Context, name: re.Match[str]) -> None:
        self.context, self.name = context, name
        self.size, self.depth = int(name["size"]), int(name["depth"])
        self.spellings: tuple[str, str] = name["a"], name["b"] or name["a"]
        self.result = Element(_WIDE.get(name["result"], "int32"))
        self.is_sparse = name["family"] in ("smfmac", "swmmac")
        self.destination, self.a, self.b, self.third = context.operands[:4]
        self.c = self.destination if self.is_sparse else self.third

    def element(self, spelling: str, signed: bool = True) -> Element:
        if spelling in ("i8", "iu8", "iu4"):
            return Element(f"{'' if signed else 'u'}int{spelling[-1]}")
        return Element((_WIDE | self.context.chip.small_floats)[spelling])

    def expanded(self, waves: Waves, chosen: Chosen, kept: Value, index_set: int) -> Value:
        """A sparse A keeps two of every four items, and two bits of the third source say where each belongs."""
        count = kept.shape[2]
        indices = lane_values(waves, chosen, self.third, Element("uint2"))
        first = index_set * count % indices.shape[2]
        dense = np.zeros((*kept.shape[:2], 2 * count), kept.dtype)
        np.put_along_axis(dense, np.arange(count) // 2 * 4 + indices[..., first : first + count], kept, axis=2)
        return dense

    def summation(self, a: Element, b: Element, saturate: bool = False) -> Summation:
        if not a.is_float:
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
            return lambda waves, chosen: lane_values(waves, chosen, self.c, self.result)
        read = reader(self.c, self.name["result"])

        def constant(waves: Waves, chosen: Chosen) -> Value:
            value = self.result.values(bits.as_bytes(read(waves)))
            return np.broadcast_to(value, (*waves.shape, items))[chosen]

        return constant

    def write(self, waves: Waves, chosen: Chosen, data: Value) -> None:
        """Every lane of an active wave is written, whatever EXEC says."""
        rows = waves.vector[self.destination.row : self.destination.row + self.destination.count]
        rows[:, chosen] = data.view(U32).transpose(2, 0, 1)
