"""The whole table. Importing a family enters its instructions."""

from rawconv.cpu.ptx.instructions import atomic, cluster, control, cp_async, mbarrier, moves, warp  # noqa: F401
from rawconv.cpu.ptx.instructions.arithmetic import bits, compare, convert, double, half, integer, single, video  # noqa: F401
from rawconv.cpu.ptx.instructions.bulk import copies, tma  # noqa: F401
from rawconv.cpu.ptx.instructions.matrix import mma, tiles, wgmma, wmma  # noqa: F401
from rawconv.cpu.ptx.instructions.table import look_up, names

__all__ = ["look_up", "names"]
