"""What the Hopper families share: their limits, their element formats and the structs that both kernels take."""

import math
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import sources
from rawconv.kernels.arguments import ACTIVATIONS, INDEX_LIMIT, ceil_div, divisor, epilogue, pointer, round_up
from rawconv.kernels.family import Buffers, Config, Source
from rawconv.numerics.types import TYPES
from rawconv.problems.conv import ConvProblem

TARGET = "sm_90a"
CHUNK = 16  # bytes: TMA's alignment, and the widest store
SECTOR = 32  # bytes that L2 writes as one. As a configuration's `store_bytes`, stores line up with them
SLICE = 32  # bytes of channels that one wgmma sums over
ROWS = (128, 64, 32)  # the bytes of channels that a step may take
MOST_BOX = 256  # TMA's limit for each side of a box
BLOCK_PIXELS = 64
WARPGROUP = 128
SWIZZLE_PERIOD = 1024
MOST_SUMS_WITH_RESIDUAL = 160  # a thread
SHARED_LIMIT = 227 * 1024
TILE_WIDTHS = (8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256)

PIXEL_LIMIT = 2**30  # flat pixel indices, with a tile's overhang, stay in an int

_BUFFER_BYTES = 9216
_MOST_RUNS = 3  # that are worth staging a tile for
_MOST_RUN_PLACES = 256  # that the buffer holds
_MOST_RUN_PLANE = 2**27  # so that 16 planes have 32-bit offsets

AnyTiling = TypeVar("AnyTiling")


def staging_bytes(tile_k: int, buffer_bytes: int = _BUFFER_BYTES) -> int:
    """The shared memory that each warpgroup's stores pass through, with the tile's scales and biases.

    Each kernel asserts, as it is compiled, that the host's total is enough for its own layout.
    """
    return buffer_bytes + round_up(8 * tile_k, SWIZZLE_PERIOD)


def weight_run(filters: int) -> int:
    """The output channels in a row of transposed weights: as many as divide a box, up to the widest swizzle."""
    return math.gcd(filters, 64)


def output_pixels(problem: ConvProblem) -> int:
    return problem.n * math.prod(problem.out_size)


def is_pointwise(problem: ConvProblem) -> bool:
    return math.prod(problem.filter) == math.prod(problem.stride) == 1 and problem.size == problem.out_size


def as_rows(problem: ConvProblem) -> ConvProblem:
    """In three dimensions. A pointwise problem's image is one long row, and so is a channels-last batch."""
    if not is_pointwise(problem):
        return problem.as_3d()
    images, ones, zeros = 1 if problem.layout == "nhwc" else problem.n, (1, 1, 1), (0, 0, 0)
    size = (1, 1, output_pixels(problem) // images)
    return problem.restated(
        n=images, size=size, filter=ones, stride=ones, dilation=ones, pad_left=zeros, pad_right=zeros
    )


@lru_cache(maxsize=16)  # each family asks
def refusal(problem: ConvProblem, info: DeviceInfo) -> str | None:
    """Why no Hopper kernel can run the problem."""
    if sources.sm_number(info) != 90:
        return "it needs a Hopper GPU (sm_90)"
    if problem.has_ops or problem.vector != 1:
        return "it takes neither C expressions nor vectorised channels"
    if problem.out_dtype == "int32" and (problem.scaled or problem.activation not in (None, "relu")):
        return "it writes int32 only as exact sums"
    if problem.direction == "data":
        sides = zip(problem.size, problem.filter, problem.dilation, problem.stride, strict=True)
        reach = math.prod(size + taps * dilation + stride for size, taps, dilation, stride in sides)
        y_chunks = output_pixels(problem) * ceil_div(problem.k * problem.itemsize, CHUNK)
        if problem.n * reach >= PIXEL_LIMIT or max(y_chunks, CHUNK * math.prod(problem.w_shape)) >= INDEX_LIMIT:
            return "it counts a gradient's pixels only up to 2^30, and its weights up to 2^27"
    padded = [sum(axis) for axis in zip(problem.size, problem.pad_left, problem.pad_right, strict=True)]
    if max(problem.n * math.prod(padded), problem.k * math.prod(problem.filter)) >= PIXEL_LIMIT:
        return "it counts pixels only up to 2^30"
    input_chunks = problem.n * math.prod(problem.size) * ceil_div(problem.c * problem.itemsize, CHUNK)
    tap_chunks = ceil_div(problem.c // problem.groups * problem.itemsize, CHUNK)
    if max(input_chunks, problem.k * math.prod(problem.filter) * tap_chunks) >= INDEX_LIMIT:
        return "it counts a tensor's chunks of 16 bytes only up to 2^31"
    return None


def tiling_of(kind: type[AnyTiling], config: Config, problem: ConvProblem) -> AnyTiling | None:
    """None unless the configuration has every field of the named tuple, and a width and row that wgmma takes."""
    if set(config) != set(kind.__annotations__) or not all(isinstance(value, int) for value in config.values()):
        return None
    wide_enough = config["tile_k"] in TILE_WIDTHS and int(config["tile_k"]) >= _narrowest_tile(problem)
    return kind(**config) if wide_enough and config["row"] in ROWS else None


def tiling_from(kind: type[AnyTiling], config: Config) -> AnyTiling:
    """Of a configuration that is known to be valid."""
    return kind(**{name: int(value) for name, value in config.items()})


def _narrowest_tile(problem: ConvProblem) -> int:
    return CHUNK // min(problem.out_itemsize, 2)


def tile_widths(channels: int, problem: ConvProblem) -> list[int]:
    """The widths that cover this many output channels with little waste."""
    return _tile_widths(channels, _narrowest_tile(problem))


@lru_cache(maxsize=256)
def _tile_widths(channels: int, narrowest: int) -> list[int]:
    covered = {width: round_up(channels, width) for width in TILE_WIDTHS if width >= narrowest}
    least = min(total for width, total in covered.items() if width >= min(channels, 64))
    widths = [width for width, total in covered.items() if total <= 1.15 * least and width >= min(channels, 32)]
    # Pixels that start between sectors are best stored in few pieces, which only whole multiples of 64 give.
    whole = round_up(channels, 64)
    return [*widths, whole] if channels % 16 == 8 and whole in covered and whole not in widths else widths


class Format(NamedTuple):
    """What is compiled in about the numbers and the way that they are stored."""

    math: str
    output: str
    planar: bool
    store_bytes: int
    activation: str | None = None  # ReLU is a run-time choice
    ties_away: bool = False
    pairs: bool = False  # a tile has both phases of a stride of 2 along W

    @classmethod
    def of(cls, problem: ConvProblem, store_bytes: int) -> "Format":
        return cls(
            problem.math,
            str(problem.out_dtype),
            problem.layout == "nchw",
            store_bytes,
            activation=None if problem.activation == "relu" else problem.activation,
            ties_away=problem.rounding == "away" and problem.out_dtype == "int8",
        )

    @property
    def weight_parts(self) -> int:
        """fp32 weights come as a high and a low tf32 tensor."""
        return 2 if self.math == "fp32" else 1

    def buffer_bytes(self, tile_k: int) -> int:
        """What a warpgroup's stores pass through."""
        is_flat = self.store_bytes == SECTOR and not self.planar
        return max(_BUFFER_BYTES, is_flat * 2 * BLOCK_PIXELS * tile_k)

    def source(self, kernel: str, variant: str, **defines: int) -> Source:
        has_residual = not (self.pairs or (self.planar and self.store_bytes == SECTOR))
        words = [
            f"hopper_{kernel}_{self.math}",
            f"to_{self.output}" if self.output != self.math.replace("tf32", "fp32") else "",
            f"{'planes' if self.planar else 'rows'}{self.store_bytes}",
            self.activation or "",
            "away" if self.ties_away else "",
            variant,
            "both_phases" if self.pairs else "",
        ]
        own: dict[str, int | str] = {
            "MATH": self.math,
            "OUTPUT": TYPES[self.output].c,
            "PLANAR": int(self.planar),
            "STORE_BYTES": self.store_bytes,
            "ACTIVATION": ACTIVATIONS[self.activation],
            "TIES_AWAY": int(self.ties_away),
            "MOST_SUMS_WITH_RESIDUAL": MOST_SUMS_WITH_RESIDUAL * has_residual,
            "BUFFER_BYTES": self.buffer_bytes(defines["TILE_K"]),
            "PAIRS": int(self.pairs),
        }
        return Source("_".join(filter(None, words)), f"hopper/{kernel}.cu", TARGET, tuple((own | defines).items()))


def store_widths(problem: ConvProblem, *run_lengths: int) -> list[int]:
    """The bytes that a store may hold, widest first. Channels-first stores stay within runs of these many pixels."""
    size = problem.out_itemsize
    if problem.layout == "nchw":
        widest = math.gcd(CHUNK // size, math.prod(problem.out_size), *run_lengths) * size
    elif problem.k * size % CHUNK == 0:
        return [CHUNK]
    else:
        widest = size * math.gcd(2, problem.k)
    return sorted({widest, size}, reverse=True)


def can_store_runs(problem: ConvProblem, tile_k: int, places: int, pitch: int) -> bool:
    """Whether store_runs.cuh can write a warpgroup's places, of which a row starts at every `pitch`."""
    is_plain = problem.layout == "nchw" and problem.out_itemsize == 2 and not problem.residual
    fits = tile_k % 16 == 0 and places <= _MOST_RUN_PLACES and math.prod(problem.out_size) <= _MOST_RUN_PLANE
    return is_plain and fits and places <= _MOST_RUNS * pitch


def can_store_flat(problem: ConvProblem, tile_k: int) -> bool:
    """Whether store_flat.cuh can write a tile of consecutive pixels, and has any reason to."""
    is_ragged = problem.layout == "nhwc" and problem.out_itemsize == 2 and 2 * problem.k % SECTOR != 0
    return is_ragged and problem.groups == 1 and problem.k <= tile_k


def prototype(parameters: str) -> str:
    return sources.declarations("common/arguments.h", "hopper/arguments.h") + parameters


def axes(problem: ConvProblem) -> list[dict[str, Any]]:
    """The three `Axis` structs, W first."""
    deep = problem.as_3d()
    columns = zip(deep.out_size, deep.filter, deep.dilation, deep.size, deep.stride, deep.pad_left, strict=True)
    return [
        {
            "outputs": divisor(outputs),
            "taps": divisor(taps),
            "dilation": divisor(dilation),
            "inputs": inputs,
            "stride": stride,
            "pad": pad,
        }
        for outputs, taps, dilation, inputs, stride, pad in columns
    ][::-1]


def output(problem: ConvProblem, buffers: Buffers) -> dict[str, Any]:
    """The `Output` struct."""
    return {
        "y": pointer(buffers.y),
        "epilogue": epilogue(problem, buffers),
        "plane": divisor(math.prod(problem.out_size)),
        "pixels": output_pixels(problem),
        "channels": problem.k,
    }
