"""The whole table. Importing a family enters its instructions."""

from rawconv.cpu.ptx.instructions import atomic, control, cp_async, mbarrier, mma, moves, warp, wmma  # noqa: F401
from rawconv.cpu.ptx.instructions.arithmetic import (  # noqa: F401
    bits,
    compare,
    convert,
    double,
    half,
    integer,
    single,
    video,
)
from rawconv.cpu.ptx.instructions.table import look_up, names

__all__ = ["look_up", "names"]
