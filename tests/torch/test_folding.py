"""`switch(model, fold=True)`, and what is kept of parameters between calls."""

import collections
import copy
import ctypes
import inspect
import pickle
import types

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

import rawconv.torch as rt  # noqa: E402
from rawconv.torch.folding.forward import Folded  # noqa: E402
from tests.torch.models import Block, pytorchs_ops, randomised  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def pair(model, place):
    plain = randomised(model).to(place).eval()
    return plain, rt.switch(copy.deepcopy(plain), fold=True), torch.randn(2, 4, 4, 4, device=place)


def assert_alike(plain, folded, x, seed=0):
    inputs, outputs = (x.clone(), x.clone()), []
    for model, own in zip((folded, plain), inputs, strict=True):
        torch.manual_seed(seed)
        outputs.append(model(own))
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4, check_stride=True)
    torch.testing.assert_close(*inputs, rtol=1e-4, atol=1e-4)


FOLDED_AWAY = {"convolution", "batch_norm", "add_", "relu", "relu_", "silu", "gelu"}


def test_nothing_is_left_to_pytorch_but_the_scales(place):
    up = nn.Sequential(nn.ConvTranspose2d(4, 4, 2), nn.BatchNorm2d(4), nn.SiLU())
    plain, folded, x = pair(nn.Sequential(Block(4), up, nn.Conv2d(4, 2, 1), nn.GELU()), place)
    for model in (folded, pickle.loads(pickle.dumps(folded)), copy.deepcopy(folded)):
        assert_alike(plain, model, x)
        assert not pytorchs_ops(model, x) & FOLDED_AWAY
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


def is_tensor(value):
    return isinstance(value, torch.Tensor)


def catches(self, x):
    try:
        sign = 1 if x.sum() > 0 else -1
    except Exception:
        sign = 0
    return self.conv(x).relu() * sign


def shape_before_a_change(self, x):
    y = self.conv(x).relu()
    shape = y.shape
    return y.unsqueeze_(0).reshape(shape)


def writes_its_norm(self, x):
    self.norm.running_mean.add_(1)
    return self.norm(self.conv(x))


def draws(self, x):
    return self.conv(x).relu() * torch.rand(()).item()


BODIES = {
    **{each.__name__: each for each in (catches, shape_before_a_change, writes_its_norm, draws)},
    "a helper that asks for a type": lambda self, x: self.conv(x).relu() + is_tensor(x),
    "the same type": lambda self, x: self.conv(x).relu() + (x.dtype is torch.float32),
    "a type in a set": lambda self, x: self.conv(x).relu() + (x.dtype in {torch.float32, torch.float64}),
    "a type as text": lambda self, x: self.conv(x).relu() + ("32" in str(x.dtype)) + ("32" in f"{x.dtype}"),
    "inference mode": lambda self, x: self.conv(x).relu() + torch.is_inference_mode_enabled(),
    "residual in another format": lambda self, x: x.to(memory_format=torch.channels_last) + self.conv(x),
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
    assert_alike(plain, folded, x)
    with torch.inference_mode():
        assert_alike(plain, folded, -x, seed=1)


class Asking(Written):
    def forward(self, x):
        return self.conv(x).relu() if self.is_tensor(x) else self.conv(x).relu() + 1

    def is_tensor(self, x):
        return isinstance(x, torch.Tensor)


def test_code_that_asks_for_a_type_gets_the_truth(place):
    assert_alike(*pair(Asking(None), place))


GAIN = 1


class Configured(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(4, 4, 1), nn.ReLU())
        self.options, self.gains = types.SimpleNamespace(gain=1), [1]

    def forward(self, x):
        return super().forward(x) * self.options.gain * self.gains[0] * self[0].groups * GAIN


def test_whatever_the_code_reads_is_watched(place, monkeypatch):
    plain, folded, x = pair(Configured(), place)
    changes = (
        lambda model: setattr(model.options, "gain", 2),
        lambda model: model.gains.insert(0, 3),
        lambda model: monkeypatch.setitem(globals(), "GAIN", 5),
        lambda model: monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: -x),
    )
    for change in changes:
        assert "relu" not in pytorchs_ops(folded, x)
        for model in (plain, folded):
            change(model)
        assert_alike(plain, folded, x)


class NormAndActivation(nn.BatchNorm2d):
    def forward(self, x):
        torch._assert(x.ndim == 4, f"got {x.ndim} axes")
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training).relu()


def test_chains_cross_modules_and_all_norms_share_their_launches(place):
    def layers(channels):
        conv, norm = nn.Conv2d(4, channels, 1), NormAndActivation(channels)
        return [conv, nn.Identity(), norm, nn.Sequential(nn.Conv2d(channels, 4, 1), nn.Dropout()), nn.BatchNorm2d(4)]

    plain, folded, x = pair(nn.Sequential(*layers(3), *layers(5)), place)
    assert_alike(plain, folded, x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        folded(x)
    names = [event.name for event in profile.events()]
    assert (names.count("aten::rsqrt_"), names.count("aten::batch_norm"), names.count("aten::relu")) == (1, 0, 0)


def test_a_module_that_changes_for_each_call_is_seldom_traced(place, monkeypatch):
    _, folded, x = pair(Configured(), place)
    traces, trace = [], Folded._trace
    monkeypatch.setattr(Folded, "_trace", lambda *args: traces.append(args) or trace(*args))
    for gain in range(20):
        folded.options.gain = gain
        folded.forward.args[1].function(folded, (x,))
    assert len(traces) == 6


class ReadsNewObjects(nn.Sequential):
    limits = torch.finfo(torch.float16)

    @classmethod
    def gain(cls):
        return 2

    def forward(self, x):
        return super().forward(x) * ReadsNewObjects.gain() + len(is_tensor.__class__.__name__) * self.limits.eps


def test_attributes_that_are_made_at_each_read_need_no_new_trace(place, monkeypatch):
    plain, folded, x = pair(ReadsNewObjects(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), place)
    traces, trace = [], Folded._trace
    monkeypatch.setattr(Folded, "_trace", lambda *args: traces.append(trace(*args)) or traces[-1])
    for _ in range(3):
        assert_alike(plain, folded, x)
    assert [each.function is not None for each in traces] == [True]
    monkeypatch.setattr(ReadsNewObjects, "gain", classmethod(lambda cls: 3))
    assert_alike(plain, folded, x)
    assert len(traces) == 2


def by_address(tensor):
    """A write that leaves no sign on the tensor."""
    address = tensor.data_ptr()
    return lambda: torch._foreach_zero_([tensor.data]) if tensor.is_cuda else ctypes.memset(address, 0, tensor.nbytes)


@pytest.mark.parametrize("fold", [False, True])
def test_writes_that_leave_no_sign_are_followed(place, fold):
    model = rt.switch(randomised(nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2))).to(place).eval(), fold=fold)
    x = torch.randn(1, 2, 3, 3, device=place).to(memory_format=torch.channels_last)
    for write in [by_address(tensor) for tensor in (model[0].weight, model[1].running_mean)]:
        before = model(x)
        write()
        assert not torch.allclose(model(x), before)


def wrap_forward(layer):
    inner = layer.forward
    layer.forward = lambda x: inner(x) + 1


def hook_after_clearing(block):
    block.norm1._forward_hooks = collections.OrderedDict()
    block.norm1.register_forward_hook(lambda layer, args, y: y + 1)


def prune_channels(block):
    for tensor in (*block.conv1.parameters(), *block.norm1.parameters(), *list(block.norm1.buffers())[:2]):
        tensor.data = tensor.data[:2].clone()
    block.conv2.weight.data = block.conv2.weight.data[:, :2].clone()


CHANGES = {
    **{each.__name__: each for each in (hook_after_clearing, prune_channels)},
    "another dict of layers": lambda block: setattr(block, "_modules", block._modules | {"relu": nn.Tanh()}),
    "a layer's forward wrapped": lambda block: wrap_forward(block.conv1),
    "a norm's forward wrapped": lambda block: wrap_forward(block.norm2),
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
def test_kept_weights_cost_nothing_and_follow_writes(place, name):
    layer = rt.switch(nn.Conv2d(8, 8, 3).to(place, torch.half), keep_copies=True)
    x = torch.randn(1, 8, 5, 5, device=place).to(torch.half, memory_format=torch.channels_last)
    before = layer(x)
    assert pytorchs_ops(layer, x) == set()
    WRITES[name](layer)
    assert torch.equal(layer(x), copy.deepcopy(layer)(x))
    assert not torch.equal(layer(x), before)


def test_nothing_is_kept_of_weights_that_another_library_can_write(device, place):
    layer = rt.switch(nn.Conv2d(2, 2, 2, bias=False).to(place), keep_copies=True)
    x = torch.randn(1, 2, 3, 3, device=place).to(memory_format=torch.channels_last)
    layer(x)
    alias = torch.from_dlpack(layer.weight.detach())
    before = layer(x)
    alias.neg_()
    assert torch.equal(layer(x), -before)


@pytest.mark.gpu
def test_a_graph_follows_the_weights_and_eager_calls_follow_the_graph(place):
    layer = rt.switch(nn.Conv2d(8, 8, 3, bias=False).to(place), keep_copies=True)
    x = torch.randn(1, 8, 5, 5, device=place).to(memory_format=torch.channels_last)
    first, graph = layer(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.weight.neg_()
        y = layer(x)
    for wanted in (-first, first, -first):
        graph.replay()
        assert torch.equal(y, wanted)
        assert torch.equal(layer(x), wanted)
