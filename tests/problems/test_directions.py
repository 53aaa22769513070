"""Gradients and transposed convolutions, as problems and in the notations."""

import dataclasses
import itertools

import pytest

import rawconv as rc
from rawconv.problems import phases
from rawconv.problems.notations import reading

LINE = "MIOpenDriver convfp16 -n 2 -c 4 -k 6 -H 9 -W 9 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2"
LAYER = rc.ConvProblem(2, 4, 6, (9, 9), (3, 3), 2, pad_left=1)


def problems(text, **overrides):
    return [entry.problem for entry in reading.read([text], overrides).entries]


def test_the_phases_hold_each_meeting_of_a_tap_and_an_input_once():
    for size, taps, stride, dilation, pad in itertools.product((1, 7), (1, 2, 5), (1, 2, 4, 6), (1, 2, 3), (0, 3)):
        meetings = [
            (phase.start + j * stride, phase.first_tap + q * phase.tap_step, j + phase.reach - q * phase.output_step)
            for phase in phases.axis_phases(size, taps, stride, dilation, pad)
            for j, q in itertools.product(range(phase.inputs), range(phase.taps))
        ]
        reaches = ((i, tap, i + pad - tap * dilation) for i, tap in itertools.product(range(size), range(taps)))
        assert sorted(meetings) == [(i, tap, far // stride) for i, tap, far in reaches if far % stride == 0]


@pytest.mark.parametrize(
    ("direction", "roles", "depth"),
    [
        ("forward", ["factor", "factor", "output", "epilogue"], 36),
        ("data", ["output", "factor", "factor", "epilogue"], 24),
        ("weights", ["factor", "output", "factor", "output"], 50),
    ],
)
def test_every_direction_has_the_layers_shapes(direction, roles, depth):
    problem = dataclasses.replace(LAYER, direction=direction, bias=True, out_dtype="fp32")
    assert [operand.shape for operand in problem.operands[:3]] == [LAYER.x_shape, LAYER.w_shape, LAYER.y_shape]
    assert [operand.role for operand in problem.operands] == roles
    assert [operand.dtype == "fp16" for operand in problem.operands] == [role == "factor" for role in roles]
    assert problem.operands[3].shape == (4 if direction == "data" else 6,)
    assert (problem.flop, problem.depth) == (LAYER.flop, depth)
    assert rc.ConvProblem(**problem.to_dict()) == problem


def test_a_forward_problems_dict_has_only_the_first_releases_fields():
    assert not {"direction", "residual", "bias_dtype"} & set(LAYER.to_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"direction": "backward"}, "one of forward, data, weights"),
        ({"direction": "weights", "dtype": "int8"}, "takes fp16"),
        ({"direction": "weights", "residual": True}, "residual is set"),
        ({"direction": "weights", "pad_right": -1}, "at least 0"),
        ({"direction": "data", "dtype": "int8", "vector": 4, "k": 8}, "forward convolutions only"),
        ({"residual": True, "out_dtype": "int8"}, "floating-point output"),
        ({"bias_dtype": "int8"}, "bias_dtype must be one of"),
    ],
)
def test_what_has_no_meaning_is_refused(changes, message):
    with pytest.raises(rc.ProblemError, match=message):
        dataclasses.replace(LAYER, **changes)


@pytest.mark.parametrize(
    ("flag", "asked", "directions"),
    [
        *[(flag, None, ["forward"]) for flag in ("", "-F 0", "-F 1", "-F 3", "-F 7")],
        ("-F 2", None, ["data"]),
        ("-F 4", None, ["weights"]),
        ("-F 6", None, ["data", "weights"]),
        ("-F 0", "all", ["forward", "data", "weights"]),
        ("-F 4", "data", ["data"]),
    ],
)
def test_miopens_directions(flag, asked, directions):
    found = problems(f"{LINE} {flag}", **{"direction": asked} if asked else {})
    assert found == [dataclasses.replace(LAYER, direction=direction) for direction in directions]


def test_a_transposed_line_is_the_gradient_of_the_layer_that_reads_its_output():
    layer = rc.ConvProblem(2, 6, 4, (18, 17), (3, 3), 2, pad_left=1, groups=2)
    forward, data, weights = problems(f"{LINE} -m trans -Y 1 -g 2 -b 1", direction="all")
    assert forward == dataclasses.replace(layer, direction="data", bias=True)
    assert (data, weights) == (layer, dataclasses.replace(layer, direction="weights"))
    logged = f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/{LINE} -m trans -g 2 -F 1 -t 1"
    assert problems(logged)[0].c == 12


def test_an_epilogue_stays_with_its_own_pass():
    text = '{"name": "a", "n": 1, "c": 2, "k": 3, "size": 5, "filter": 3, "bias": true, "activation": "relu"}'
    found = reading.read([text], {"direction": "all"}).entries
    assert [(entry.name, entry.problem.bias, entry.problem.activation) for entry in found] == [
        ("a", True, "relu"),
        ("a_data", False, None),
        ("a_weights", True, None),
    ]
    assert problems(text.replace('"name": "a"', '"direction": "bwd_data"'))[0].epilogue.activation == "relu"


def test_all_leaves_what_has_no_gradients_alone():
    text = '{"op": "gemm", "m": 1, "n": 1, "k": 1}\n{"n": 1, "c": 1, "k": 1, "size": 1, "filter": 1, "dtype": "int8"}'
    assert problems(text, direction="all") == problems(text)


def test_a_list_runs_the_weight_gradients_that_it_has():
    found = reading.read(["awkward10"], {"direction": "weights"})
    assert [entry.problem.direction for entry in found.entries] == ["weights"] * 9
    assert "skipped 1 problem(s) with no weight gradient" in found.notes[0]
