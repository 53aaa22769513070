"""Whole kernels that are held to a GPU's results, with their launches and inputs."""

import functools
import json
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

import rawconv as rc
from tests.cpu.ptx.edge_values import random_bits

FOLDER = Path(__file__).parent / "kernels"
# Without it, ptxas may fuse a multiplication and an addition that the PTX leaves apart.
OPTIONS = ("--fmad=false",)


class Kernel(NamedTuple):
    name: str
    grid: int | tuple
    block: int | tuple | None
    arguments: list  # every array is compared afterwards, unless it is read-only
    shared: int = 0
    tolerance: tuple[float, float] | None = None  # relative and absolute; only for the reasons given below
    unordered: bool = False  # the order of atomics decides where results go
    cooperative: bool = False


APPROXIMATE = (2e-6, 1e-7)  # ex2, lg2, rcp, rsqrt and their kin
HALF_RESULT = (2**-10, 1e-3)  # one of those, then rounded to half precision


def given(array):
    array.flags.writeable = False
    return array


def integers(count, dtype="i4", seed=""):
    return given(random_bits(f"integers {seed}", count, dtype))


def reals(count, dtype="f4", seed=""):
    return given((integers(count, seed=seed) / 2.0**30).astype(dtype))


def whole(count, dtype, seed):
    return given((integers(count, seed=seed) % 9 - 4).astype(dtype))


def zeros(count, dtype="i4"):
    return np.zeros(count, dtype)


def _wmma(name, element, total):
    return Kernel(name, 1, 32, [whole(1024, element, "a"), whole(1024, element, "b"), whole(1024, total, "c").copy()])


_FORCES = np.frombuffer(struct.pack("<b7xd3f4x", -3, 0.7, 1.5, -2.25, 9), "V32")[0]
n = np.int32

CUDA = {
    "collective": [
        Kernel("tree_reduction", 5, 128, [reals(3001), zeros(5, "f4"), n(3001)], shared=512),
        Kernel("shuffle_reduction", 11, 96, [integers(1000), zeros(1, "i8"), n(1000)]),
        Kernel("block_scan", 3, 128, [reals(384), zeros(384, "f4")]),
        Kernel("chained_scan", 6, 32, [integers(192), zeros(192), zeros(6), zeros(6)]),
        Kernel("histogram", 3, 100, [integers(5000, "u1"), zeros(64, "u4"), n(5000)]),
        Kernel("transpose", (3, 2), (16, 16), [integers(21 * 37, "i2"), zeros(21 * 37, "i2"), n(21), n(37)]),
        Kernel("softmax", 4, 32, [reals(300), zeros(300, "f4"), n(75)], tolerance=APPROXIMATE),
        Kernel("bitonic_sort", 3, 64, [integers(192).copy()]),
        Kernel("compaction", 4, 64, [integers(256), zeros(256), zeros(1)], unordered=True),
        Kernel("spin_lock", 2, 40, [zeros(1), zeros(1)]),
        Kernel("atomic_mix", 2, 48, [integers(96), zeros(14), zeros(4, "f4"), zeros(96, "u4")]),
        Kernel("named_barriers", 3, 64, [integers(384), zeros(96)]),
        Kernel("divergent_warp_sync", 2, 64, [integers(128), zeros(128)]),
        Kernel("divergent_shuffles", 2, 64, [integers(128), zeros(128)]),
        Kernel("uneven_barriers", 4, 96, [integers(384), zeros(256)]),
        Kernel("tiled_product", (3, 3), (8, 8), [reals(576), reals(576, seed="b"), zeros(576, "f4"), n(24)]),
    ],
    "independent": [
        Kernel("saxpy", 4, 77, [np.float32(1.7), reals(300), reals(300, seed="y").copy(), n(300)]),
        Kernel("stencil", (3, 3, 4), (4, 4, 3), [reals(1000), zeros(1000, "f4"), n(10)]),
        Kernel("structs", 2, 32, [reals(256), _FORCES, zeros(64, "f8")]),
        Kernel("mandelbrot", (2, 10), 16, [zeros(320)]),
        Kernel("nested_loops", 2, 64, [integers(128, "u4"), zeros(128, "u4")]),
        Kernel("recursion", 2, 20, [zeros(40)]),
        Kernel("indirect_calls", 2, 33, [integers(66), zeros(66)]),
        Kernel("local_sort", 2, 50, [integers(700), zeros(100)]),
        Kernel("generic_pointers", 1, 64, [integers(64).copy(), zeros(64)]),
        Kernel("wide_integers", 2, 64, [integers(128, "u8"), zeros(128, "u8")]),
        Kernel("binary_search", 2, 64, [given(np.sort(reals(999))), n(999), reals(128, seed="x"), zeros(128, "i2")]),
        Kernel("float_library", 2, 32, [reals(64), zeros(512, "f4")], tolerance=APPROXIMATE),
        Kernel("double_library", 1, 32, [reals(32), zeros(256, "f8")], tolerance=(1e-15, 0)),
        Kernel("byte_intrinsics", 1, 64, [integers(64, "u4"), zeros(768, "u4")]),
        Kernel("device_heap", 1, 8, [zeros(8)]),
    ],
    "narrow": [
        Kernel("half_pairs", 1, 64, [reals(128, "f2"), zeros(130, "f2")]),
        Kernel("bfloat_pairs", 1, 64, [reals(128), zeros(64, "u4")]),
        Kernel(
            "pipelined_mma",
            2,
            128,
            [reals(32 * 56, "f2"), reals(56 * 32, "f2", "b"), zeros(1024, "f4"), n(56)],
        ),
        _wmma("wmma_half", "f2", "f4"),
        _wmma("wmma_half_sums", "f2", "f2"),
        _wmma("wmma_int8", "i1", "i4"),
        _wmma("wmma_tf32", "f4", "f4"),
        _wmma("wmma_double", "f8", "f8"),
    ],
    "groups": [
        Kernel("grid_barrier", 3, 64, [integers(192).copy(), zeros(192)], cooperative=True),
        Kernel("barrier_pipeline", 2, 64, [integers(768), zeros(128, "u4")]),
    ],
}
_QKV = [reals(256, "f2"), reals(768, "f2", "k"), reals(768, "f2", "v")]
TRITON = [
    Kernel("layer_norm", 3, None, [reals(600, "f2"), reals(200), zeros(600, "f4"), n(200)], tolerance=APPROXIMATE),
    Kernel("row_softmax", 3, None, [reals(300), zeros(300, "f4"), n(100)], tolerance=APPROXIMATE),
    Kernel("scan_and_sort", 3, None, [integers(192), zeros(192), zeros(192), zeros(32)]),
    Kernel("dropout", 2, None, [reals(256), zeros(256, "u2"), n(1234)]),
    Kernel("matmul", (1, 2), None, [whole(3584, "f2", "a"), whole(7168, "f2", "b"), zeros(2048, "f2"), n(64), n(112)]),
    Kernel("attention", 1, None, [*_QKV, zeros(256, "f4"), n(48)], tolerance=HALF_RESULT),
]
ALL = [(source, kernel) for source, kernels in {**CUDA, "triton": TRITON}.items() for kernel in kernels]


@functools.cache
def _compiled(source, options):
    return rc.compile(FOLDER / f"{source}.cu", target="sm_80", options=options)


def run_kernel(device, source, kernel, options=OPTIONS):
    """The arrays that it may have written, by "name position"."""
    values = [device.array(value) if isinstance(value, np.ndarray) else value for value in kernel.arguments]
    arguments = [rc.ptr(value) if isinstance(value, rc.DeviceArray) else value for value in values]
    if source == "triton":
        module = device.load((FOLDER / "triton" / f"{kernel.name}.ptx").read_bytes())
        kernel = kernel._replace(**json.loads((FOLDER / "triton" / "launches.json").read_text())[kernel.name])
        arguments += [rc.ptr(0), rc.ptr(0)]  # Triton's scratch buffers
    else:
        module = device.load(_compiled(source, options))
    launch = module.kernel(kernel.name).launcher
    launch(kernel.grid, kernel.block, shared=kernel.shared, cooperative=kernel.cooperative)(*arguments)
    return {
        f"{kernel.name} {position}": np.sort(value.numpy()) if kernel.unordered else value.numpy()
        for position, (value, original) in enumerate(zip(values, kernel.arguments, strict=True))
        if isinstance(original, np.ndarray) and original.flags.writeable
    }


def run_kernels(device: rc.Device) -> dict:
    return {name: array for source, kernel in ALL for name, array in run_kernel(device, source, kernel).items()}
