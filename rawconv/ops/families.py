"""Every kernel family."""

from typing import Any

from rawconv.ops import direct, hopper, portable
from rawconv.ops.family import Family

FAMILIES: tuple[Family[Any], ...] = (*hopper.FAMILIES, *direct.FAMILIES, *portable.FAMILIES)
