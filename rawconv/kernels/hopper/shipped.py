"""The tiles that are prebuilt: small sets that together come closest to the best of all tiles over many layers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from rawconv.kernels.hopper.common import Format
from rawconv.kernels.hopper.im2col_schedule import Tiling as Im2col
from rawconv.kernels.hopper.team import Tiling as Teamed
from rawconv.problems.conv import ConvProblem

Tiling = TypeVar("Tiling", Im2col, Teamed)
Table = Mapping[tuple[str, str], Sequence[Tiling]]

_MATHS = {"16-bit": ("fp16", "bf16"), "tf32": ("tf32",), "fp32": ("fp32",), "int8": ("int8",)}

IM2COL: Table[Im2col] = {
    ("16-bit", "nhwc"): [
        Im2col(tile_k=128, blocks=2, row=128, pingpong=1),
        Im2col(tile_k=128, blocks=3, row=128, pingpong=1),
        Im2col(tile_k=96, blocks=3, row=128, pingpong=1),
        Im2col(tile_k=64, blocks=1, row=128, pingpong=1),
        Im2col(tile_k=64, blocks=1, row=64),
        Im2col(tile_k=256, blocks=1, row=128, cluster=2),
        Im2col(tile_k=160, blocks=1, row=128, splits=2),
        Im2col(tile_k=64, blocks=1, row=128, splits=2),
        Im2col(tile_k=32, blocks=1, row=128, pingpong=1),
        Im2col(tile_k=64, blocks=1, row=128),
        Im2col(tile_k=128, blocks=2, row=128, pingpong=1, store_bytes=4),
        Im2col(tile_k=48, blocks=1, row=128, pingpong=1, store_bytes=2),
        Im2col(tile_k=128, blocks=1, row=128, splits=2),
        Im2col(tile_k=128, blocks=1, row=128, pingpong=1),
        Im2col(tile_k=96, blocks=1, row=128, pingpong=1),
        Im2col(tile_k=32, blocks=2, row=32, pingpong=1),
        Im2col(tile_k=32, blocks=2, row=64, pingpong=1),
        Im2col(tile_k=32, blocks=1, row=128, pingpong=1, store_bytes=4),
    ],
    ("16-bit", "nchw"): [
        Im2col(tile_k=128, blocks=2, row=128, pingpong=1),
        Im2col(tile_k=128, blocks=3, row=128, pingpong=1, store_bytes=2),
        Im2col(tile_k=64, blocks=1, row=128, pingpong=1, store_bytes=2),
        Im2col(tile_k=64, blocks=4, row=64, pingpong=1),
        Im2col(tile_k=160, blocks=1, row=128),
        Im2col(tile_k=64, blocks=1, row=128, splits=2, store_bytes=2),
        Im2col(tile_k=64, blocks=4, row=128, pingpong=1, pixel_major=1),
        Im2col(tile_k=128, blocks=2, row=128, pingpong=1, pixel_major=1),
        Im2col(tile_k=80, blocks=2, row=128, pingpong=1, pixel_major=1),
        Im2col(tile_k=32, blocks=1, row=128, pingpong=1, pixel_major=1),
        Im2col(tile_k=32, blocks=1, row=128, pingpong=1, store_bytes=2),
        Im2col(tile_k=64, blocks=1, row=128, store_bytes=2),
        Im2col(tile_k=128, blocks=1, row=128, splits=2),
        Im2col(tile_k=128, blocks=1, row=128, pingpong=1, store_bytes=2),
        Im2col(tile_k=64, blocks=1, row=128, pingpong=1, pixel_major=1),
        Im2col(tile_k=96, blocks=1, row=128, pingpong=1, store_bytes=8),
        Im2col(tile_k=32, blocks=2, row=64, pingpong=1, store_bytes=2),
    ],
    ("tf32", "nhwc"): [
        Im2col(tile_k=128, blocks=2, row=128, pingpong=1),
        Im2col(tile_k=64, blocks=3, row=128, pingpong=1),
        Im2col(tile_k=64, blocks=1, row=128, splits=2),
        Im2col(tile_k=32, blocks=4, row=128, pingpong=1),
    ],
    ("tf32", "nchw"): [Im2col(tile_k=64, blocks=2, row=128, pingpong=1, store_bytes=4)],
    ("fp32", "nhwc"): [
        Im2col(tile_k=128, blocks=1, row=128),
        Im2col(tile_k=32, blocks=1, row=128),
        Im2col(tile_k=16, blocks=2, row=64),
    ],
    ("fp32", "nchw"): [
        Im2col(tile_k=128, blocks=1, row=128, store_bytes=4),
        Im2col(tile_k=32, blocks=1, row=128, store_bytes=4),
    ],
    ("int8", "nhwc"): [
        Im2col(tile_k=128, blocks=2, row=128, pingpong=1),
        Im2col(tile_k=96, blocks=3, row=64, pingpong=1),
    ],
    ("int8", "nchw"): [Im2col(tile_k=64, blocks=2, row=128, pingpong=1, store_bytes=1)],
}

PHASES: Table[Im2col] = {
    ("16-bit", "nhwc"): [
        Im2col(tile_k=128, blocks=3, row=128, pingpong=1),
        Im2col(tile_k=128, blocks=2, row=128, pingpong=1),
        Im2col(tile_k=64, blocks=2, row=128, pingpong=1),
        Im2col(tile_k=32, blocks=4, row=64, pingpong=1),
    ],
    ("16-bit", "nchw"): [
        Im2col(tile_k=64, blocks=2, row=128, pingpong=1, store_bytes=2),
        Im2col(tile_k=128, blocks=2, row=128, pingpong=1, store_bytes=2),
    ],
}

PAIRED_PHASES: Table[Im2col] = {
    ("16-bit", "nchw"): [
        Im2col(tile_k=64, blocks=3, row=128, pingpong=1, store_bytes=2),
        Im2col(tile_k=32, blocks=2, row=64, pingpong=1, store_bytes=2),
        Im2col(tile_k=64, blocks=2, row=128, pingpong=1, store_bytes=8),
    ],
}

PATCH: Table[Teamed] = {
    ("16-bit", "nhwc"): [
        Teamed(tile_k=160, blocks=1, row=128, groups=2),
        Teamed(tile_k=224, blocks=1, row=128, groups=2),
        Teamed(tile_k=192, blocks=1, row=64, groups=3),
        Teamed(tile_k=32, blocks=1, row=64, groups=4),
        Teamed(tile_k=128, blocks=1, row=128, groups=3),
        Teamed(tile_k=64, blocks=2, row=128, groups=3),
        Teamed(tile_k=160, blocks=1, row=64, groups=3),
        Teamed(tile_k=64, blocks=1, row=128, groups=4),
    ],
    ("16-bit", "nchw"): [
        Teamed(tile_k=128, blocks=2, row=64, groups=2, loads=32),
        Teamed(tile_k=192, blocks=1, row=64, groups=2, loads=32, store_bytes=2),
        Teamed(tile_k=128, blocks=1, row=128, groups=2, loads=64, store_bytes=2),
        Teamed(tile_k=96, blocks=1, row=128, groups=2, loads=64, store_bytes=2),
        Teamed(tile_k=32, blocks=4, row=32, groups=2, loads=32, store_bytes=2),
        Teamed(tile_k=128, blocks=1, row=64, groups=2, loads=64, store_bytes=8),
        Teamed(tile_k=160, blocks=1, row=64, groups=2, loads=64, store_bytes=2),
        Teamed(tile_k=80, blocks=1, row=128, groups=3, store_bytes=2),
        Teamed(tile_k=128, blocks=1, row=128, groups=3, store_bytes=2),
    ],
    ("tf32", "nchw"): [
        Teamed(tile_k=128, blocks=1, row=128, groups=2, loads=32, store_bytes=4),
        Teamed(tile_k=96, blocks=1, row=128, groups=2, loads=32, store_bytes=4),
        Teamed(tile_k=32, blocks=1, row=128, groups=2, loads=64, store_bytes=4),
    ],
    ("fp32", "nchw"): [
        Teamed(tile_k=64, blocks=1, row=128, groups=2, loads=32, store_bytes=4),
        Teamed(tile_k=16, blocks=4, row=64, groups=2, loads=32),
    ],
    ("int8", "nhwc"): [Teamed(tile_k=32, blocks=2, row=32, groups=4)],
}

HALO: Table[Teamed] = {
    ("16-bit", "nhwc"): [
        Teamed(tile_k=16, blocks=4, row=32, groups=4),
        Teamed(tile_k=32, blocks=4, row=64, groups=4),
        Teamed(tile_k=64, blocks=1, row=128, groups=4),
        Teamed(tile_k=64, blocks=3, row=32, groups=3),
        Teamed(tile_k=96, blocks=1, row=128, groups=3),
        Teamed(tile_k=64, blocks=1, row=128, groups=3),
        Teamed(tile_k=32, blocks=1, row=128, groups=4),
        Teamed(tile_k=48, blocks=1, row=64, groups=2),
    ],
    ("16-bit", "nchw"): [
        Teamed(tile_k=16, blocks=4, row=32, groups=2, loads=32),
        Teamed(tile_k=64, blocks=4, row=32, groups=2, loads=32),
        Teamed(tile_k=64, blocks=3, row=64, groups=2, loads=32, store_bytes=2),
        Teamed(tile_k=32, blocks=4, row=32, groups=2, loads=64, store_bytes=2),
        Teamed(tile_k=64, blocks=1, row=64, groups=2, loads=32, store_bytes=8),
        Teamed(tile_k=32, blocks=1, row=128, groups=2, loads=64, store_bytes=2),
        Teamed(tile_k=48, blocks=1, row=64, groups=2, loads=32, store_bytes=2),
        Teamed(tile_k=96, blocks=2, row=32, groups=2, loads=32, store_bytes=32),
    ],
    ("tf32", "nhwc"): [Teamed(tile_k=16, blocks=4, row=64, groups=3)],
    ("tf32", "nchw"): [Teamed(tile_k=16, blocks=4, row=64, groups=2, loads=32)],
    ("int8", "nhwc"): [Teamed(tile_k=16, blocks=2, row=32, groups=4), Teamed(tile_k=32, blocks=2, row=64, groups=4)],
}


def for_problem(table: Table[Tiling], problem: ConvProblem) -> Sequence[Tiling]:
    """Those of its type and layout. Its epilogue may still need others."""
    return table.get(("16-bit" if problem.itemsize == 2 else problem.math, problem.layout), ())


def rows(table: Table[Tiling]) -> Iterator[tuple[Format, Tiling]]:
    """Each row with its format, whose output has the input's type."""
    for (kind, layout), tiles in table.items():
        for math in _MATHS[kind]:
            for tile in tiles:
                yield Format(math, math.replace("tf32", "fp32"), layout == "nchw", tile.store_bytes), tile
