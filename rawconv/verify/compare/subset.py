"""A reference cut down to some of its elements."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv.errors import ArgumentError
from rawconv.verify import numbers


@dataclass(frozen=True)
class Subset:
    """It has the fields of a sampled reference."""

    shape: tuple[int, ...]
    indices: NDArray[np.intp]
    values: NDArray[Any]
    exact: Any = None
    bound: Any = None
    rms: Any = None
    axes: Any = None
    hardware: str | None = None


def subset(expected: Any, is_reference: bool, where: Any) -> Subset:
    values, mask = numbers.to_host(expected.values if is_reference else expected), numbers.to_host(where)
    fields: dict[str, Any] = {
        name: getattr(expected, name, None) if is_reference else None for name in Subset.__dataclass_fields__
    }
    sampled = fields["indices"] is not None
    shape = tuple(expected.shape) if sampled else values.shape
    if mask.dtype != bool or mask.shape != shape:
        raise ArgumentError(f"where must be a mask of bool {shape}, like the reference; got {mask.dtype} {mask.shape}")
    kept = np.flatnonzero(mask.ravel()[fields["indices"]] if sampled else mask)
    if not len(kept):
        raise ArgumentError("where selects none of the reference's elements, so there is nothing to compare")
    for name in ("exact", "bound", "rms"):
        if fields[name] is not None:
            fields[name] = np.broadcast_to(fields[name], values.shape).flat[kept]
    indices = fields["indices"][kept] if sampled else kept
    fields.update(shape=shape, indices=indices, values=values.flat[kept])
    return Subset(**fields)
