"""The checks that every format's parameter list must pass."""

from collections.abc import Sequence

from rawconv.abi.signature import Param
from rawconv.errors import FormatError
from rawconv.objects.limits import MAX_PARAMS, MAX_SEGMENT_BYTES


def check_layout(params: Sequence[Param], what: str) -> None:
    """Refuse slots that overlap, or that no real kernel could have."""
    if len(params) > MAX_PARAMS:
        raise FormatError(f"{what}: has {len(params)} arguments, and the limit is {MAX_PARAMS}")
    spans = sorted((p.offset, p.size, index) for index, p in enumerate(params) if p.offset is not None)
    end = 0
    for offset, size, index in spans:
        if size and offset < end:
            raise FormatError(f"{what}: argument {index + 1} at offset {offset} overlaps the one before it")
        end = max(end, offset + size)
    end += sum(param.size for param in params if param.offset is None)
    if end > MAX_SEGMENT_BYTES:
        raise FormatError(f"{what}: its arguments take {end} bytes, and the limit is {MAX_SEGMENT_BYTES}")
