"""The arrays inside a framework's pool, which is one allocation to the driver."""

import gc
import sys


def block_at(address: int) -> tuple[int, int] | None:
    """The start and size of the live array's memory that holds the address, if PyTorch or CuPy gave that out."""
    return next(((start, size) for start, size in (*_torch(), *_cupy()) if start <= address < start + size), None)


def _torch() -> list[tuple[int, int]]:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized() or cuda.get_allocator_backend() != "native":
        return []
    blocks = []
    for segment in cuda.memory_snapshot():
        start = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                blocks.append((start, block["requested_size"]))
            start += block["size"]
    return blocks


def _cupy() -> list[tuple[int, int]]:
    """Its pool answers no questions, and rounds sizes up, so the arrays themselves are asked."""
    kind = getattr(sys.modules.get("cupy"), "ndarray", None)
    arrays = [each for each in gc.get_objects() if type(each) is kind] if kind else []
    return [(array.data.ptr, array.nbytes) for array in arrays if array.base is None]
