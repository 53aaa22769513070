"""Kernels for NVIDIA GPUs where channels are too few for a tiled matrix product, and memory is the limit."""

from rawconv.kernels.direct.banded import Banded
from rawconv.kernels.direct.blocks import Blocks
from rawconv.kernels.direct.depthwise import Depthwise
from rawconv.kernels.direct.gather import Gather
from rawconv.kernels.direct.planes import Planes
from rawconv.kernels.direct.scatter import Scatter

FAMILIES = (Gather(), Planes(), Depthwise(), Scatter(), Blocks(), Banded())
