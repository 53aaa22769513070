"""The gradients of thin layers that no forward kernel gives: ptx/src/direct/gradients."""

from rawconv.kernels.direct.gradients.data import DepthwiseData, StemData
from rawconv.kernels.direct.gradients.weights import ThinWeights

FAMILIES = (ThinWeights(), DepthwiseData(), StemData())
