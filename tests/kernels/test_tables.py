"""The table builder, against windows cut out by NumPy."""

import numpy as np
import pytest

import rawconv as rc
from rawconv.kernels.tables import build_tables, table_bytes
from tests.kernels.generating import random_conv


def test_a_worked_example():
    """Two channels of five, three taps, padded by one: the window's offsets are 0, 1, 2, 5, 6, 7."""
    tables = build_tables(rc.ConvProblem(1, 2, 1, (5,), (3,), pad_left=1), tile_depth=4)
    assert np.cumsum(tables.steps, axis=0).ravel()[:6].tolist() == [0, 1, 2, 5, 6, 7]
    first, *inner, last = tables.masks[tables.rows[0]].tolist()
    assert (first, inner, last) == ([0b0110, 0b11], [[0b1111, 0b11]] * 3, [0b1011, 0b01])


def channels_first(array, problem):
    """The first image's first group, as C, *size."""
    image = array[0]
    if problem.vector > 1:
        image = np.moveaxis(image, -1, 1).reshape(problem.c, *problem.size)
    elif problem.layout == "nhwc":
        image = np.moveaxis(image, -1, 0)
    return image[: problem.c // problem.groups]


def in_weight_order(window, problem):
    if problem.vector > 1:
        return np.moveaxis(window.reshape(-1, problem.vector, *problem.filter), 1, -1).ravel()
    return (np.moveaxis(window, 0, -1) if problem.layout == "nhwc" and not problem.filter_layout else window).ravel()


@pytest.mark.parametrize("seed", range(60))
def test_walking_the_tables_visits_each_window(seed):
    rng = np.random.default_rng(seed)
    problem, tile_depth = random_conv(rng, most_flop=2e6), int(rng.choice([1, 5, 16, 32, 64]))
    tables = build_tables(problem, tile_depth=tile_depth)
    assert sum(array.nbytes for array in (tables.steps, tables.masks, *tables.rows)) <= table_bytes(problem, tile_depth)

    x = np.arange(np.prod(problem.x_shape)).reshape(problem.x_shape)
    addresses = channels_first(x, problem)
    padded = np.pad(addresses, [(0, 0), *zip(problem.pad_left, problem.pad_right, strict=True)], constant_values=-1)
    pitches = np.array(x.strides[1 if problem.layout == "nhwc" else 2 :][: problem.dims]) // x.itemsize
    for _ in range(20):
        output = rng.integers(problem.out_size)
        starts = output * problem.stride
        axes = zip(starts, problem.filter, problem.dilation, strict=True)
        window = padded[:, *(slice(start, start + (taps - 1) * gap + 1, gap) for start, taps, gap in axes)]

        walked = (starts - problem.pad_left) @ pitches + np.cumsum(tables.steps, axis=0)
        masks = np.bitwise_and.reduce([tables.masks[rows[at]] for rows, at in zip(tables.rows, output, strict=True)])
        inside = masks[:, None] >> np.arange(tile_depth, dtype=np.uint64) & np.uint64(1)
        visited = np.where(inside, walked, -1).ravel()
        assert np.array_equal(visited[: problem.depth], in_weight_order(window, problem))
        assert not inside.ravel()[problem.depth :].any()


@pytest.mark.parametrize("tile_depth", [0, 65, 2.5])
def test_a_bad_tile_depth_is_refused(tile_depth):
    with pytest.raises(rc.ProblemError, match="from 1 to 64"):
        build_tables(rc.ConvProblem(1, 1, 1, (4,), (2,)), tile_depth=tile_depth)


def test_huge_tables_are_refused_before_they_are_built(device):
    problem = rc.ConvProblem(1, 1, 1, (2**30,), (3,))
    with pytest.raises(rc.ProblemError, match="limit is 64 MiB"):
        build_tables(problem)
    assert "tables" not in rc.algorithms(problem, device)
