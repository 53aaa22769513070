"""Every code object that ships is executed, with its bounds and its LDS checked."""

import collections
import dataclasses
import functools
import itertools
import unittest.mock

import ml_dtypes
import numpy as np
import pytest

import rawconv as rc
from rawconv.cpu.amdgpu.decoding.code_object import CodeObject
from rawconv.kernels import sources
from rawconv.kernels.family import Buffers
from rawconv.kernels.portable import copy, split_sum, targets
from tests.amd import figures, shipped
from tests.amd.rig import toolchain
from tests.amd.rig.toolchain import emulated_device
from tests.kernels.checking import family_named, prebuilt_candidates


@functools.cache
def ways_to_run(target):
    """For each object, the problems that use it, with their families and configurations."""
    ways, device = collections.defaultdict(list), shipped.device_for(target)
    for problem in itertools.chain.from_iterable(map(shipped.ragged_problems, shipped.TYPES)):
        for family, candidate in prebuilt_candidates(problem, device.info):
            for source in candidate.sources:
                ways[sources.object_path(source)].append((problem, family, candidate.config))
    return ways


def check_copy_kernel(device):
    types = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "int8": np.int8, "fp64": np.float64}
    values = np.random.default_rng(0).integers(-100, 100, (3, 37, 5, 43))
    for source_type, target_type, order in (
        ("fp16", "fp16", (0, 2, 3, 1)),
        ("int8", "int8", (3, 1, 0, 2)),
        ("fp32", "bf16", (1, 0, 2, 3)),
        ("bf16", "fp32", (0, 1, 2, 3)),
        ("fp64", "fp32", (3, 2, 1, 0)),
    ):
        host = values.astype(types[source_type])
        expected = np.ascontiguousarray(host.transpose(order)).astype(types[target_type])
        source, target = device.array(host), device.empty(expected.shape, expected.dtype)
        strides = [[step // array.itemsize for step in array.strides] for array in (host.transpose(order), expected)]
        program = copy.copy_program(device, expected.shape, *strides, source_type, target_type)
        for step in program.bind(Buffers(x=source.address, w=0, y=target.address)):
            step.launcher(*step.args)
        assert target.numpy().tobytes() == expected.tobytes(), (source_type, target_type, order)


def check_many_parts(device):
    """So many that several threads share each sum."""
    for dtype in "fp16", "int8":
        case = shipped.case(rc.ConvProblem(1, 400, 5, (6,), (3,), dtype=dtype, layout="nhwc", bias=True))
        shipped.check_exactly(case, device, family_named("portable_igemm"), {"tile": "128x64", "splits": 19})


def check_wide_sums(device):
    """A sum that is deep enough to need them would take minutes."""
    case = shipped.case(rc.ConvProblem(2, 5, 7, (9,), (3,), dtype="int8", out_dtype="fp32"))
    with unittest.mock.patch.object(rc.ConvProblem, "may_leave_int32", True):
        family, candidate = prebuilt_candidates(case.problem, device.info, [family_named("portable_direct")])[0]
        shipped.check_exactly(case, device, family, candidate.config)


def test_objects_ship_for_every_target():
    assert {path.parent.name for path in shipped.OBJECTS} == set(targets.AMD) >= {*toolchain.TARGETS, "gfx1201"}


@pytest.mark.parametrize(
    ("chip", "hip", "target"),
    [("gfx1151", "6.4", "gfx11-generic"), ("gfx1102", "7.1", "gfx11-generic"), ("gfx1101", "6.3", "gfx1101")],
)
def test_the_rest_of_gfx11_needs_no_compiler_from_hip_6_4(chip, hip, target, monkeypatch):
    monkeypatch.setenv("RAWCONV_NO_COMPILE", "1")
    info = dataclasses.replace(emulated_device("gfx1100").info, kind="hip", target=chip, driver=hip)
    problem = rc.ConvProblem(1, 8, 8, (5, 5), (3, 3))
    assert targets.target_of(info) == target
    assert {candidate.sources[0].target for _, candidate in prebuilt_candidates(problem, info)} == {target} - {chip}


@pytest.fixture
def its_own_objects(path):
    with shipped.choosing(path.parent.name):
        yield


@pytest.mark.parametrize("path", shipped.OBJECTS, ids=shipped.label)
def test_bit_exact_on_ragged_shapes(path, its_own_objects):
    device, image = shipped.device_for(path.parent.name), path.read_bytes()
    before = shipped.executed(device)
    if path == sources.object_path(copy.source_for(path.parent.name)):
        check_copy_kernel(device)
    if path == sources.object_path(split_sum.source_for(path.parent.name)):
        check_many_parts(device)
    if path.stem.endswith("_wide"):
        check_wide_sums(device)
    for problem, family, config in ways_to_run(path.parent.name)[path]:
        shipped.check_exactly(shipped.case(problem), device, family, config)
    executed, contents = shipped.instructions_since(device, before), CodeObject(image).contents
    programs = {program for program, _ in executed if program.code.contents == contents}
    assert programs, "no problem in shipped.py runs this object"
    # A kernel may have a copy of its main loop for each way of loading.
    missed = {each.name for it in programs for at, each in it.reached.instructions.items() if (it, at) not in executed}
    assert not [name for name in missed if name.startswith(("v_mfma", "v_wmma", "s_barrier"))], "a loop never ran"


@pytest.mark.parametrize("target", figures.TARGETS)
@pytest.mark.parametrize(
    ("dtype", "activation", "kind"),
    [("fp16", "gelu", "reals"), ("bf16", "silu", "reals"), ("tf32", "relu", "non-finite"), ("int8", "gelu", "reals")],
)
def test_real_numbers_and_activations_stay_within_the_reference_bound(target, dtype, activation, kind):
    out_dtype = "int8" if dtype == "int8" else None
    problem = rc.ConvProblem(
        2, 6, 9, (7, 5), (3, 3), dtype=dtype, out_dtype=out_dtype, bias=True, scaled=True, activation=activation
    )
    device = emulated_device(target)
    offered = prebuilt_candidates(problem, device.info)
    assert offered
    for family, candidate in offered:
        shipped.case(problem, kind).check(device, family, candidate.config, skew=int(candidate.alignment == 1))


@pytest.mark.parametrize("target", figures.TARGETS)
def test_offsets_past_32_bits(target):
    """The strides are so long that only the corners of a 9 GB input are read, and only their pages exist."""
    side, device, rng = 66_000, emulated_device(target), np.random.default_rng(0)
    problem = rc.ConvProblem(2, 1, 3, (side, side), (1, 1), stride=side - 1, dtype="int8")
    corners, w = rng.integers(1, 100, (2, 1, 2, 2), "i1"), rng.integers(1, 100, problem.w_shape, "i1")
    x, y = device.empty(problem.x_shape, "i1"), device.empty(problem.y_shape, "i4")
    for n, c, row, column in np.ndindex(corners.shape):
        x[n, c, row * (side - 1), column * (side - 1) :][:1].fill(corners[n, c, row, column])
    offered = prebuilt_candidates(problem, device.info)
    assert offered
    for family, candidate in offered:
        y.fill(0)
        weights, program = device.array(w), family.build(problem, device, candidate.config)
        for step in program.bind(Buffers(x.address, weights.address, y.address)):
            step.launcher(*step.args)
        assert np.array_equal(y.numpy(), corners.astype("i4") * w.reshape(3, 1, 1)), family.name
    x.free()


@pytest.mark.parametrize("target", figures.TARGETS)
def test_the_public_functions_choose_a_shipped_kernel(target, monkeypatch):
    monkeypatch.setenv("RAWCONV_NO_COMPILE", "1")
    device, rng = emulated_device(target), np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype("f2") for shape in ((2, 7, 9, 8), (11, 7, 3, 3)))
    assert np.array_equal(rc.conv(x, w, padding="same", device=device), rc.reference.conv(x, w, padding="same"))
    a, b = x.reshape(14, 72), x.reshape(72, 14)
    assert np.array_equal(rc.gemm(a, b, device=device), rc.reference.gemm(a, b))
