"""CDNA's MFMA. Lane l holds row l % size of block l / size, and further lanes hold the next stretches of k."""

import functools

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import INLINE_FLOATS, Operand, Part, Unsupported
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.matrix import product
from rawconv.cpu.amdgpu.instructions.matrix.product import Chosen, Element, Fetch, Product
from rawconv.cpu.amdgpu.instructions.operands import reader
from rawconv.cpu.amdgpu.waves import Step, Waves
from rawconv.cpu.machine.values import F64, Value
from rawconv.numerics import rounding
from rawconv.numerics.types import FLOATS

_FORMATS = ("fp8", "bf8", "fp6", "bf6", "fp4")  # of an f8f6f4 operand, by its cbsz or blgp
_LANE = np.arange(64)
_B_LANES = (_LANE, _LANE % 32, _LANE % 32 + 32, (_LANE + 16) % 64, *(_LANE % 16 + 16 * row for row in range(4)))
_SCALED_TOGETHER = 32  # elements along k
_FLOAT_EXPONENT = Part(23, 8)


@functools.cache
def _places(size: int, blocks: int, is_double: bool) -> Value:
    lane, item = np.ogrid[:64, : blocks * size * size // 64]
    group, groups = lane // size, 64 // size
    if size == 4:
        block, row = (group % 4, group // 4) if is_double else (group, item)
    else:
        height, per_block = 1 if is_double else 4, size * size // 64
        block, within = np.divmod(item, per_block)
        row = height * (groups * (within // height) + group) + within % height
    return (block * size + row) * size + lane % size


def _in_doubles(left: Value, right: Value, addend: Value) -> Value:
    """Scaled factors are of no small type any more. gfx950's sums are assumed to be rounded once, as here."""
    return left @ right.swapaxes(-1, -2) + addend


class _Mfma(Product):
    @property
    def items(self) -> int:
        return self.destination.count * 32 // self.result.width

    @property
    def blocks(self) -> int:
        return 64 * self.items // self.size**2

    def factor(self, operand: Operand, element: Element, lanes: Value = _LANE, index_set: int | None = None) -> Fetch:
        """[wave, block, row, k]. Of eight registers, four cover the first half of k and four the second."""
        halves, blocks = 2 if operand.count == 8 else 1, self.blocks

        def fetch(waves: Waves, chosen: Chosen) -> Value:
            values = product.lane_values(waves, chosen, operand, element)
            values = values if index_set is None else self.expanded(waves, chosen, values, index_set)
            values = values if lanes is _LANE else values[:, lanes]
            stretches = values.reshape(len(values), -1, blocks, self.size, halves, values.shape[2] // halves)
            return stretches.transpose(0, 2, 3, 4, 1, 5).reshape(len(values), blocks, self.size, self.depth)

        return fetch

    def scaled(self, fetch: Fetch, index: int, low_bits: int, high_bits: int) -> Fetch:
        operand = self.context[f"scale{index}"]
        byte = (high_bits >> index & 1) << 1 | low_bits >> index & 1
        is_float = operand.file == "inline" and operand.number in INLINE_FLOATS
        read = reader(operand._replace(part=_FLOAT_EXPONENT if is_float else Part(8 * byte, 8)), "b32")

        def scale(waves: Waves, chosen: Chosen) -> Value:
            factors = rounding.decode(np.broadcast_to(read(waves), waves.shape)[chosen], FLOATS["e8m0"]).astype(F64)
            by_row = factors.reshape(len(factors), 1, -1, self.size).swapaxes(-1, -2)
            return fetch(waves, chosen) * np.repeat(by_row, _SCALED_TOGETHER, axis=-1)

        return scale

    def broadcast(self, cbsz: int, abid: int) -> Value:
        """The lanes that A is read from, when one block stands for its 2^cbsz neighbours."""
        if not cbsz or self.blocks == 1:
            return _LANE
        block = _LANE // self.size
        return _LANE + self.size * ((block >> cbsz << cbsz | abid % (1 << cbsz)) - block) & 63

    def factors(self, cbsz: int, abid: int, blgp: int) -> tuple[Fetch, Fetch, product.Summation]:
        """Each kind of instruction gives those three fields another meaning."""
        if self.name["a"] == "f8f6f4":
            if max(cbsz, blgp) >= len(_FORMATS):
                raise Unsupported("an operand's format")
            self.spellings = _FORMATS[cbsz], _FORMATS[blgp]
        a, b = map(self.element, self.spellings)
        if self.is_sparse and self.b.count == 8:
            raise Unsupported("the layout of its A, which could not be confirmed")
        if self.is_sparse:
            left, right = self.factor(self.a, a, index_set=0 if cbsz else abid), self.factor(self.b, b)
        elif self.name["a"] in ("f8f6f4", "f64"):
            left, right = self.factor(self.a, a), self.factor(self.b, b)
        else:
            left, right = self.factor(self.a, a, self.broadcast(cbsz, abid)), self.factor(self.b, b, _B_LANES[blgp])
        if not self.context.get("scale0"):
            return left, right, self.summation(a, b)
        selection = self.context.take("op_sel"), self.context.take("op_sel_hi")
        return self.scaled(left, 0, *selection), self.scaled(right, 1, *selection), _in_doubles

    def step(self) -> Step:
        is_double, shape = self.result.name == "fp64", (self.blocks, self.size, self.size)
        cbsz, abid, blgp = map(self.context.take, ("cbsz", "abid", "blgp"))
        left, right, total = self.factors(cbsz, abid, blgp)
        negated = blgp if is_double and self.context.chip.cdna > 2 else 0
        fetches, places = (left, right, self.addend(self.items)), _places(self.size, self.blocks, is_double)

        def step(waves: Waves) -> None:
            chosen = product.active(waves)
            values = (fetch(waves, chosen) for fetch in fetches)
            a, b, c = (-each if negated >> i & 1 else each for i, each in enumerate(values))
            result = product.accumulate(functools.partial(total, a, b), c, places, shape)
            self.write(waves, chosen, self.result.data(result))

        return step


def build(context: Context) -> Step | None:
    name = product.NAME.fullmatch(context.name)
    return _Mfma(context, name).step() if name and context.chip.cdna else None
