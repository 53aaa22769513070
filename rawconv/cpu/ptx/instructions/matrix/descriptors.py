"""wgmma's matrix descriptors: where in shared memory each 16 bytes of an operand lie."""

import functools

import numpy as np

from rawconv.cpu.machine.values import Value
from rawconv.cpu.ptx.instructions.bulk.boxes import CHUNK, swizzled

DEPTH_BYTES = 32  # of a row of an operand, in every type

_CORE_ROWS = 8  # a core matrix is 8 rows of one chunk
_SWIZZLES = (0, 128, 64, 32)
_FIELD_MASK = (1 << 14) - 1


@functools.lru_cache(maxsize=4096)
def chunk_addresses(descriptor: int, rows: int, transposed: bool) -> Value:
    """[row, chunk of the depth]; or, for an operand that lies transposed, [depth, chunk of the rows]."""
    start, leading, stride = ((descriptor >> shift & _FIELD_MASK) * CHUNK for shift in (0, 16, 32))
    base_offset, span = descriptor >> 49 & 7, _SWIZZLES[descriptor >> 62]
    lines, chunks = (DEPTH_BYTES // 2, rows * 2 // CHUNK) if transposed else (rows, DEPTH_BYTES // CHUNK)
    core, line = np.divmod(np.arange(lines)[:, None], _CORE_ROWS)
    chunk = np.arange(chunks)
    if not span:
        down, across = (leading, stride) if transposed else (stride, leading)
        return start + core * down + line * CHUNK + chunk * across
    atom, within = np.divmod(chunk, span // CHUNK)
    return swizzled(start + core * stride + line * span + atom * leading + within * CHUNK, span, base_offset)
