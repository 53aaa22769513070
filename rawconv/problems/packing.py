"""Moving host arrays into and out of the packed layouts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv.errors import ProblemError
from rawconv.problems import fields
from rawconv.problems.conv import VECTORS, layout_name


def _checked(array: Any, least_axes: int) -> NDArray[Any]:
    host: NDArray[Any] = np.asarray(array)
    if host.ndim < least_axes:
        raise ProblemError(f"expected an array with at least {least_axes} axes, got shape {host.shape}")
    return host


def pack_channels(array: Any, vector: int) -> NDArray[Any]:
    """N,C,*size to N,C/vector,*size,vector; likewise a filter. Zero channels fill the last vector."""
    host = _checked(array, 3)
    if fields.integer("vector", vector) not in VECTORS[1:]:
        raise ProblemError(f"vector must be 4, 16 or 32, got {vector}")
    outer, channels, *size = host.shape
    if missing := -channels % vector:
        host = np.concatenate([host, np.zeros((outer, missing, *size), host.dtype)], axis=1)
    return np.ascontiguousarray(np.moveaxis(host.reshape(outer, host.shape[1] // vector, vector, *size), 2, -1))


def unpack_channels(array: Any, *, channels: int | None = None) -> NDArray[Any]:
    """N,C/vector,*size,vector to N,C,*size. `channels` drops those that packing added."""
    host = _checked(array, 4)
    outer, vectors, *size, vector = host.shape
    if channels is not None and fields.integer("channels", channels) > vectors * vector:
        raise ProblemError(f"an array of shape {host.shape} holds {vectors * vector} channels, not {channels}")
    return np.ascontiguousarray(np.moveaxis(host, -1, 2).reshape(outer, vectors * vector, *size)[:, :channels])


def pack_filter(w: Any, *, layout: str = "nchw", vector: int = 1) -> NDArray[Any]:
    """A filter in `layout` to C,*filter,K, or with `vector` to C/vector,*filter,K,vector."""
    host = _checked(w, 3)
    if layout_name(layout) == "nhwc":
        host = np.moveaxis(host, -1, 1)
    if vector == 1:
        return np.ascontiguousarray(np.moveaxis(host, 0, -1))
    return np.ascontiguousarray(np.moveaxis(pack_channels(host, vector), 0, -2))


def unpack_filter(w: Any, *, layout: str = "nchw", vector: int = 1) -> NDArray[Any]:
    """The inverse of `pack_filter`."""
    if vector == 1:
        host = np.moveaxis(_checked(w, 3), -1, 0)
    else:
        host = _checked(w, 4)
        if host.shape[-1] != vector:
            raise ProblemError(f"a filter packed with vector={vector} cannot have shape {host.shape}")
        host = unpack_channels(np.moveaxis(host, -2, 0))
    return np.ascontiguousarray(np.moveaxis(host, 1, -1) if layout_name(layout) == "nhwc" else host)
