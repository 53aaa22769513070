"""How x and the gradient of y reach a weight-gradient kernel."""

import math
from dataclasses import dataclass

from rawconv.kernels.arguments import round_up
from rawconv.kernels.family import Buffers, Step
from rawconv.kernels.hopper.common import CHUNK
from rawconv.kernels.hopper.operands import Operands, Repack
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device
from rawconv.runtime.launcher import Launcher

CHUNK_ELEMENTS = CHUNK // 2


def _repack_y(problem: ConvProblem) -> Repack | None:
    if problem.layout == "nhwc" and problem.k % CHUNK_ELEMENTS == 0:
        return None
    plane = math.prod(problem.out_size)
    pixel_stride, channel_stride = (1, plane) if problem.layout == "nchw" else (problem.k, 1)
    return Repack(problem.n, (plane,), problem.k, plane * problem.k, (pixel_stride,), channel_stride, problem.itemsize)


@dataclass(frozen=True)
class Factors(Operands):
    """y takes the place that the weights have in a forward convolution."""

    @classmethod
    def as_they_lie(cls, problem: ConvProblem) -> "Factors":
        return cls(problem, None, None)

    @classmethod
    def from_forward(cls, operands: Operands) -> "Factors":
        """Channels-last, with x prepared as the forward convolution has it."""
        return cls(operands.problem, operands.input, _repack_y(operands.problem))

    def steps(self, launcher: Launcher | None, buffers: Buffers) -> list[Step]:
        return super().steps(launcher, buffers._replace(w=buffers.y))

    def y_array(self, device: Device, buffers: Buffers, *shape: int) -> DeviceArray:
        """The channels-last y, with its images and pixels seen as `shape`."""
        address = buffers.workspace if self.weights else buffers.y
        return DeviceArray.at(device, address, (*shape, round_up(self.problem.k, CHUNK_ELEMENTS)), self.problem.dtype)
