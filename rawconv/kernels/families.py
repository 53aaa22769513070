"""Every kernel family."""

from typing import Any

from rawconv.kernels import amd, direct, hopper, portable
from rawconv.kernels.direct import gradients
from rawconv.kernels.family import Family

FAMILIES: tuple[Family[Any], ...] = (
    *hopper.FAMILIES,
    *direct.FAMILIES,
    *gradients.FAMILIES,
    *amd.FAMILIES,
    *portable.FAMILIES,
)
