"""Completing a signature with the offsets that a driver reports."""

from collections.abc import Sequence
from dataclasses import replace

from rawconv.abi.signature import Signature
from rawconv.errors import LoadError
from rawconv.text import shortened


def place(signature: Signature, layout: Sequence[tuple[int, int]]) -> Signature:
    """Fill the offsets that depend on the target from each parameter's (offset, size), and check the others."""
    name = shortened(signature.name)
    if len(layout) != len(signature.params):
        raise LoadError(f"{name}: the object has {len(signature.params)} parameters, but the driver sees {len(layout)}")
    params = []
    for number, (param, (offset, size)) in enumerate(zip(signature.params, layout, strict=True), 1):
        if size != param.size or param.offset not in (None, offset):
            raise LoadError(
                f"{name}, argument {number}: the object has {param.size} bytes at offset {param.offset}, "
                f"but the driver has {size} bytes at offset {offset}"
            )
        params.append(replace(param, offset=offset))
    placed = replace(signature, params=tuple(params))
    return placed if placed.segment_size is not None else replace(placed, segment_size=placed.size)
