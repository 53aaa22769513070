"""Kernel families for AMD's CDNA chips alone. Their speed has not been measured on a card."""

from typing import Any

from rawconv.kernels.amd.igemm import LargeTiles
from rawconv.kernels.family import Family

FAMILIES: tuple[Family[Any], ...] = (LargeTiles(),)
