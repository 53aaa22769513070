"""A shift convolution: each channel moves by its own offset, then a 1x1 convolution mixes them."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from rawconv.errors import ProblemError
from rawconv.numerics.types import type_name
from rawconv.problems import fields
from rawconv.problems.base import Problem

BORDERS = ("zero", "unshifted")
_UNSET: Any = None


@dataclass(frozen=True)
class ShiftProblem(Problem):
    """y[k, h, w, n] is the sum over c of x[c, h + shift_h[c], w + shift_w[c], n] * w[c, k].

    With `border="zero"`, x is zero outside the image. With "unshifted", no channel is shifted at a pixel within
    `margin` of an edge.
    """

    op: ClassVar[str] = "shift"

    n: int
    c: int
    k: int
    size: tuple[int, int]
    shift_h: tuple[int, ...] = field(repr=False)
    shift_w: tuple[int, ...] = field(repr=False)
    border: str = "zero"
    dtype: str = "fp16"
    _: KW_ONLY
    out_dtype: str = _UNSET

    def __post_init__(self) -> None:
        dtype = fields.choice("a shift convolution's dtype", type_name(self.dtype), ("fp16", "bf16", "fp32"))
        out_dtype = fields.resolve_types(dtype, None, self.out_dtype)["out_dtype"]
        fields.choice(f"out_dtype for {dtype} inputs", out_dtype, dict.fromkeys((dtype, "fp32")))
        self._set(
            n=fields.integer("n", self.n),
            c=fields.integer("c", self.c),
            k=fields.integer("k", self.k),
            size=fields.integers("size", self.size, 2),
            border=fields.choice("border", self.border, BORDERS),
            dtype=dtype,
            out_dtype=out_dtype,
        )
        for name in ("shift_h", "shift_w"):
            shifts = fields.listed(getattr(self, name))
            if shifts is None or len(shifts) != self.c:
                came = fields.quote(getattr(self, name)) if shifts is None else len(shifts)
                raise ProblemError(f"{name} needs one integer for each of the {self.c} channels, got {came}")
            self._set(**{name: fields.integers(name, shifts, self.c, -fields.LARGEST_EXTENT)})

    @property
    def margin(self) -> tuple[int, int]:
        """The largest shift along H and along W, in either direction."""
        return max(map(abs, self.shift_h)), max(map(abs, self.shift_w))

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.c, *self.size, self.n)

    @property
    def w_shape(self) -> tuple[int, ...]:
        return (self.c, self.k)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (self.k, *self.size, self.n)

    @property
    def depth(self) -> int:
        return self.c

    @property
    def out_channels(self) -> int:
        return self.k

    @property
    def label(self) -> str:
        return f"shift_n{self.n}_c{self.c}_k{self.k}_{self.size[0]}x{self.size[1]}_{self.border}"
