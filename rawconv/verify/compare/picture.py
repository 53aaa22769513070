"""A PNG of where the errors are."""

import math
import os
import struct
import zlib

import numpy as np
from numpy.typing import NDArray

from rawconv.storage import write_atomically

MAX_SIDE = 1024  # cells
MIN_SIDE = 256  # pixels; small arrays are magnified
RIGHT = (232, 236, 240)
SOME_WRONG = (245, 160, 60)
ALL_WRONG = (190, 20, 30)


def save(path: str | os.PathLike[str], mask: NDArray[np.bool_]) -> None:
    wrong, cells = _shrink(_as_plane(mask))
    share = (wrong / cells)[..., None]
    colours = np.where(share > 0, np.array(SOME_WRONG) * (1 - share) + np.array(ALL_WRONG) * share, RIGHT)
    zoom = max(1, MIN_SIDE // max(wrong.shape))
    write_atomically(path, _encode_png(colours.astype(np.uint8).repeat(zoom, axis=0).repeat(zoom, axis=1)))


def _as_plane(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Leading axes run down and trailing axes across, split where the picture is squarest. A vector is wrapped."""
    shape = [length for length in mask.shape if length != 1]
    if len(shape) < 2 or not mask.size:
        width = 1 << (max(mask.size - 1, 0).bit_length() + 1) // 2
        return np.pad(mask.reshape(-1), (0, -mask.size % width if mask.size else 1)).reshape(-1, width)
    heights = [math.prod(shape[:split]) for split in range(1, len(shape))]
    return mask.reshape(min(heights, key=lambda height: max(height, mask.size // height)), -1)


def _shrink(plane: NDArray[np.bool_]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each cell, its wrong elements and all its elements: one wrong element in millions stays visible."""
    height, width = plane.shape
    row_step, column_step = -(-height // MAX_SIDE), -(-width // MAX_SIDE)
    rows, columns = np.arange(0, height, row_step), np.arange(0, width, column_step)
    wrong = np.array([np.add.reduceat(plane[row : row + row_step].sum(axis=0), columns) for row in rows])
    return wrong, np.outer(np.diff(rows, append=height), np.diff(columns, append=width))


def _encode_png(pixels: NDArray[np.uint8]) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, _ = pixels.shape
    bit_depth, truecolour = 8, 2
    header = struct.pack(">IIBBBBB", width, height, bit_depth, truecolour, 0, 0, 0)
    unfiltered = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each row starts with its filter, 0
    body = zlib.compress(unfiltered.tobytes())
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", body) + chunk(b"IEND", b"")
