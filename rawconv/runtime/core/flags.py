"""A caller's include folders and defines, for a compiler."""

import os
from collections.abc import Mapping
from typing import Any

from rawconv.errors import ArgumentError


def several(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | os.PathLike) else list(values or ())


def define_flags(defines: Mapping[str, Any]) -> list[str]:
    if not isinstance(defines, Mapping):
        raise ArgumentError(f'got {type(defines).__name__} as defines, expected a dict such as {{"TILE": 64}}')
    flags = []
    for name, value in defines.items():
        flags.append(f"-D{name}" if value is None else f"-D{name}={int(value) if isinstance(value, bool) else value}")
    return flags
