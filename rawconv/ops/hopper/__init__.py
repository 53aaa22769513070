"""Kernel families."""

from typing import Any

from rawconv.ops.family import Family

FAMILIES: tuple[Family[Any], ...] = ()
