"""The whole table. Importing a family enters its instructions."""

from rawconv.cpu.instructions import (  # noqa: F401
    asynchronous,
    atomic,
    bits,
    compare,
    control,
    convert,
    double,
    fragments,
    half,
    integer,
    moves,
    phases,
    single,
    tensor,
    video,
    warp,
)
from rawconv.cpu.instructions.table import look_up, names

__all__ = ["look_up", "names"]
