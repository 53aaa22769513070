"""Getting the input and the weights into the form that TMA reads, repacking them where they are not."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

from rawconv.kernels import sources
from rawconv.kernels.arguments import INDEX_LIMIT, WORKSPACE_ALIGNMENT, ceil_div, divisor, pointer, round_up
from rawconv.kernels.family import Buffers, Source, Step
from rawconv.kernels.hopper.common import CHUNK, TARGET, Format, prototype, weight_run
from rawconv.kernels.pitches import weight_pitches
from rawconv.numerics.types import TYPES
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device
from rawconv.runtime.launcher import Launcher
from rawconv.runtime.tensor_maps import TensorMap, tensor_map

_THREADS = 256
_AXES = 4
_TILE_PIXELS = 128
_TILE_BYTES = 128
_LEAST_RUN = 16  # elements in the narrowest swizzle


@cache
def repack_source(itemsize: int) -> Source:
    return Source(f"hopper_repack_{8 * itemsize}bit", "hopper/repack.cu", TARGET, (("ELEMENT_BYTES", itemsize),))


class Repack(NamedTuple):
    """A strided tensor of images, pixels and channels, to be written channels-last. Strides count elements."""

    images: int
    size: tuple[int, ...]
    channels: int
    image_stride: int
    strides: tuple[int, ...]
    channel_stride: int
    itemsize: int
    even_first: bool = False
    split: bool = False
    start: int = 0  # of the first element, where strides run backwards
    run: int = 1  # 32-bit channels may come in runs of so many,
    run_stride: int = 0  # this far apart

    @property
    def pixels(self) -> int:
        return self.images * math.prod(self.size)

    @property
    def row(self) -> int:
        return round_up(self.channels, (1 + self.even_first) * CHUNK // self.itemsize)

    @property
    def nbytes(self) -> int:
        return round_up((1 + self.split) * self.pixels * self.row * self.itemsize, WORKSPACE_ALIGNMENT)

    @property
    def moved_bytes(self) -> int:
        """Read and written. Pixels that a stride skips share their sectors with those that it keeps."""
        source = self.images * self.image_stride * self.itemsize
        # Reversed channels-last filters are read a few elements to a sector.
        scattered = self.start > 0 and self.channel_stride > 1 and abs(self.strides[-1]) > 1
        return self.nbytes + max(self.nbytes * (3 if scattered else 1), source if self.channel_stride > 1 else 0)

    @property
    def channel_tiles(self) -> int:
        return ceil_div(self.row * self.itemsize, _TILE_BYTES)

    @property
    def blocks(self) -> int:
        if self.channel_stride == 1:
            return ceil_div(self.pixels * self.row * self.itemsize, _TILE_PIXELS * _TILE_BYTES)
        return ceil_div(self.pixels, _TILE_PIXELS) * self.channel_tiles

    def job(self, source: int, target: int) -> dict[str, Any]:
        """The `RepackJob` struct."""
        missing = _AXES - len(self.size)
        return {
            "source": pointer(source + self.start * self.itemsize),
            "target": pointer(target),
            "image_stride": self.image_stride,
            "channel_stride": self.channel_stride,
            "run_stride": self.run_stride,
            "run": divisor(self.run),
            "stride": [*self.strides[::-1], *[0] * missing],
            "size": [divisor(extent) for extent in (*self.size[::-1], *[1] * missing)],
            "channel_tiles": divisor(self.channel_tiles),
            "pixels": self.pixels,
            "channels": self.channels,
            "row_chunks": divisor(self.row * self.itemsize // CHUNK),
            "even_first": int(self.even_first),
            "split": int(self.split),
            "blocks": self.blocks,
        }


def _repack_input(problem: ConvProblem) -> tuple[Repack, ConvProblem]:
    """Also the problem that remains: an axis on which a one-tap filter skips pixels keeps only those that it reads."""
    skips = [
        stride if (taps, left, right) == (1, 0, 0) else 1
        for stride, taps, left, right in zip(
            problem.stride, problem.filter, problem.pad_left, problem.pad_right, strict=True
        )
    ]
    size = tuple(ceil_div(extent, skip) for extent, skip in zip(problem.size, skips, strict=True))
    plane = math.prod(problem.size)
    pixel_stride, channel_stride = (1, plane) if problem.layout == "nchw" else (problem.c, 1)
    strides = tuple(skip * pixel_stride * math.prod(problem.size[axis + 1 :]) for axis, skip in enumerate(skips))
    stride = tuple(stride // skip for stride, skip in zip(problem.stride, skips, strict=True))
    repack = Repack(problem.n, size, problem.c, plane * problem.c, strides, channel_stride, problem.itemsize)
    return repack, problem.restated(size=size, stride=stride)


def _repack_weights(problem: ConvProblem, even_first: bool) -> Repack | None:
    channels, taps, split = problem.c // problem.groups, math.prod(problem.filter), problem.math == "fp32"
    if problem.filter_layout == "crsk":
        filter_stride, tap_stride, channel_stride = 1, problem.k, taps * problem.k
    elif problem.layout == "nchw" and taps > 1:
        filter_stride, tap_stride, channel_stride = taps * channels, 1, taps
    elif channels * problem.itemsize % CHUNK or even_first or split:
        filter_stride, tap_stride, channel_stride = taps * channels, channels, 1
    else:
        return None
    return Repack(
        problem.k, (taps,), channels, filter_stride, (tap_stride,), channel_stride, problem.itemsize, even_first, split
    )


def _repack_reversed(gradient: ConvProblem, even_first: bool) -> Repack:
    """The filters of the forward convolution that gives a data gradient: transposed, with their taps reversed."""
    pitches, taps = weight_pitches(gradient), math.prod(gradient.filter)
    filters, channels = gradient.k // gradient.groups, gradient.c // gradient.groups
    return Repack(
        images=gradient.groups,
        size=(channels, taps),
        channels=filters,
        image_stride=filters * pitches.filter,
        strides=(pitches.channel, -pitches.tap),
        channel_stride=pitches.filter,
        itemsize=gradient.itemsize,
        even_first=even_first,
        split=gradient.math == "fp32",
        start=(taps - 1) * pitches.tap,
    )


@dataclass(frozen=True)
class Operands:
    """Which of a problem's operands are repacked into the workspace, weights first."""

    problem: ConvProblem  # as the main kernel sees it
    input: Repack | None
    weights: Repack | None
    gradient: ConvProblem | None = None  # the data gradient that `problem` restates

    @classmethod
    def channels_last(cls, problem: ConvProblem) -> "Operands":
        """For a kernel that reads its input through TMA."""
        weights = _repack_weights(problem, even_first=False)
        if problem.layout == "nhwc" and problem.c * problem.itemsize % CHUNK == 0:
            return cls(problem, None, weights)
        repack, remaining = _repack_input(problem)
        return cls(remaining, repack, weights)

    @classmethod
    def planar(cls, problem: ConvProblem) -> "Operands":
        """For a kernel that transposes a channels-first input itself, in words that may hold two pixels."""
        words_straddle_planes = math.prod(problem.size) * problem.itemsize % 4 != 0
        return cls(problem, None, _repack_weights(problem, even_first=words_straddle_planes))

    @classmethod
    def folded(cls, problem: ConvProblem) -> "Operands | None":
        """Where 2D windows tile the image, as in a patch embedding, their taps can count as channels."""
        plain = (
            problem.dims == 2 and problem.groups == 1 and problem.filter_layout is None and problem.dilation == (1, 1)
        )
        tiled = tuple(taps * outputs for taps, outputs in zip(problem.filter, problem.out_size, strict=True))
        if (
            not plain
            or problem.stride != problem.filter
            or problem.filter[1] == 1
            or tiled != problem.size
            or any(problem.pad_left)
        ):
            return None
        (tall, wide), (down, across), size = problem.filter, problem.out_size, problem.itemsize
        unstrided = problem.restated(stride=(1, 1), pad_right=(0, 0))
        if problem.layout == "nhwc":
            strips = unstrided.restated(n=problem.n * down, c=wide * problem.c, size=(tall, across), filter=(tall, 1))
            return cls.channels_last(strips)
        plane, width, split = math.prod(problem.size), problem.size[1], problem.math == "fp32"
        strides = (tall * width, wide, plane, width)
        rows = Repack(problem.n, (down, across, problem.c, tall), wide, problem.c * plane, strides, 1, size)
        if rows.pixels * rows.row >= INDEX_LIMIT:
            return None
        weights = Repack(problem.k * problem.c * tall, (), wide, wide, (), 1, size, split=split)
        pointwise = unstrided.restated(c=problem.c * tall * rows.row, size=(down, across), filter=(1, 1))
        return cls(pointwise, rows, weights if split or rows.row != wide else None)

    def for_gradient(self, gradient: ConvProblem, transposed: int) -> "Operands | None":
        """With the weights of the data gradient that its problem restates: repacked, or else read `transposed`."""
        even_first = self.weights is not None and self.weights.even_first
        if not transposed:
            return Operands(self.problem, self.input, _repack_reversed(gradient, even_first), gradient)
        channels_innermost = gradient.layout == "nhwc" or math.prod(gradient.filter) == 1
        as_wgmma_reads = gradient.itemsize == 2 and 2 * gradient.c // gradient.groups % CHUNK == 0
        if even_first or gradient.filter_layout or not (channels_innermost and as_wgmma_reads):
            return None
        return Operands(self.problem, self.input, None, gradient)

    @property
    def transposed(self) -> bool:
        return self.gradient is not None and self.weights is None

    def numbers(self, store_bytes: int, filters: int) -> Format | None:
        """For boxes of this many filters. None if transposed weights have no rows that divide them."""
        return None if self.transposed and weight_run(filters) < _LEAST_RUN else Format.of(self.problem, store_bytes)

    def as_forward(self, buffers: Buffers) -> Buffers:
        """A data gradient reads y and writes x."""
        return buffers._replace(x=buffers.y, y=buffers.x) if self.gradient else buffers

    @cached_property
    def repacks(self) -> list[Repack]:
        return [repack for repack in (self.weights, self.input) if repack]

    @property
    def workspace_size(self) -> int:
        return sum(repack.nbytes for repack in self.repacks)

    @cached_property
    def repacked_bytes(self) -> int:
        return sum(repack.moved_bytes for repack in self.repacks)

    @property
    def sources(self) -> tuple[Source, ...]:
        return (repack_source(self.problem.itemsize),) if self.repacks else ()

    def launcher(self, device: Device) -> Launcher | None:
        if not self.repacks:
            return None
        kernel = sources.load(device, self.sources[0], prototype("RepackJob first, RepackJob second"))
        return kernel.launcher(sum(repack.blocks for repack in self.repacks), _THREADS, overlap=True)

    def steps(self, launcher: Launcher | None, buffers: Buffers) -> list[Step]:
        if launcher is None:
            return []
        jobs = [self.weights.job(buffers.w, buffers.workspace)] if self.weights else []
        if self.input:
            jobs.append(self.input.job(buffers.x, self._input_address(buffers)))
        return [Step(launcher, (jobs[0], jobs[-1]))]

    def _input_address(self, buffers: Buffers) -> int:
        return buffers.workspace + (self.weights.nbytes if self.weights else 0) if self.input else buffers.x

    def input_array(self, device: Device, buffers: Buffers, *shape: int) -> DeviceArray:
        """The channels-last input, with its images and pixels seen as `shape`."""
        channels = round_up(self.problem.c, CHUNK // self.problem.itemsize)
        return DeviceArray.at(device, self._input_address(buffers), (*shape, channels), TYPES[self.problem.dtype].numpy)

    def weight_map(self, device: Device, buffers: Buffers, filters: int, row: int) -> TensorMap:
        """A map whose boxes hold `row` bytes of channels for one tap of `filters` filters."""
        problem = self.problem
        taps = math.prod((self.gradient or problem).filter)
        if self.transposed:
            run, size, width = weight_run(filters), problem.itemsize, problem.k // problem.groups
            strides = (width * size, taps * width * size, size)
            rows = DeviceArray.at(device, buffers.w, (taps, problem.c, width), problem.dtype, strides=strides)
            return tensor_map(rows, (1, row // size, run), swizzle=run * size)
        address = buffers.workspace if self.weights else buffers.w
        channels = round_up(problem.c // problem.groups, CHUNK // problem.itemsize)
        shape = (problem.k * (2 if problem.math == "fp32" else 1), taps, channels)
        weights = DeviceArray.at(device, address, shape, TYPES[problem.dtype].numpy)
        return tensor_map(weights, (filters, 1, row // problem.itemsize), swizzle=row, tf32=problem.math == "tf32")
