"""Matrix products. Each transposition is a layout of a pointwise convolution, so they run on its kernels."""

from rawconv.kernels.portable.igemm import WindowedFamily
from rawconv.kernels.portable.layouts import ConvLayout
from rawconv.problems.conv import ConvProblem
from rawconv.problems.gemm import GemmProblem


def as_convolution(problem: GemmProblem) -> ConvLayout:
    convolution = ConvProblem(
        n=1,
        c=problem.k,
        k=problem.n,
        size=(1, 1, problem.m),
        filter=(1, 1, 1),
        dtype=problem.dtype,
        layout="nchw" if problem.trans_a else "nhwc",
        filter_layout=None if problem.trans_b else "crsk",
        precision=problem.precision,
        out_dtype=problem.out_dtype,
    )
    return ConvLayout(convolution, out_layout="nhwc")


class Gemm(WindowedFamily[GemmProblem]):
    name = "portable_gemm"
    problem_type = GemmProblem

    def layout_of(self, problem: GemmProblem) -> ConvLayout:
        return as_convolution(problem)
