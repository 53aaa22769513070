"""Kernel families that take any shape, on NVIDIA from sm_80 and on AMD."""

from typing import Any

from rawconv.ops.family import Family
from rawconv.ops.portable.direct import Direct
from rawconv.ops.portable.gemm import Gemm
from rawconv.ops.portable.igemm import ImplicitGemm
from rawconv.ops.portable.shift import Shift
from rawconv.ops.portable.tabled import TabledGemm

FAMILIES: tuple[Family[Any], ...] = (ImplicitGemm(), TabledGemm(), Direct(), Shift(), Gemm())
