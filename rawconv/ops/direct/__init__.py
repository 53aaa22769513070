"""Kernels for NVIDIA GPUs where channels are too few for a tiled matrix product, and memory is the limit."""

from rawconv.ops.direct.banded import Banded
from rawconv.ops.direct.blocks import Blocks
from rawconv.ops.direct.depthwise import Depthwise
from rawconv.ops.direct.gather import Gather
from rawconv.ops.direct.planes import Planes
from rawconv.ops.direct.scatter import Scatter

FAMILIES = (Gather(), Planes(), Depthwise(), Scatter(), Blocks(), Banded())
