"""Gradients by our kernels, and a short run of training."""

import copy

import pytest

import rawconv as rc

torch = pytest.importorskip("torch")
nn = torch.nn

import rawconv.torch as rt  # noqa: E402
from tests.torch.models import Block, pytorchs_ops  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*Profiler clears events")

LAYERS = {
    "strided, with pixels unread": (lambda: nn.Conv2d(8, 16, 3, 2), (2, 8, 8, 7)),
    "uneven padding": (lambda: nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(1, 2), groups=2), (1, 4, 5, 6)),
    "depthwise": (lambda: nn.Conv2d(8, 8, 3, 2, 1, groups=8, bias=False), (2, 8, 6, 6)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), (2, 4, 3, 4)),
    "1d": (lambda: nn.Conv1d(3, 5, 4, 3, 2), (2, 3, 11)),
    "3d transposed": (lambda: nn.ConvTranspose3d(3, 2, 2, 2), (1, 3, 2, 2, 3)),
}
FORMATS = {3: torch.contiguous_format, 4: torch.channels_last, 5: torch.channels_last_3d}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_of_small_integers_are_exact_and_ours(place, name, channels_last):
    build, shape = LAYERS[name]
    plain, x = build().double(), torch.randint(-2, 3, shape).double().requires_grad_()
    for parameter in plain.parameters():
        parameter.data.random_(-2, 3)
    y = plain(x)
    gradient = torch.randint_like(y, -2, 3)
    wanted = [y, *torch.autograd.grad(y, [x, *plain.parameters()], gradient)]
    layer = rt.switch(copy.deepcopy(plain).to(place, torch.half))
    x = x.to(place, torch.half, memory_format=FORMATS[x.dim() if channels_last else 3])

    def step():
        y = layer(x)
        return [y, *torch.autograd.grad(y, [x, *layer.parameters()], gradient.to(y))]

    torch.testing.assert_close([each.double().cpu() for each in step()], wanted, rtol=0, atol=0)
    assert not [op for op in pytorchs_ops(step) if "conv" in op]


def test_under_autocast_they_are_within_the_bounds(place):
    layer, x = rt.switch(nn.Conv2d(8, 8, 3, padding=1).to(place)), torch.randn(2, 8, 6, 6, device=place)
    with torch.autocast(place, torch.bfloat16):
        y = layer(x.requires_grad_())
    y.backward(gradient := torch.randn_like(y))
    factors = {"x": x.detach().bfloat16(), "w": layer.weight.detach().bfloat16()}
    sizes = (2, 8, 8, (6, 6), (3, 3))
    data = rc.ConvProblem(*sizes, pad_left=1, dtype="bf16", direction="data")
    weights = rc.ConvProblem(*sizes, pad_left=1, dtype="bf16", direction="weights", out_dtype="fp32")
    rc.assert_close(x.grad.bfloat16(), rc.reference.expect(data, w=factors["w"], y=gradient))
    rc.assert_close(layer.weight.grad, rc.reference.expect(weights, x=factors["x"], y=gradient))
    torch.testing.assert_close(layer.bias.grad, gradient.float().sum((0, 2, 3)))


def losses(model, x, target, steps, dtype=None):
    optimiser, found = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9), []
    for _ in range(steps):
        optimiser.zero_grad()
        with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
            loss = nn.functional.cross_entropy(model(x), target)
        loss.backward()
        optimiser.step()
        found.append(loss.item())
    return torch.tensor(found)


def test_a_short_run_follows_the_same_loss(place):
    plain = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), Block(4), nn.ConvTranspose2d(4, 3, 2, 2)).to(place)
    model, x = rt.switch(copy.deepcopy(plain)), torch.randn(2, 3, 6, 6, device=place)
    ours, theirs = (losses(each, x, x.argmax(1), 6) for each in (model, plain))
    assert theirs[-1] < 0.97 * theirs[0]
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)


@pytest.mark.gpu
def test_resnet_under_autocast_follows_fp32_as_closely_as_with_cudnn(place):
    with torch.device(place):
        plain = pytest.importorskip("torchvision.models").resnet18(num_classes=10, zero_init_residual=True)
        x, target = torch.randn(64, 3, 64, 64).to(memory_format=torch.channels_last), torch.randint(10, (64,))
    truth = losses(copy.deepcopy(plain), x, target, 20)
    ours, theirs = (losses(each, x, target, 20, torch.bfloat16) for each in (rt.switch(copy.deepcopy(plain)), plain))
    print("fp32", truth, "ours", ours, "cuDNN", theirs, sep="\n")
    assert truth[-1] < 0.5 * truth[0]
    assert (ours - truth).abs().max() <= max(0.02, 3 * (theirs - truth).abs().max())
