"""Kernels for Hopper (sm_90a): wgmma, fed by the tensor memory accelerator."""

from typing import Any

from rawconv.ops.family import Family
from rawconv.ops.hopper.halo import HaloFamily
from rawconv.ops.hopper.im2col import Im2colFamily
from rawconv.ops.hopper.patch import PatchFamily
from rawconv.ops.hopper.shift import HopperShift

FAMILIES: tuple[Family[Any], ...] = (Im2colFamily(), PatchFamily(), HaloFamily(), HopperShift())
