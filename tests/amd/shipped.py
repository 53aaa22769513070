"""The code objects that ship, and ragged problems that take each of their ways of loading."""

import collections
import functools
import unittest.mock

import numpy as np

import rawconv as rc
from rawconv.kernels import sources
from rawconv.kernels.family import Buffers
from rawconv.kernels.portable import targets
from tests.kernels.checking import Case

OBJECTS = sorted((sources.ROOT / "hsaco").glob("*/*.hsaco"))
TYPES = ("fp16", "bf16", "fp32", "int8")


def label(path):
    return f"{path.parent.name}/{path.stem}"


def device_for(target):
    """The generic objects run on the one gfx11 chip that is emulated."""
    return rc.Device(f"cpu:{'gfx1100' if target == targets.OTHER_GFX11 else target}")


def choosing(target):
    """While it lasts, the kernels' host code takes that target's objects."""
    return unittest.mock.patch.object(targets, "target_of", lambda info: target)


def executed(device):
    """For each program that the device has loaded, how often a wave has run each of its blocks."""
    programs = (program for loaded in device.backend.objects.values() for program in loaded.programs.values())
    return {program: program.executed.copy() for program in programs}


def instructions_since(device, before):
    """How many waves ran each instruction, by its program and its address."""
    counts = collections.Counter()
    for program, blocks in executed(device).items():
        for block, waves in (blocks - before.get(program, collections.Counter())).items():
            counts.update({(program, address): waves for address in block.instructions})
    return counts


def _convolutions(dtype):
    conv = functools.partial(rc.ConvProblem, dtype=dtype)
    chunk = 16 // {"fp32": 4, "int8": 1}.get(dtype, 2)  # channels in 16 bytes
    # One element at a time; two tiles each way, both partly empty.
    yield conv(2, 5, 67, (15, 11), (3, 2), (2, 1), (1, 2), (1, 0), (2, 1), layout="nchw")
    # 16 bytes at a time, with an epilogue.
    yield conv(3, 3 * chunk, 20, (7, 9), (1, 3), pad_left=(0, 1), layout="nhwc", bias=True, activation="relu")
    # x by elements and w by 16 bytes, as NCHW mostly is.
    yield conv(1, 2 * chunk, 8, (5, 6), (3, 1), pad_left=(1, 0), layout="nchw", out_dtype="fp32")
    # Words, groups and three dimensions.
    yield conv(1, 3 * chunk // 2, 10, (3, 5, 4), (2, 2, 3), pad_left=1, groups=2, layout="nhwc", out_dtype="fp32")
    # Loads across rows, for both operands.
    yield conv(3, 37, 24, (4, 6), (1, 1), layout="nchw", filter_layout="crsk", scaled=True, bias=True)
    # x by 16 bytes and w across rows, with 16-byte stores.
    yield conv(1, chunk, 8, (11,), (3,), layout="nhwc", filter_layout="crsk", out_dtype="fp32")
    # Depthwise, in one dimension.
    yield conv(2, 3, 6, (37,), (5,), stride=3, pad_left=2, groups=3)
    # Stores of single bytes.
    yield conv(1, 3, 5, (9,), (2,), layout="nhwc", out_dtype="int8", scaled=True)
    if dtype == "int8":
        yield conv(2, 8, 12, (5, 6), (3, 3), pad_left=1, vector=4, out_dtype="int8", scaled=True, rounding="away")


def _shifts(dtype):
    for n, c, k, border in (3, 37, 67, "zero"), (8, 41, 16, "unshifted"), (8, 33, 5, "zero"), (6, 9, 2, "unshifted"):
        shift_h, shift_w = [i % 3 - 1 for i in range(c)], [i % 5 - 2 for i in range(c)]
        yield rc.ShiftProblem(n, c, k, (5, 9), shift_h, shift_w, border, dtype)


def _gradients(dtype):
    conv = functools.partial(rc.ConvProblem, dtype=dtype)
    # By elements, with a phase that meets no tap; then by 16 bytes, with an epilogue.
    yield conv(2, 3, 19, (9, 7), (3, 2), (2, 3), pad_left=(1, 0), direction="data")
    yield conv(1, 4, 24, (6, 5), (2, 3), 2, layout="nhwc", direction="data", bias=True, activation="relu")
    if dtype != "int8":
        # By elements, with the bias's gradient; then across rows, over so many pixels that the sum is split.
        yield conv(2, 2, 4, (9, 7), (2, 5), (2, 1), pad_left=1, groups=2, direction="weights", bias=True)
        yield conv(3, 8, 8, (97,), (1,), layout="nhwc", direction="weights", out_dtype="fp32", bias=True)


def ragged_problems(dtype):
    yield from _gradients(dtype)
    yield from _convolutions(dtype)
    yield rc.GemmProblem(131, 19, 45, trans_a=True, trans_b=True, dtype=dtype)
    if dtype != "int8":
        yield from _shifts(dtype)


@functools.cache
def case(problem, kind="integers"):
    """The targets share each problem's data and reference."""
    return Case(problem, kind)


def check_exactly(case, device, family, config):
    """On allocations of just the tensors' sizes, so that a stray read faults even if its value is dropped."""
    program = family.build(case.problem, device, config)
    rights = {name: np.ascontiguousarray(expected.values) for name, expected in case.references.items()}
    arrays = {name: device.array(values) for name, values in case.arrays.items()}
    arrays |= {name: device.array((~right.view(np.uint8)).view(right.dtype)) for name, right in rights.items()}
    arrays["workspace"] = device.array(np.full(program.workspace_size, 0xFF, np.uint8))
    for step in program.bind(Buffers(**{name: array.address for name, array in arrays.items()})):
        step.launcher(*step.args)
    for name, right in rights.items():
        result = arrays[name].numpy()
        assert result.tobytes() == right.tobytes(), (
            f"{program.kernel} differs from the reference on {case.problem}\n"
            f"{rc.compare(result, case.references[name])}"
        )
