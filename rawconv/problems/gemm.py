"""A matrix product."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from rawconv.errors import ProblemError
from rawconv.problems import fields
from rawconv.problems.base import Problem

_UNSET: Any = None


@dataclass(frozen=True)
class GemmProblem(Problem):
    """y (m, n) = a (m, k) times b (k, n), all row-major. `trans_a` stores a as (k, m), and `trans_b` b as (n, k).

    A plan takes a as its x, and b as its w.
    """

    op: ClassVar[str] = "gemm"

    m: int
    n: int
    k: int
    trans_a: bool = False
    trans_b: bool = False
    dtype: str = "fp16"
    _: KW_ONLY
    precision: str | None = None
    out_dtype: str = _UNSET

    def __post_init__(self) -> None:
        self._set(
            m=fields.integer("m", self.m),
            n=fields.integer("n", self.n),
            k=fields.integer("k", self.k),
            trans_a=fields.flag("trans_a", self.trans_a),
            trans_b=fields.flag("trans_b", self.trans_b),
            **fields.resolve_types(self.dtype, self.precision, self.out_dtype),
        )
        if self.out_dtype == "int8":
            raise ProblemError("a matrix product has no int8 output; a 1x1 convolution with a scale does")

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.k, self.m) if self.trans_a else (self.m, self.k)

    @property
    def w_shape(self) -> tuple[int, ...]:
        return (self.n, self.k) if self.trans_b else (self.k, self.n)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (self.m, self.n)

    @property
    def depth(self) -> int:
        return self.k

    @property
    def out_channels(self) -> int:
        return self.n

    @property
    def label(self) -> str:
        transpositions = "".join("t" if transposed else "n" for transposed in (self.trans_a, self.trans_b))
        return f"gemm_m{self.m}_n{self.n}_k{self.k}_{transpositions}"
