import dataclasses

import pytest

import rawconv as rc
from rawconv.ops import choices, defaults
from rawconv.reference import data
from tests.kernels.checking import H100

SQUEEZE = rc.ConvProblem(5, 48, 24, (1, 1), (1, 1), groups=2, layout="nchw")


@pytest.mark.parametrize("direction", ["forward", "data", "weights"])
def test_planes_of_one_pixel_run_with_channels_last(device, direction):
    problem = dataclasses.replace(SQUEEZE, direction=direction)
    config = rc.plan(problem, device, config={"one_pixel": 1}).config
    arrays = data.operands(problem, "integers", "integers", 0)
    on_device = {name: device.array(array) for name, array in arrays.items()}
    on_device[problem.written] = device.empty(problem.output.shape, "float16")
    rc.plan(problem, device, config=config)(**on_device)
    rc.assert_close(on_device[problem.written], rc.reference.expect(problem, **arrays))


def test_it_is_the_default_on_hopper_and_never_for_larger_planes():
    assert defaults.ranked(dataclasses.replace(SQUEEZE, n=64, c=960, groups=1), H100)[0].config["one_pixel"] == 1
    padded = dataclasses.replace(SQUEEZE, pad_left=1, pad_right=1)
    assert not any("one_pixel" in choice.config for choice in choices.offered(padded, H100))
