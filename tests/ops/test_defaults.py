"""The choice with no tuning, for an H100."""

import dataclasses

import pytest

import rawconv as rc
from rawconv.kernels import sources
from rawconv.ops import choices, defaults
from tests.kernels.checking import H100

SIDES = (24, 28, 40, 56, 64)
LAYERS = [
    rc.ConvProblem(32, 128, 128, (28, 28), 3, pad_left=1, layout="nhwc", activation="silu"),
    rc.ConvProblem(32, 256, 64, (28, 28), 1, dtype="bf16"),
    rc.ConvProblem(32, 64, 128, (28, 28), 3, 2, pad_left=1, layout="nhwc", direction="data"),
    rc.ConvProblem(32, 64, 64, (28, 28), 3, pad_left=1, layout="nhwc", direction="weights"),
]


@pytest.fixture(autouse=True)
def _with_a_compiler_and_no_memory(monkeypatch):
    monkeypatch.delenv("RAWCONV_NO_COMPILE", raising=False)
    monkeypatch.setattr(sources, "can_compile", lambda info: True)
    defaults._searched.cache_clear()
    yield
    defaults._searched.cache_clear()


def at(layer, side):
    return defaults.ranked(dataclasses.replace(layer, size=(side, side)), H100)[0]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.label)
def test_a_new_size_needs_no_search_and_no_second_compilation(layer, monkeypatch):
    first = at(layer, 32)
    monkeypatch.setattr(choices, "offered", None)
    chosen = [first, *(at(layer, side) for side in SIDES)]
    compiled = {source for choice in chosen for source in choice.candidate.sources if not sources.is_prebuilt(source)}
    assert len(compiled) in ([1] if layer.activation else [0, 1])


@pytest.mark.parametrize("layer", LAYERS[:2], ids=lambda layer: layer.label)
def test_the_choice_does_not_depend_on_what_came_before(layer):
    upwards = [at(layer, side).config for side in SIDES]
    defaults._searched.cache_clear()
    assert [at(layer, side).config for side in reversed(SIDES)] == upwards[::-1]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.label)
def test_the_quick_prebuilt_choice_is_that_of_a_full_search(layer, monkeypatch):
    monkeypatch.setenv("RAWCONV_NO_COMPILE", "1")
    best = next(choice for choice in choices.offered(layer, H100) if choice.prebuilt)
    monkeypatch.setattr(choices, "offered", None)
    quick = defaults.ranked(layer, H100)[0]
    assert quick.prebuilt
    assert quick.estimate_us <= 1.05 * best.estimate_us


@pytest.mark.parametrize(
    "layer",
    [
        rc.ConvProblem(8, 256, 64, (130, 130), 1, dtype="bf16", direction="weights"),  # a tile takes several boxes
        rc.ConvProblem(1, 544, 128, (14, 14), 1, dtype="bf16", direction="data"),  # one small image has its own winner
    ],
    ids=lambda layer: layer.label,
)
def test_the_default_is_near_the_best_that_ships(layer):
    best = next(choice for choice in choices.offered(layer, H100) if choice.prebuilt)
    assert defaults.ranked(layer, H100)[0].estimate_us <= 1.05 * best.estimate_us


def test_with_no_compiler_installed_a_new_size_needs_no_search(monkeypatch):
    monkeypatch.setattr(sources, "can_compile", lambda info: False)
    monkeypatch.setattr(sources, "is_cached", lambda source, info: False)
    at(LAYERS[0], 32)
    monkeypatch.setattr(choices, "offered", None)
    assert all(at(LAYERS[0], side).prebuilt for side in SIDES)


def test_a_size_that_suits_none_of_the_layers_kernels_is_searched(monkeypatch):
    layer, quick = LAYERS[0], choices.quick

    def only_the_plainest(problem, info, like=None, among=None):
        return [choice for choice in quick(problem, info, like) if choice.family.name == "portable_direct"]

    monkeypatch.setattr(choices, "quick", only_the_plainest)
    assert defaults.ranked(layer, H100)[0].family.name.startswith("hopper")


def test_a_models_layer_is_not_compiled_again_at_each_size():
    layer = rc.ConvProblem(64, 96, 96, (56, 56), 7, pad_left=3, groups=96, layout="nhwc")
    sized = [dataclasses.replace(layer, size=(side, side)) for side in (56, 80)]
    assert any(defaults.ranked(problem, H100)[0].has_sizes for problem in sized)
    assert not any(defaults.ranked(problem, H100, many_sizes=True)[0].has_sizes for problem in sized)


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("direction", ["forward", "data", "weights"])
def test_every_sample_of_a_ragged_layer_has_outputs(dims, direction):
    layer = rc.ConvProblem(2, 96, 96, (7,) * dims, 3, direction=direction)
    assert all(min(defaults._sample(layer, fixed).out_size) > 0 for fixed in defaults._SIZES)
    assert defaults.ranked(layer, H100)
