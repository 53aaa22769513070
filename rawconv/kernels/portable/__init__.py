"""Kernel families that take any shape, on NVIDIA from sm_80 and on AMD."""

from typing import Any

from rawconv.kernels.family import Family
from rawconv.kernels.portable.direct import Direct
from rawconv.kernels.portable.gemm import Gemm
from rawconv.kernels.portable.gradients.data import DataGradient, DirectDataGradient
from rawconv.kernels.portable.gradients.weights import DirectWeightGradient, WeightGradient
from rawconv.kernels.portable.igemm import ImplicitGemm
from rawconv.kernels.portable.shift import Shift
from rawconv.kernels.portable.tabled import TabledGemm

FAMILIES: tuple[Family[Any], ...] = (
    *(ImplicitGemm(), TabledGemm(), Direct(), Shift(), Gemm()),
    *(DataGradient(), DirectDataGradient(), WeightGradient(), DirectWeightGradient()),
)
