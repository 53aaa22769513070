import dataclasses
import itertools
import operator
import random

import numpy as np
import pytest

import rawconv as rc
from rawconv.cpu.ptx.instructions import cp_async
from rawconv.kernels import direct, overlap, sources
from rawconv.kernels.direct.base import SHIPPED_TYPES, fits
from rawconv.kernels.direct.shape import shape_of
from rawconv.kernels.family import Buffers
from rawconv.kernels.portable import copy
from rawconv.ops import choices
from tests.kernels.checking import H100, KINDS, Case, Chosen, family_named
from tests.kernels.direct.drawing import TYPES, configs, draw, geometry, takes

pytestmark = pytest.mark.filterwarnings("ignore:passed, but inconclusive")

DRAWS = [
    (family.name, dtype, layout)
    for family in direct.FAMILIES
    for dtype in TYPES
    for layout in ("nhwc", "nchw")
    if takes(family.name, dtype, layout)
]

# Between them these reach every object that ships.
COMMON_LAYERS = [
    {"c": 3, "k": 64, "size": (22, 38), "filter": 7, "stride": 2, "pad_left": 3, "pad_right": (3, 5)},
    {"c": 3, "k": 58, "size": (9, 22), "filter": 3, "stride": 2},
    {"c": 3, "k": 35, "size": (11, 20), "filter": 3, "stride": 2},
    {"c": 1, "k": 4, "size": (9, 24), "filter": 3, "pad_left": 1},
    {"c": 16, "k": 16, "size": (9, 72), "filter": 3, "pad_left": 1},
    {"c": 16, "k": 16, "size": (9, 16), "filter": 3, "pad_left": 1, "stride": 2},
    {"c": 16, "k": 16, "size": (9, 24), "filter": 1},
    {"c": 40, "k": 3, "size": (9, 24), "filter": 3, "pad_left": 1},
    *(
        {"c": 32, "k": 32, "groups": groups, "size": (9, 12), "filter": taps, "pad_left": taps // 2, "stride": stride}
        for groups, taps in [(32, 3), (32, 5), (32, 7), (8, 3)]
        for stride in (1, 2)
    ),
    {"c": 16, "k": 16, "groups": 16, "size": (9, 11), "filter": 5, "pad_left": 4, "dilation": 2},
    {"c": 16, "k": 16, "groups": 16, "size": (21,), "filter": 4, "pad_left": 3, "pad_right": 0},
]


@pytest.fixture(autouse=True)
def nvidia(device):
    if device.info.kind == "hip":
        pytest.skip("the direct kernels are for NVIDIA GPUs")


@pytest.fixture
def compiler(device):
    if not sources.can_compile(device.info):
        pytest.skip("needs NVRTC")


@pytest.mark.parametrize(("name", "dtype", "layout"), DRAWS)
def test_random_problems_in_random_configurations(device, compiler, name, dtype, layout):
    problem, rng = draw(name, 0, device.info, dtype, layout)
    config = rng.choice(configs(name, problem, device.info))
    for kind in KINDS:
        Case(problem, kind).check(device, name, config)


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize("seed", range(12))
def test_shipped_gather_kernels_take_any_shape(device, layout, seed):
    problem, rng = draw("direct_gather", seed, device.info, ("fp16", "bf16")[seed % 2], layout, fused=False)
    problem = dataclasses.replace(problem, bias=seed % 3 > 0, activation="relu" if seed % 3 == 2 else None)
    config = rng.choice(configs("direct_gather", problem, device.info, shipped=True))
    for kind in ("integers", "non-finite"):
        Case(problem, kind, seed).check(device, "direct_gather", config)


@pytest.mark.parametrize("name", ["direct_depthwise", "direct_planes", "direct_blocks"])
@pytest.mark.parametrize("seed", range(8))
def test_shipped_kernels_take_any_size_and_padding(device, name, seed):
    dtype, layout = ("fp16", "bf16")[seed % 2], "nhwc" if name == "direct_depthwise" or seed % 4 > 2 else "nchw"
    draws = (draw(name, 1000 * seed + attempt, device.info, dtype, layout, fused=False) for attempt in range(1000))
    problem, rng = next(each for each in draws if configs(name, each[0], device.info, shipped=True))
    Case(problem, KINDS[seed % 3], seed).check(
        device, name, rng.choice(configs(name, problem, device.info, shipped=True))
    )


@pytest.mark.parametrize("family", direct.FAMILIES, ids=lambda family: family.name)
def test_every_shipped_object_runs(device, family):
    left = {overlap.twin(source, sources.sm_number(device.info)) for source in family.prebuilt()}
    for layer in COMMON_LAYERS:
        for dtype, layout in itertools.product(SHIPPED_TYPES, ("nhwc", "nchw")):
            problem = rc.ConvProblem(n=2, dtype=dtype, layout=layout, **layer)
            if family.refusal(problem, device.info):
                continue
            for layout in family.layouts_like(problem, shape_of(problem), device.info, None):
                source = family.source_of(problem, layout, device.info)
                if source in left and fits(layout, device.info):
                    left.remove(source)
                    Case(problem, "integers").check(device, family, layout.config)
                flipped, gradient = family.flipped(layout), as_data_gradient(problem)
                if flipped and gradient and (source := family.source_of(problem, flipped, device.info)) in left:
                    left.remove(source)
                    config = {"family": family.name, **layout.config, "flipped": 1}
                    Case(gradient).check(device, Chosen(choices.configured(gradient, device.info, None, config)), {})
    assert not left


def as_data_gradient(forward):
    """The gradient that it stands for, or None."""
    reach = [(taps - 1) * dilation for taps, dilation in zip(forward.filter, forward.dilation, strict=True)]
    left, right = (tuple(map(operator.sub, reach, pads)) for pads in (forward.pad_left, forward.pad_right))
    if max(forward.stride) > 1 or min(left + right) < 0:
        return None
    sizes = {"c": forward.k, "k": forward.c, "size": forward.out_size, "pad_left": left, "pad_right": right}
    return dataclasses.replace(forward, direction="data", **sizes)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("direct_depthwise", "nhwc"),
        ("direct_planes", "nchw"),
        *itertools.product(("direct_blocks", "direct_banded"), ("nhwc", "nchw")),
    ],
)
def test_a_data_gradient_reads_the_weights_as_they_lie(device, compiler, name, layout, seed):
    draws = (draw(name, 1000 * seed + attempt, device.info, "fp16", layout) for attempt in range(1000))
    gradients = ((found, rng) for forward, rng in draws if (found := as_data_gradient(forward)))
    offers = ((problem, rng.choice(choices.offered(problem, device.info, family=name))) for problem, rng in gradients)
    problem, choice = next(offer for offer in offers if offer[1].candidate.flipped_sources)
    assert len(choice.candidate.sources) == 1
    assert choice.build(device).workspace_size == 0
    for kind in ("integers", "non-finite"):
        Case(problem, kind, seed).check(device, Chosen(choice), {})


@pytest.mark.parametrize(("c", "k"), list(itertools.permutations((1, 2, 4, 8), 2)))
def test_groups_with_more_or_fewer_channels_out_than_in(device, compiler, c, k):
    rng, name = random.Random(f"{c} {k}"), "direct_depthwise"
    for round_ in range(1 if device.info.emulated else 8):
        groups, dtype = rng.choice((3, 8, 34)), rng.choice(SHIPPED_TYPES)
        shape = geometry(rng, widths=range(1, 20))
        problem = rc.ConvProblem(2, groups * c, groups * k, groups=groups, dtype=dtype, layout="nhwc", **shape)
        config = rng.choice(configs(name, problem, device.info))
        Case(dataclasses.replace(problem, bias=True), KINDS[round_ % 3]).check(device, name, config)

        shape |= {"stride": 1, "dilation": 1, "filter": 3, "pad_left": 1, "pad_right": 1}
        gradient = dataclasses.replace(problem, direction="data", **shape)
        offered = choices.offered(gradient, device.info, family=name)
        choice = rng.choice([each for each in offered if each.has_sizes == (c < k)] or offered)
        assert choice.build(device).workspace_size == 0
        Case(gradient).check(device, Chosen(choice), {})


@pytest.mark.parametrize(
    ("name", "layout"),
    [("direct_depthwise", "nhwc"), ("direct_planes", "nchw"), ("direct_banded", "nchw"), ("direct_blocks", "nhwc")],
)
def test_a_data_gradient_of_crsk_filters_is_right(device, name, layout):
    taps, groups = (3, 2) if name == "direct_blocks" else (7, 32)
    options = {"groups": groups, "layout": layout, "filter_layout": "crsk", "direction": "data"}
    problem = rc.ConvProblem(2, 32, 32, (8, 10), taps, pad_left=taps // 2, **options)
    choice = next(each for each in choices.offered(problem, device.info, family=name) if each.prebuilt)
    Case(problem).check(device, Chosen(choice), {})


def test_a_shipped_kernel_waits_for_earlier_work_where_launches_overlap():
    hopper = rc.Device("cpu:sm_90")
    problem = rc.ConvProblem(2, 32, 32, (9, 12), 3, pad_left=1, groups=32, layout="nhwc")
    config = configs("direct_depthwise", problem, hopper.info, shipped=True)[0]
    (source,) = family_named("direct_depthwise").configured(problem, hopper.info, config).sources
    assert b"griddepcontrol" not in sources.object_path(source).read_bytes()
    assert b"griddepcontrol.wait" in sources.prepare(source, hopper.info).images[0].data
    Case(problem).check(hopper, "direct_depthwise", config)


def test_a_kernel_that_never_waits_has_no_twin():
    with pytest.raises(rc.LoadError, match="cannot overlap"):
        sources.prepare(overlap.twin(copy.source_for("sm_80"), 90), H100)


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_a_block_takes_several_tiles(device, layout):
    """So both patch buffers are refilled. Odd rows make every copy misaligned."""
    n = device.info.multiprocessors * 3
    problem = rc.ConvProblem(n=n, c=3, k=24, size=(31, 37), filter=3, pad_left=1, layout=layout)
    config = configs("direct_gather", problem, device.info, shipped=True)[0]
    chosen = next(one for one in family_named("direct_gather").fitting(problem, device.info) if one.config == config)
    assert chosen.extent > 2 * chosen.grid[0]
    Case(problem, "integers").check(device, "direct_gather", config)


@pytest.mark.parametrize("dtype", ["fp16", "fp32", "tf32"])
def test_an_infinity_stays_one_and_stays_in_its_windows(device, compiler, dtype):
    """Three taps in pairs leave a spare place, and splitting an infinity into two tf32 numbers gives a NaN."""
    problem = rc.ConvProblem(n=1, c=1, k=8, size=(40,), filter=3, stride=2, dtype=dtype, layout="nhwc")
    case = Case(problem)
    case.arrays["x"][...] = 1
    case.arrays["w"][...] = 2
    case.arrays["x"][0, 7] = -np.inf
    widest = max(configs("direct_gather", problem, device.info), key=lambda config: config["piece_bytes"])
    result = case.run(device, family_named("direct_gather").build(problem, device, widest))
    assert result[0, :, 0].tolist() == [6, 6, 6, -np.inf] + [6] * 15


@pytest.mark.parametrize(
    ("name", "layer", "wanted"),
    [
        ("direct_gather", {"c": 3, "k": 8, "size": (11, 15), "layout": "nhwc"}, {"specialize": 0}),
        ("direct_gather", {"c": 1, "k": 8, "size": (1, 3), "layout": "nchw"}, {"specialize": 0}),
        ("direct_planes", {"c": 3, "k": 3, "groups": 3, "size": (5, 7)}, {"staged_rounds": 1}),
        ("direct_banded", {"c": 2, "k": 2, "groups": 2, "size": (5, 7)}, {}),
    ],
)
def test_no_copy_spans_the_end_of_a_tensor(device, compiler, monkeypatch, name, layer, wanted):
    """On an H100, compute-sanitizer counts a cp.async of part of a chunk as a read of all of it."""
    if not device.info.emulated:
        pytest.skip("on a GPU, compute-sanitizer checks this")
    read_prefix = cp_async._read_prefix

    def read_whole(memory, access, base, length, mask):
        read_prefix(memory, access, base, (length != 0) * np.uint32(access.size), mask)
        return read_prefix(memory, access, base, length, mask)

    monkeypatch.setattr(cp_async, "_read_prefix", read_whole)
    case = Case(rc.ConvProblem(n=3, filter=3, pad_left=1, **layer))
    config = next(config for config in configs(name, case.problem, device.info) if wanted.items() <= config.items())
    x, w = (device.array(case.arrays[operand]) for operand in "xw")
    y = device.empty(case.problem.y_shape, "fp16")
    for step in family_named(name).build(case.problem, device, config).bind(Buffers(x.address, w.address, y.address)):
        step.launcher(*step.args)
    rc.assert_close(y, case.expected)
