"""RDNA's WMMA. Lane l holds row l % 16: on gfx11 all of it, repeated in every 16 lanes, and on gfx12 a part of it."""

import functools

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import Operand, Unsupported
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.matrix import product
from rawconv.cpu.amdgpu.instructions.matrix.product import Chosen, Element, Fetch, Product
from rawconv.cpu.amdgpu.waves import Step, Waves
from rawconv.cpu.machine.values import F32, Value

_SIZE = 16


@functools.cache
def _places(generation: int, width: int) -> Value:
    lane, item = np.ogrid[:width, : _SIZE * _SIZE // width]
    group = lane // _SIZE
    row = width // _SIZE * item + group if generation == 11 else 8 * (group % 2) + 4 * (group // 2) + item
    return _SIZE * row + lane % _SIZE


def _check_repeats(waves: Waves, operand: Operand) -> None:
    words = waves.vector[operand.row : operand.row + operand.count, :, : 2 * _SIZE]
    if (differs := (words != np.tile(words[..., :_SIZE], 2)).any(axis=0) & waves.active).any():
        raise waves.fault(f"lanes 16 to 31 of {operand} must repeat lanes 0 to 15", differs)


def _by_halves(total: product.Summation) -> product.Summation:
    """For a B of two matrices: the first gives the result's even rows, and the second its odd ones."""

    def halves(left: Value, right: Value, addend: Value) -> Value:
        rows = [total(left[:, odd::2], right[:, odd], addend[:, odd::2]) for odd in (0, 1)]
        return np.stack(rows, axis=2).reshape(addend.shape)

    return halves


class _Wmma(Product):
    @property
    def has_two_b(self) -> bool:
        """AMD's guide has every 16 lanes repeat B, but MIOpen's wide waves put another in lanes 16 to 31."""
        return self.context.chip.generation == 11 and self.context.width == 64

    def factor(self, operand: Operand, element: Element, negated: list[int], index_set: int | None = None) -> Fetch:
        """[wave, row, k], with k in an order that A and B share. `negated` is for the even items and the odd ones."""
        signs = F32.type(1) - 2 * np.array(negated, F32) if element.is_float and any(negated) else None

        def fetch(waves: Waves, chosen: Chosen) -> Value:
            values = product.lane_values(waves, chosen, operand, element)
            values = values if signs is None else values * np.resize(signs, values.shape[2])
            if self.has_two_b and operand is self.b:
                return values[:, : 2 * _SIZE].reshape(len(values), 2, _SIZE, self.depth)
            if self.context.chip.generation == 11:
                _check_repeats(waves, operand)
            values = values if index_set is None else self.expanded(waves, chosen, values, index_set)
            stretches = values.reshape(len(values), -1, _SIZE, values.shape[2])[:, : self.depth // values.shape[2]]
            return stretches.swapaxes(1, 2).reshape(len(values), _SIZE, self.depth)

        return fetch

    def step(self) -> Step:
        context, generation = self.context, self.context.chip.generation
        if self.is_sparse and context.width == 64 and (self.name["a"], self.depth) == ("iu4", 32):
            raise Unsupported("64 lanes")
        low, high, selected, _ = map(context.take, ("neg", "neg_hi", "op_sel", "op_sel_hi"))
        a, b = (self.element(spelling, signed=bool(low >> i & 1)) for i, spelling in enumerate(self.spellings))
        left = self.factor(self.a, a, [low & 1, high & 1], selected if self.is_sparse else None)
        right = self.factor(self.b, b, [low >> 1 & 1, high >> 1 & 1])
        total, places = self.summation(a, b, bool(context.take("clamp"))), _places(generation, context.width)
        total = _by_halves(total) if self.has_two_b else total
        is_spaced = generation == 11 and self.result.width == 16  # one result a register, in the half that op_sel names
        used = slice(selected >> 2, None, 2) if is_spaced else slice(None)
        negates_addend, takes_size = (a.is_float and bits & 4 for bits in (low, high))  # Tensile sets one on integers
        # gfx11 needs the factors only in the first 32 lanes, and MIOpen disables the rest. All get their results.
        sources = 2 * _SIZE if generation == 11 else context.width
        addend = self.addend(places.shape[1] << is_spaced)

        def step(waves: Waves) -> None:
            if not waves.all_lanes and (disabled := (waves.active & ~waves.lanes)[:, :sources]).any():
                raise waves.fault("WMMA needs every lane that holds its factors enabled", disabled)
            chosen = product.active(waves)
            c = addend(waves, chosen)[..., used]
            c = np.abs(c) if takes_size else c
            add_to = functools.partial(total, left(waves, chosen), right(waves, chosen))
            data = self.result.data(product.accumulate(add_to, -c if negates_addend else c, places, (_SIZE, _SIZE)))
            if is_spaced:
                halves = product.lane_values(waves, chosen, self.destination, Element("uint16")).astype(np.uint16)
                halves[..., used] = data.view(np.uint16)
                data = halves.view(np.uint8)
            self.write(waves, chosen, data)

        return step


def build(context: Context) -> Step | None:
    name = product.NAME.fullmatch(context.name)
    return _Wmma(context, name).step() if name and context.chip.is_rdna else None
