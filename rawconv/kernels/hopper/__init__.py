"""Kernels for Hopper (sm_90a): wgmma, fed by the tensor memory accelerator (TMA)."""

from typing import Any

from rawconv.kernels.family import Family
from rawconv.kernels.hopper.halo import HaloFamily
from rawconv.kernels.hopper.im2col import Im2colFamily
from rawconv.kernels.hopper.patch.family import PatchFamily
from rawconv.kernels.hopper.phases import PhasesFamily
from rawconv.kernels.hopper.shift import HopperShift
from rawconv.kernels.hopper.spread import SpreadFamily
from rawconv.kernels.hopper.weight_gradient.im2col import Im2colGradient
from rawconv.kernels.hopper.weight_gradient.patch import PatchGradient
from rawconv.kernels.hopper.weight_gradient.wide import WideGradient

FAMILIES: tuple[Family[Any], ...] = (
    Im2colFamily(),
    PatchFamily(),
    HaloFamily(),
    PhasesFamily(),
    SpreadFamily(),
    HopperShift(),
    Im2colGradient(),
    PatchGradient(),
    WideGradient(),
)
