"""Boxes of a tensor in shared memory, and the tiles that they serve. See ptx/src/direct/gradients/staging.h."""

import enum
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div
from rawconv.kernels.direct.base import CHUNK, By, Tiling
from rawconv.kernels.direct.cost import RESERVED_SHARED, SECTOR, WARP

THREADS = 256
WARPS = THREADS // WARP
CHUNK_CHANNELS = 8
TABLE_AT = CHUNK
_CHANNEL_BYTES = CHUNK // CHUNK_CHANNELS
_TILE_WIDTHS = (16, 32, 64, 128, 256, 1024, 4096)
_ITEMS_AT_ONCE = 2 * THREADS


class Loads(enum.IntEnum):
    WHOLE_CHUNKS = 0
    ELEMENTS = 1
    PAIRS = 2
    FOLDED = 3


# For a warp's 32 items, from the disassembly: instructions, and passes through the L1 and shared-memory pipe.
_ITEM_COSTS = {Loads.WHOLE_CHUNKS: (45.0, 8.0), Loads.ELEMENTS: (85, 16), Loads.PAIRS: (90, 28), Loads.FOLDED: (85, 24)}


class Tensor(NamedTuple):
    """One sample of x or y."""

    channels: int
    depth: int
    height: int
    width: int
    channels_last: bool
    bundle_channels: int

    @property
    def bundle_chunks(self) -> int:
        return ceil_div(self.bundle_channels, CHUNK_CHANNELS)

    def loads(self, tile_step: int) -> Loads:
        """The widest that its boxes allow, when they start every `tile_step` columns."""
        if self.channels_last:
            in_eights = self.channels % CHUNK_CHANNELS == self.bundle_channels % CHUNK_CHANNELS == 0
            return Loads.WHOLE_CHUNKS if in_eights else Loads.ELEMENTS
        return Loads.PAIRS if self.width % 2 == tile_step % 2 == 0 else Loads.ELEMENTS


class Box(NamedTuple):
    tensor: Tensor
    loads: Loads
    bundles: int
    bundle_chunks: int
    slices: int
    rows: int
    columns: int  # even, for pairs
    slice_step: int = 1
    column_step: int = 1

    @property
    def chunks(self) -> int:
        return self.bundles * self.bundle_chunks

    @property
    def pitch(self) -> int:
        """An odd number of chunks, so that the same chunk of eight neighbouring pixels covers every bank."""
        return (self.chunks | 1) * CHUNK

    @property
    def pixels(self) -> int:
        return self.slices * self.rows * self.columns

    @property
    def nbytes(self) -> int:
        return self.pixels * self.pitch

    @property
    def items(self) -> int:
        return self.pixels * self.chunks // self._item_pixels

    @property
    def _item_pixels(self) -> int:
        return 2 if self.loads == Loads.PAIRS else 1

    @property
    def round_trips(self) -> int:
        """How often a block waits for memory as it fetches the box."""
        return 0 if self.loads == Loads.WHOLE_CHUNKS else ceil_div(self.items, _ITEMS_AT_ONCE)

    def cost(self) -> tuple[float, float, float]:
        """Of fetching it: instructions, wavefronts, and bytes from L2."""
        tensor = self.tensor
        instructions, wavefronts = _ITEM_COSTS[self.loads]
        warps = self.round_trips * _ITEMS_AT_ONCE / WARP or self.items / WARP
        columns = min(self.columns * self.column_step, tensor.width)
        channels = min(self.chunks * CHUNK_CHANNELS, self.bundles * tensor.bundle_channels)
        if not tensor.channels_last:
            run, runs = columns, channels
        elif channels < tensor.channels:
            run, runs = channels, columns
        else:
            run, runs = channels * columns, 1
        if tensor.channels_last and self.loads == Loads.ELEMENTS:
            wavefronts *= 1 + min(channels, CHUNK_CHANNELS) / 4
        run_bytes = run * _CHANNEL_BYTES
        fetched = self.slices * min(self.rows, tensor.height) * runs * (run_bytes + SECTOR * (run_bytes % SECTOR > 0))
        return warps * instructions, warps * wavefronts, fetched

    def fields(self, at: int) -> Tiling:
        tensor = self.tensor
        plane = tensor.depth * tensor.height * tensor.width
        return {
            "loads": int(self.loads),
            "depth": tensor.depth,
            "height": tensor.height,
            "width": tensor.width,
            "channels": tensor.channels,
            "pixel_pitch": tensor.channels if tensor.channels_last else 1,
            "channel_pitch": 1 if tensor.channels_last else plane,
            "sample_pitch": tensor.channels * plane,
            "bundle_channels": tensor.bundle_channels,
            "bundle_chunks": By(self.bundle_chunks),
            "chunks": By(self.chunks),
            "columns": By(self.columns // self._item_pixels),
            "rows": By(self.rows),
            "items": self.items,
            "slice_step": self.slice_step,
            "column_step": self.column_step * self._item_pixels,
            "pitch": self.pitch,
            "at": at,
        }


class Tiles(NamedTuple):
    """Tiles of `height` by `width` over `extent`, which is samples, planes, rows and columns."""

    extent: tuple[int, int, int, int]
    height: int
    width: int

    @property
    def down(self) -> int:
        return ceil_div(self.extent[2], self.height)

    @property
    def across(self) -> int:
        return ceil_div(self.extent[3], self.width)

    @property
    def total(self) -> int:
        return math.prod(self.extent[:2]) * self.down * self.across

    def splits(self, slabs: int, blocks: int) -> int:
        """How many blocks share each slab's tiles evenly, when `blocks` run at once."""
        return ceil_div(self.total, ceil_div(self.total, max(blocks // slabs, 1)))

    def fields(self, stages_at: int, stage_bytes: int) -> Tiling:
        return {
            "width": By(self.width),
            "height": self.height,
            "across": By(self.across),
            "down": By(self.down),
            "planes": By(self.extent[1]),
            "stages_at": stages_at,
            "stage_bytes": stage_bytes,
        }


def stage_room(info: DeviceInfo, blocks: int, other_bytes: int) -> int:
    """The bytes for each of two stages, when `blocks` share a multiprocessor."""
    return ((info.max_shared + RESERVED_SHARED) // blocks - RESERVED_SHARED - other_bytes) // 2


def thriftiest_tile(
    rows: int, columns: int, room: int, stage_bytes: Callable[[int, int], int]
) -> tuple[int, int] | None:
    """The height and width that fit `room` and stage the fewest bytes over a whole plane."""

    def fitting() -> Iterator[tuple[int, int, int]]:
        for width in {_even_share(columns, most, 2) for most in _TILE_WIDTHS}:
            one = stage_bytes(1, width)
            if one <= room:
                height = _even_share(rows, 1 + (room - one) // (stage_bytes(2, width) - one), 1)
                staged = ceil_div(rows, height) * ceil_div(columns, width) * (stage_bytes(height, width) + room // 4)
                yield staged, -width, height

    best = min(fitting(), default=None)
    return best and (best[2], -best[1])


def _even_share(total: int, most: int, multiple: int) -> int:
    return ceil_div(ceil_div(total, ceil_div(total, most)), multiple) * multiple
