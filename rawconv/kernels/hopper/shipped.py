"""The tiles that are prebuilt: small sets that together come closest to the best of all tiles over many layers.

A row starts with the fields of its family's `Tiling`, and ends with the bytes that a store holds.
"""

from collections.abc import Iterator, Mapping, Sequence

from rawconv.kernels.hopper.common import Format

Table = Mapping[tuple[str, str], Sequence[tuple[int, ...]]]

_MATHS = {"16-bit": ("fp16", "bf16"), "tf32": ("tf32",), "fp32": ("fp32",), "int8": ("int8",)}

# tile_k, blocks, row, pingpong, cluster, splits, pixel_major
IM2COL: Table = {
    ("16-bit", "nhwc"): [
        (128, 2, 128, 1, 1, 1, 0, 16),
        (128, 3, 128, 1, 1, 1, 0, 16),
        (96, 3, 128, 1, 1, 1, 0, 16),
        (64, 1, 128, 1, 1, 1, 0, 16),
        (64, 1, 64, 0, 1, 1, 0, 16),
        (256, 1, 128, 0, 2, 1, 0, 16),
        (160, 1, 128, 0, 1, 2, 0, 16),
        (64, 1, 128, 0, 1, 2, 0, 16),
    ],
    ("16-bit", "nchw"): [
        (128, 2, 128, 1, 1, 1, 0, 16),
        (128, 3, 128, 1, 1, 1, 0, 2),
        (64, 1, 128, 1, 1, 1, 0, 2),
        (64, 4, 64, 1, 1, 1, 0, 16),
        (160, 1, 128, 0, 1, 1, 0, 16),
        (64, 1, 128, 0, 1, 2, 0, 2),
        (64, 4, 128, 1, 1, 1, 1, 16),
    ],
    ("tf32", "nhwc"): [
        (128, 2, 128, 1, 1, 1, 0, 16),
        (64, 3, 128, 1, 1, 1, 0, 16),
        (64, 1, 128, 0, 1, 2, 0, 16),
        (32, 4, 128, 1, 1, 1, 0, 16),
    ],
    ("tf32", "nchw"): [(64, 2, 128, 1, 1, 1, 0, 4)],
    ("fp32", "nhwc"): [(128, 1, 128, 0, 1, 1, 0, 16), (32, 1, 128, 0, 1, 1, 0, 16), (16, 2, 64, 0, 1, 1, 0, 16)],
    ("fp32", "nchw"): [(128, 1, 128, 0, 1, 1, 0, 4), (32, 1, 128, 0, 1, 1, 0, 4)],
    ("int8", "nhwc"): [(128, 2, 128, 1, 1, 1, 0, 16), (96, 3, 64, 1, 1, 1, 0, 16)],
    ("int8", "nchw"): [(64, 2, 128, 1, 1, 1, 0, 1)],
}

# tile_k, blocks, row, groups, loads
PATCH: Table = {
    ("16-bit", "nhwc"): [
        (160, 1, 128, 2, 0, 16),
        (224, 1, 128, 2, 0, 16),
        (192, 1, 64, 3, 0, 16),
        (32, 1, 64, 4, 0, 16),
    ],
    ("16-bit", "nchw"): [
        (128, 2, 64, 2, 32, 16),
        (192, 1, 64, 2, 32, 2),
        (128, 1, 128, 2, 64, 2),
        (96, 1, 128, 2, 64, 2),
        (32, 4, 32, 2, 32, 2),
    ],
    ("tf32", "nchw"): [(128, 1, 128, 2, 32, 4), (96, 1, 128, 2, 32, 4), (32, 1, 128, 2, 64, 4)],
    ("fp32", "nchw"): [(64, 1, 128, 2, 32, 4), (16, 4, 64, 2, 32, 16)],
    ("int8", "nhwc"): [(32, 2, 32, 4, 0, 16)],
}

# tile_k, blocks, row, groups, loads
HALO: Table = {
    ("16-bit", "nhwc"): [
        (16, 4, 32, 4, 0, 16),
        (32, 4, 64, 4, 0, 16),
        (64, 1, 128, 4, 0, 16),
        (64, 3, 32, 3, 0, 16),
        (96, 1, 128, 3, 0, 16),
    ],
    ("16-bit", "nchw"): [(16, 4, 32, 2, 32, 16), (64, 4, 32, 2, 32, 16), (64, 3, 64, 2, 32, 2), (32, 4, 32, 2, 64, 2)],
    ("tf32", "nhwc"): [(16, 4, 64, 3, 0, 16)],
    ("tf32", "nchw"): [(16, 4, 64, 2, 32, 16)],
    ("int8", "nhwc"): [(16, 2, 32, 4, 0, 16), (32, 2, 64, 4, 0, 16)],
}


def rows(table: Table) -> Iterator[tuple[Format, tuple[int, ...]]]:
    """Each row with its format, whose output has the input's type."""
    for (kind, layout), tiles in table.items():
        for math in _MATHS[kind]:
            for tile in tiles:
                yield Format(math, math.replace("tf32", "fp32"), layout == "nchw", tile[-1]), tile
