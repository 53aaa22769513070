"""The tiles that are prebuilt."""

from collections.abc import Iterator

from rawconv.ops.hopper.common import Format, plain_format


def im2col() -> Iterator[tuple[Format, tuple[int, ...]]]:
    yield plain_format("fp16", "nhwc"), (128, 2, 128, 1)


def patch() -> Iterator[tuple[Format, tuple[int, ...]]]:
    yield plain_format("fp16", "nhwc"), (64, 2, 128, 2, 0)


def halo() -> Iterator[tuple[Format, tuple[int, ...]]]:
    yield plain_format("fp16", "nhwc"), (64, 2, 128, 2, 0)
