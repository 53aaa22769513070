"""`switch(model, fold=True)`, and what is kept of parameters between calls."""

import copy
import inspect
import pickle

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

import rawconv.torch as rt  # noqa: E402
from tests.torch.models import Block, pytorchs_ops, randomised  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def pair(model, place):
    plain = randomised(model).to(place).eval()
    return plain, rt.switch(copy.deepcopy(plain), fold=True), torch.randn(2, 4, 4, 4, device=place)


def assert_alike(plain, folded, x):
    inputs = x.clone(), x.clone()
    torch.testing.assert_close(folded(inputs[0]), plain(inputs[1]), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*inputs, rtol=1e-4, atol=1e-4)


def test_nothing_is_left_to_pytorch(place):
    up = nn.Sequential(nn.ConvTranspose2d(4, 4, 2), nn.BatchNorm2d(4), nn.SiLU())
    plain, folded, x = pair(nn.Sequential(Block(4), up, nn.Conv2d(4, 2, 1), nn.GELU()), place)
    for model in (folded, pickle.loads(pickle.dumps(folded)), copy.deepcopy(folded)):
        assert_alike(plain, model, x)
        assert pytorchs_ops(model, x) == set()
    assert list(folded.state_dict()) == list(plain.state_dict())
    assert list(inspect.signature(folded[0].forward).parameters) == ["x"]
    assert "batch_norm" in pytorchs_ops(rt.restore(folded), x)


class Written(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.conv, self.norm, self.body, self.kept = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), body, []
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.body(self, x)


def input_written_between(self, x):
    y = self.conv(x)
    x.relu_()
    return y + x


def added_to_the_input(self, x):
    x += self.conv(x)
    return x.relu()


def read_twice(self, x):
    y = self.norm(self.conv(x))
    return F.relu(y) * y


def under_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16), torch.autocast("cuda", torch.bfloat16):
        y = x @ x
    return self.conv(x).relu() + y


def keeps_its_result(self, x):
    self.kept.append(self.conv(x).relu())
    return sum(self.kept)


BODIES = {
    **{each.__name__: each for each in (input_written_between, added_to_the_input, read_twice, keeps_its_result)},
    "under_autocast": under_autocast,
    "broadcast residual": lambda self, x: (x[:1, :, :1] + self.norm(self.conv(x))).relu(),
    "branch on a value": lambda self, x: self.conv(x).relu() if x.sum() > 0 else x,
    "parameter": lambda self, x: self.conv(x).relu() * self.gain.exp(),
    "approximate gelu": lambda self, x: F.gelu(3 * self.conv(x).relu() - 3, approximate="tanh"),
}


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("name", BODIES)
def test_code_that_cannot_be_folded_keeps_its_meaning(place, name):
    plain, folded, x = pair(Written(BODIES[name]), place)
    for each in (x, -x):
        assert_alike(plain, folded, each)


class Asking(Written):
    def forward(self, x):
        return self.conv(x).relu() if self.is_tensor(x) else self.conv(x).relu() + 1

    def is_tensor(self, x):
        return isinstance(x, torch.Tensor)


def test_code_that_asks_for_a_type_gets_the_truth(place):
    assert_alike(*pair(Asking(None), place))


CHANGES = {
    "in place": lambda block: block.norm1.running_mean.add_(1),
    "through .data": lambda block: block.norm2.weight.data.mul_(2),
    "new data": lambda block: setattr(block.conv1.bias, "data", block.conv1.bias + 1),
    "state dict": lambda block: block.load_state_dict({name: 2 * value for name, value in block.state_dict().items()}),
    "another layer": lambda block: setattr(block, "relu", nn.Tanh()),
    "eps": lambda block: setattr(block.norm1, "eps", 0.5),
    "a hook": lambda block: block.norm1.register_forward_hook(lambda layer, args, y: y + 1),
    "training": lambda block: block.norm1.train(),
    "trained meanwhile": lambda block: (block.train()(torch.ones_like(block.conv1.weight)), block.eval()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_fold_is_never_stale(place, name):
    plain, folded, x = pair(Block(4), place)
    before = folded(x)
    for model in (plain, folded):
        CHANGES[name](model)
    assert_alike(plain, folded, x)
    assert not torch.allclose(folded(x), before)


def fused_step(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.Adam([layer.weight], 0.1, fused=True).step()


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through .data": lambda layer: layer.weight.data[0].zero_(),
    "fused optimiser": fused_step,
    "foreach": lambda layer: torch._foreach_mul_([layer.weight], 2),
    "new data": lambda layer: setattr(layer.weight, "data", -layer.weight),
    "bias": lambda layer: layer.bias.data.add_(1),
}


@pytest.mark.parametrize("name", WRITES)
def test_weights_in_the_other_format_cost_nothing_and_are_never_stale(place, name):
    layer = rt.switch(nn.Conv2d(8, 8, 3).to(place, torch.half))
    x = torch.randn(1, 8, 5, 5, device=place).to(torch.half, memory_format=torch.channels_last)
    before = layer(x)
    assert pytorchs_ops(layer, x) == set()
    WRITES[name](layer)
    assert torch.equal(layer(x), copy.deepcopy(layer)(x))
    assert not torch.equal(layer(x), before)


def test_nothing_is_kept_of_weights_that_another_library_can_write(device, place):
    layer = rt.switch(nn.Conv2d(2, 2, 2, bias=False).to(place))
    x = torch.randn(1, 2, 3, 3, device=place).to(memory_format=torch.channels_last)
    alias = torch.from_dlpack(layer.weight.detach())
    before = layer(x)
    alias.neg_()
    assert torch.equal(layer(x), -before)


@pytest.mark.gpu
def test_a_graph_follows_the_weights_and_eager_calls_follow_the_graph(place):
    layer = rt.switch(nn.Conv2d(8, 8, 3, bias=False).to(place))
    x = torch.randn(1, 8, 5, 5, device=place).to(memory_format=torch.channels_last)
    first, graph = layer(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.weight.neg_()
        y = layer(x)
    for wanted in (-first, first, -first):
        graph.replay()
        assert torch.equal(y, wanted)
        assert torch.equal(layer(x), wanted)
