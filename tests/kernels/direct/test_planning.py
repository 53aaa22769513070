import dataclasses
import json
import math
import random

import pytest

import rawconv as rc
from rawconv.kernels import direct, sources
from rawconv.kernels.direct.shape import shape_of
from rawconv.kernels.direct.stencil import Window
from tests.kernels.checking import H100, family_named
from tests.kernels.direct.drawing import TYPES, draw, geometry, takes

STEM = rc.ConvProblem(n=64, c=3, k=64, size=(224, 224), filter=7, stride=2, pad_left=3)


@pytest.mark.parametrize("family", direct.FAMILIES, ids=lambda family: family.name)
def test_candidates_are_ranked_distinct_and_never_beat_memory(family):
    for seed in range(10):
        problem, _ = draw(family.name, seed, H100, "fp16", "nhwc")
        problem = dataclasses.replace(problem, n=4096)
        candidates = family.candidates(problem, H100)
        estimates = [candidate.estimate_us for candidate in candidates]
        assert estimates == sorted(estimates)
        assert estimates[0] > problem.min_bytes / 3.0e6
        assert len({json.dumps(candidate.config) for candidate in candidates}) == len(candidates)


@pytest.mark.parametrize("family", direct.FAMILIES, ids=lambda family: family.name)
def test_a_name_stands_for_one_source(family):
    named = {source.name: source for source in family.prebuilt()}
    for seed in range(3):
        for dtype in (dtype for dtype in TYPES if takes(family.name, dtype, "nhwc")):
            problem, _ = draw(family.name, seed, H100, dtype, "nhwc")
            candidates = family.candidates(problem, H100)
            assert candidates
            for (source,) in (candidate.sources for candidate in candidates):
                assert named.setdefault(source.name, source) == source


def test_any_problem_is_refused_or_has_candidates():
    rng = random.Random(0)
    for _ in range(150):
        groups, c = rng.choice((1, 1, 1, 2, 16, 48)), rng.choice((1, 1, 2, 3, 4, 8, 16, 33))
        sizes = geometry(rng, widths=(1, 2, 7, 8, 64, 3000), taps=(1, 1, 3, 7, 31))
        problem = rc.ConvProblem(
            n=rng.choice((1, 3, 70000)),
            c=c * groups,
            k=rng.choice((c, c, 1, 3, 200)) * groups,
            groups=groups,
            dtype=rng.choice(TYPES),
            layout=rng.choice(("nhwc", "nchw")),
            **sizes,
        )
        for family in direct.FAMILIES:
            if family.refusal(problem, H100) is None:
                assert 0 < family.candidates(problem, H100)[0].estimate_us < math.inf, problem


def test_a_window_counts_the_products_that_fall_inside_a_whole_row():
    rng = random.Random(0)
    for _ in range(300):
        tile_w, taps, stride, dilation, pad, row = (rng.randint(least, 9) for least in (1, 1, 1, 1, 0, 0))
        window = Window(2, tile_w, 3, taps, stride_w=stride, dilation_w=dilation, pad_w=pad, whole_row=row)
        columns = [output * stride + tap * dilation - pad for output in range(tile_w) for tap in range(taps)]
        assert window.products == 2 * 3 * sum(not row or 0 <= column < row for column in columns)
    assert Window(1, 4, 1, 2**30 + 1, pad_w=2**29, whole_row=4).products == 16


@pytest.mark.parametrize(("name", "layout"), [("direct_depthwise", "nhwc"), ("direct_planes", "nchw")])
def test_a_window_too_wide_to_unroll_is_taken_a_tap_at_a_time(name, layout):
    def dilated(by):
        return rc.ConvProblem(64, 256, 256, (8,), (3,), dilation=by, pad_left=by, groups=256, layout=layout)

    def band_rows(by):
        return {each.config["band_h"] for each in family_named(name).fitting(dilated(by), H100)}

    assert (band_rows(64), band_rows(4096)) == ({0, 1}, {0})


def test_a_shipped_kernel_is_always_offered():
    gather = family_named("direct_gather")
    assert any(sources.is_prebuilt(candidate.sources[0]) for candidate in gather.candidates(STEM, H100))


@pytest.mark.parametrize(
    ("change", "target", "reason"),
    [
        ({}, "gfx942", "NVIDIA"),
        ({}, "sm_75", "sm_80"),
        ({"input_op": "v * v"}, "sm_90", "C expressions"),
        ({"size": (16384, 16384)}, "sm_90", "1 GiB"),
        ({"c": 256}, "sm_90", "few input channels"),
        ({"filter": (200, 200)}, "sm_90", "fits"),
    ],
)
def test_refusals_say_why(change, target, reason):
    info = dataclasses.replace(H100, target=target)
    assert reason in family_named("direct_gather").refusal(dataclasses.replace(STEM, **change), info)


def test_a_configuration_that_it_never_offered_is_refused(device):
    gather = family_named("direct_gather")
    config = dict(gather.candidates(STEM, H100)[0].config) | {"tile_pixels": 100}
    with pytest.raises(rc.Error, match="no configuration"):
        gather.build(STEM, device, config)


def test_only_axes_that_the_filter_leaves_alone_are_merged():
    temporal = shape_of(rc.ConvProblem(n=1, c=3, k=8, size=(4, 5, 6), filter=(3, 1, 1), pad_left=(1, 0, 0)))
    assert (temporal.in_d, temporal.in_h, temporal.in_w, temporal.filter_h, temporal.pad_h) == (1, 4, 30, 3, 1)
    padded = shape_of(rc.ConvProblem(n=1, c=3, k=8, size=(5, 6), filter=1, pad_right=(0, 1)))
    assert (padded.in_h, padded.in_w, padded.out_w) == (5, 6, 7)
