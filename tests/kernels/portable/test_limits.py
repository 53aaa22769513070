"""Old chips, grids that are too small, and tensors past 2^31 elements."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawconv as rc
from rawconv.kernels import portable
from rawconv.kernels.family import Buffers
from rawconv.kernels.portable import targets
from rawconv.kernels.portable.layouts import slabs
from rawconv.ops import planner
from tests.kernels.checking import Case, family_named, prebuilt_candidates

CONV_FAMILIES = ("portable_igemm", "portable_tables", "portable_direct")
PROBLEMS = [
    rc.ConvProblem(1, 8, 8, (8, 8), (3, 3)),
    rc.GemmProblem(8, 8, 8),
    rc.ShiftProblem(1, 1, 1, (2, 2), (0,), (0,)),
]


def chip(kind, target):
    return dataclasses.replace(rc.Device("cpu").info, kind=kind, target=target, name="A card")


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.op)
def test_a_chip_before_ampere_is_refused_by_name(problem):
    with pytest.raises(rc.ProblemError, match=r"A card is sm_75, and the kernels need sm_80 \(Ampere\) or later"):
        planner.choices(problem, chip("cuda", "sm_75"))


def test_an_amd_chip_without_matrix_units_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("RAWCONV_NO_COMPILE", "1")
    with pytest.raises(
        rc.ProblemError, match=r"(?s)is gfx1030, and the kernel needs the matrix.*other chips need hiprtc"
    ):
        planner.choices(PROBLEMS[0], chip("hip", "gfx1030"))


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_120", "gfx90a:sramecc+:xnack-", *targets.AMD])
def test_every_portable_family_ships_for_every_chip_and_type(target):
    info = chip("hip" if target.startswith("gfx") else "cuda", target)
    for family in (family for family in portable.FAMILIES if family.name.startswith("portable")):
        problem = next(problem for problem in PROBLEMS if isinstance(problem, family.problem_type))
        dtypes = ["fp16", "bf16", "fp32"] + ["tf32"] * (problem.op != "shift")
        if family.directions != ("forward",):
            problem = dataclasses.replace(problem, direction=family.directions[0])
        elif problem.op != "shift":
            dtypes.append("int8")
        for dtype in dtypes:
            assert prebuilt_candidates(dataclasses.replace(problem, dtype=dtype), info, [family]), (family.name, dtype)


@given(st.tuples(*[st.integers(1, 5)] * 4), st.integers(1, 700))
def test_slabs_cover_the_output_in_order(extent, most_rows):
    pixels = np.arange(math.prod(extent)).reshape(extent)
    parts = [
        pixels[
            tuple(slice(start, start + length) for start, length in zip(slab.origin, slab.extent, strict=True))
        ].ravel()
        for slab in slabs(extent, most_rows)
    ]
    assert max(map(len, parts)) <= most_rows
    assert np.array_equal(np.concatenate(parts), pixels.ravel())


@pytest.mark.parametrize("family", CONV_FAMILIES)
@pytest.mark.parametrize(
    "problem",
    [
        rc.ConvProblem(7, 3, 5, (9, 9), (3, 3), pad_left=1, layout="nhwc"),
        rc.ConvProblem(1, 2, 3, (2, 47, 24), (2, 3, 1), (1, 2, 1), pad_left=(1, 2, 0), pad_right=0),
        rc.ConvProblem(2, 2, 3, (1100,), (3,), (2,), pad_left=2),
        rc.ConvProblem(1, 2, 3, (520,), (1,)),
    ],
    ids=["batch", "rows", "row", "pointwise"],
)
def test_a_problem_past_the_grid_takes_several_launches(device, monkeypatch, family, problem):
    monkeypatch.setattr(targets, "most_blocks", lambda info: 2)
    config = {"tile": "128x64"}
    assert len(family_named(family).build(problem, device, config).bind(Buffers(16, 16, 16))) > 1
    Case(problem).check(device, family, config)


def test_a_sum_past_2_31_products_is_refused():
    with pytest.raises(rc.ProblemError, match="sum of 4294967296 products"):
        planner.choices(rc.ConvProblem(1, 2**16, 1, (2**16,), (2**16,)), chip("cuda", "sm_80"))


@pytest.mark.parametrize("problem", [rc.ConvProblem(2**30, 1, 1, (2**30,), (1,)), rc.GemmProblem(2**30, 2**30, 1)])
def test_an_output_past_any_memory_is_refused_before_its_launches_are_listed(problem):
    with pytest.raises(rc.ProblemError, match=rf"it has {2**60} outputs, and the limit is 2\^39"):
        planner.choices(problem, chip("cuda", "sm_80"))


def test_a_bad_tile_is_refused(device):
    with pytest.raises(rc.ProblemError, match="its tiles are 128x128"):
        family_named("portable_igemm").build(PROBLEMS[0], device, {"tile": "3x3"})


@pytest.mark.gpu
@pytest.mark.parametrize("family", CONV_FAMILIES)
@pytest.mark.parametrize(("c", "k", "size"), [(16, 16, (256, 256)), (1, 1, (1024, 1024))], ids=["elements", "pixels"])
def test_tensors_past_2_31(device, family, c, k, size):
    """Three different images repeat along the batch, so the last ones can be checked against a small reference."""
    options = {"pad_left": 1, "dtype": "int8", "out_dtype": "int8", "scaled": True}
    case = Case(rc.ConvProblem(3, c, k, size, (3, 3), **options))
    repeats = 684
    problem = dataclasses.replace(case.problem, n=3 * repeats)
    assert min(math.prod(problem.x_shape), math.prod(problem.y_shape)) > 2**31
    x, y = device.empty(problem.x_shape, "int8"), device.zeros(problem.y_shape, "int8")
    arrays = {name: device.array(array) for name, array in case.arrays.items()}
    for first in range(0, problem.n, 3):
        x[first : first + 3].copy_from(arrays["x"])
    rc.plan(problem, device, config={"family": family})(x, arrays["w"], y, scale=arrays["scale"])
    for first in (0, problem.n - 6, problem.n - 3):
        rc.assert_close(y[first : first + 3].numpy(), case.expected)
    x.free()
    y.free()
