"""The tensors that a problem reads and writes, and what happens to a sum before it is written."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rawconv.numerics.types import TYPES

Role = Literal["factor", "output", "epilogue"]


class Operand(NamedTuple):
    """A dense tensor. The two factors are multiplied, an output is written, and the epilogue reads the others."""

    name: str
    role: Role
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return TYPES[self.dtype].size

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize


@dataclass(frozen=True)
class Epilogue:
    """round(output_op(activation(sum * scale + bias + residual)))."""

    out_dtype: str
    scaled: bool = False
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    output_op: str | None = None
    rounding: str = "even"
    bias_dtype: str = "fp32"  # the scale's too

    @property
    def plain(self) -> bool:
        """Whether a sum goes straight to `output_op` and the rounding."""
        return not (self.scaled or self.bias or self.residual or self.activation)

    def operands(self, output: Operand, channels: int) -> list[Operand]:
        """What it reads, for an output of so many channels."""
        possible = (
            (self.bias, Operand("bias", "epilogue", (channels,), self.bias_dtype)),
            (self.scaled, Operand("scale", "epilogue", (channels,), self.bias_dtype)),
            (self.residual, Operand("residual", "epilogue", output.shape, output.dtype)),
        )
        return [operand for present, operand in possible if present]
