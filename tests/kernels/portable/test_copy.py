"""The strided copy against NumPy's."""

import numpy as np
import pytest

import rawconv as rc
from rawconv.kernels.family import Buffers
from rawconv.kernels.portable import targets
from rawconv.kernels.portable.copy import copy_program
from rawconv.numerics.dtypes import resolve
from rawconv.numerics.rounding import round_to
from tests.kernels.checking import Arena

TYPES = ("fp16", "bf16", "fp32", "int8", "int32")


def copy(device, source, view_of_source, target, view_of_target, types):
    """Returns the whole target after copying between the two views."""
    arena, addresses, strides = Arena(), [], []
    buffers = arena.add(source), arena.add(target)
    arena.upload(device)
    for buffer, view in zip(buffers, (view_of_source(source), view_of_target(target)), strict=True):
        addresses.append(buffer.address + view.ctypes.data - buffer.array.ctypes.data)
        strides.append([stride // view.itemsize for stride in view.strides])
    program = copy_program(device, view_of_target(target).shape, *strides, *types)
    for step in program.bind(Buffers(x=addresses[0], w=0, y=addresses[1])):
        step.launcher(*step.args)
    arena.download()
    return buffers[1].read("the target")


def random_view(rng, shape):
    """The shape of a dense array, and how to take a permuted, stepped and reversed view of `shape` from it."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2, -1], len(shape))
    dense = tuple(shape[axis] * abs(steps[axis]) for axis in order)
    return dense, lambda array: array.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]


@pytest.mark.parametrize("seed", range(24))
def test_random_views_keep_their_bits(device, seed):
    rng = np.random.default_rng(seed)
    dims = 1 + seed % 8
    shape = tuple(map(int, rng.integers(1, [5000, 120, 30, 10, 6, 4, 4, 3][dims - 1], dims)))
    name = TYPES[seed % len(TYPES)]
    dtype = resolve(name)
    (source_shape, of_source), (target_shape, of_target) = random_view(rng, shape), random_view(rng, shape)
    source = rng.integers(0, 256**dtype.itemsize, source_shape).astype(f"u{dtype.itemsize}")
    target = np.zeros(target_shape, source.dtype)
    result = copy(device, source, of_source, target, of_target, (name, name))
    of_target(target)[...] = of_source(source)
    assert np.array_equal(result, target)


def whole(array):
    return array


@pytest.mark.parametrize("source_type", TYPES)
@pytest.mark.parametrize("target_type", TYPES)
def test_conversions_round_once_and_saturate(device, source_type, target_type):
    values = np.concatenate([np.random.default_rng(0).uniform(-300, 300, 200), [0.5, 1.5, -2.5, 2049, 7e4, 1e-7]])
    source = round_to(values, source_type)
    result = copy(device, source, whole, np.zeros(values.size, resolve(target_type)), whole, (source_type, target_type))
    assert np.array_equal(result, round_to(source.astype(np.float64), target_type))


@pytest.mark.parametrize(("name", "dtype"), [("fp64", np.float64), ("int64", np.int64)])
def test_a_wide_scalar_is_broadcast_to_fp32(device, name, dtype):
    source = np.array([-(2**40) - 12345], dtype)
    result = copy(
        device, source, lambda array: np.broadcast_to(array, (3, 5)), np.zeros((3, 5), "f"), whole, (name, "fp32")
    )
    assert (result == np.float32(source[0])).all()


def test_more_blocks_than_a_grid_holds(device, monkeypatch):
    monkeypatch.setattr(targets, "most_blocks", lambda info: 2)
    source = np.arange(70 * 130, dtype=np.int32).reshape(70, 130)
    assert np.array_equal(
        copy(device, source, np.transpose, np.zeros((130, 70), np.int32), whole, ("int32",) * 2), source.T
    )


def test_an_empty_array_launches_nothing(device):
    assert copy_program(device, (3, 0), (1, 1), (1, 1), "fp16", "fp16").bind(Buffers(0, 0, 0)) == []


def test_refusals(device):
    with pytest.raises(rc.ProblemError, match="cannot convert fp64 to fp16"):
        copy_program(device, (3,), (1,), (1,), "fp64", "fp16")
    with pytest.raises(rc.ProblemError, match="8 dimensions that do not merge, not 9"):
        copy_program(device, (2,) * 9, [3**axis for axis in range(9)], [2**axis for axis in range(9)], "fp16", "fp16")
