"""Matrix products. Each transposition is a layout of a pointwise convolution, so they run on its kernels."""

from collections.abc import Sequence

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.family import Algorithm, Candidate, Config, Family, Program, Source
from rawconv.kernels.portable.igemm import ImplicitGemm
from rawconv.kernels.portable.layouts import ConvLayout
from rawconv.numerics.order import Order
from rawconv.problems.conv import ConvProblem
from rawconv.problems.gemm import GemmProblem
from rawconv.runtime.device import Device

_KERNELS = ImplicitGemm()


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


class Gemm(Family[GemmProblem]):
    name = "portable_gemm"
    algorithm: Algorithm = "implicit_gemm"
    problem_type = GemmProblem

    def refusal(self, problem: GemmProblem, info: DeviceInfo) -> str | None:
        return _KERNELS.refusal(as_convolution(problem).problem, info)

    def candidates(self, problem: GemmProblem, info: DeviceInfo) -> Sequence[Candidate]:
        return _KERNELS.layout_candidates(as_convolution(problem), info)

    def build(self, problem: GemmProblem, device: Device, config: Config) -> Program:
        return _KERNELS.layout_program(as_convolution(problem), device, config)

    def order(self, problem: GemmProblem, info: DeviceInfo, config: Config) -> Order | None:
        return _KERNELS.order(as_convolution(problem).problem, info, config)

    def prebuilt(self) -> Sequence[Source]:
        return _KERNELS.prebuilt()
