"""The custom op, and models switched over to it."""

import copy
import pickle

import pytest

import rawconv as rc

torch = pytest.importorskip("torch")
nn = torch.nn

import rawconv.torch as rt  # noqa: E402
from tests.torch.models import launches, pytorchs_ops  # noqa: E402


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (2, 0)))


class Standardised(nn.Conv2d):
    def forward(self, x):
        return nn.functional.conv2d(x, self.weight - self.weight.mean(), self.bias, padding=[1, 0])


class Upsampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.taps = nn.Parameter(torch.randn(2, 1, 3))

    def forward(self, x):
        return nn.functional.conv_transpose1d(x, weight=self.taps, stride=2, groups=2, output_padding=1)


LAYERS = {
    "a subclass that calls the function": (lambda: Standardised(2, 3, 2), (1, 2, 4, 4)),
    "another layer that calls one": (Upsampling, (1, 2, 4)),
    "1d subclass": (lambda: Causal(3, 4, 3), (2, 3, 9)),
    "2d same": (lambda: nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(1, 2), groups=2), (1, 4, 5, 6)),
    "2d reflect, unbatched": (lambda: nn.Conv2d(2, 3, 3, 2, 1, padding_mode="reflect", bias=False), (2, 6, 6)),
    "3d": (lambda: nn.Conv3d(2, 3, 2, padding=(1, 0, 1)), (1, 2, 3, 4, 3)),
    "2d transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), (2, 4, 3, 4)),
    "3d transposed": (lambda: nn.ConvTranspose3d(3, 2, 2, 2, bias=False), (1, 3, 2, 2, 3)),
    "1d transposed, past its padding": (lambda: nn.ConvTranspose1d(2, 3, 2, 1, 0, 1, dilation=2), (2, 5)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 3)), (1, 3, 8)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_switched_layers_give_pytorchs_result(place, name):
    build, shape = LAYERS[name]
    model, x = nn.Sequential(build()).to(place), torch.randn(shape, device=place)
    wanted, keys = copy.deepcopy(model).double()(x.double()), list(model.state_dict())
    assert rt.switch(model) is model
    y, count = launches(model, x)
    assert count > 0
    assert list(model.state_dict()) == keys
    torch.testing.assert_close(y, wanted.float())
    assert launches(rt.restore(model), x)[1] == 0


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_layer_that_calls_the_function_can_be_traced_and_folded(place):
    model, x = (
        nn.Sequential(Standardised(2, 2, 1), nn.Conv2d(2, 2, 1), nn.ReLU()),
        torch.randn(1, 2, 3, 3, device=place),
    )
    wanted = model.to(place).eval()(x)
    with torch.no_grad():
        y = rt.switch(model, fold=True)(x)
        assert not pytorchs_ops(model, x) & {"convolution", "relu"}
        torch.testing.assert_close([y, torch.fx.symbolic_trace(model)(x)], [wanted, wanted])


def test_copies_of_a_switched_model_use_their_own_layers(place):
    model, x = rt.switch(nn.Conv2d(2, 2, 1).to(place)), torch.randn(1, 2, 4, 4, device=place)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.stride = (2, 2)
        y, count = launches(twin, x)
        assert count > 0
        torch.testing.assert_close(y, model(x)[..., ::2, ::2])


def test_autocast(place):
    model, x = nn.Conv2d(4, 4, 3).to(place), torch.randn(1, 4, 5, 5, device=place)
    with torch.autocast(place, torch.bfloat16):
        y = rt.switch(model)(x)
    rc.assert_close(y, rc.reference.conv(x.bfloat16(), model.weight.bfloat16(), bias=model.bias))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_pytorchs_own_checks_of_the_op(place, memory_format):
    x = torch.randn(2, 4, 5, 6, device=place).to(memory_format=memory_format)
    arguments = (x, torch.randn(6, 2, 3, 3, device=place), None, [1, 2], [1, 0], [0, 2], [1, 1], 2, "relu", None)
    torch.library.opcheck(torch.ops.rawconv.conv.default, arguments, test_utils=("test_schema", "test_faketensor"))


def test_gradients_are_pytorchs(place):
    tensors = [torch.randn(shape, device=place, requires_grad=True) for shape in ((1, 2, 7), (3, 2, 3), (3,))]
    ours = rt.conv(*tensors, padding=[(2, 0)], activation="silu")
    theirs = nn.functional.silu(nn.functional.conv1d(nn.functional.pad(tensors[0], (2, 0)), *tensors[1:]))
    gradients = [torch.autograd.grad(y.sum(), tensors) for y in (ours, theirs)]
    torch.testing.assert_close(*gradients)


def small_model(place):
    layers = nn.Conv2d(3, 8, 3, padding="same"), nn.ReLU(), nn.Conv2d(8, 4, 3, 2)
    return rt.switch(nn.Sequential(*layers).to(place))


def test_torch_compile_traces_it_whole_with_dynamic_shapes(place):
    model = small_model(place)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in ((2, 3, 6, 7), (3, 3, 8, 5)):
        x = torch.randn(shape, device=place)
        y, count = launches(compiled, x)
        assert count >= 2
        assert torch.equal(y, model(x))


@pytest.mark.gpu
def test_inductor_with_cuda_graphs(place):
    model = small_model(place).half().eval()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(4):
            x = torch.randn(4, 3, 32, 32, device=place).half().to(memory_format=torch.channels_last)
            assert torch.equal(compiled(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet50", "convnext_tiny"])
def test_torchvision_models_are_as_accurate_as_with_cudnn(place, name, monkeypatch):
    """Both are measured against the model in float64, so the allowance is the type's own precision."""
    models = pytest.importorskip("torchvision.models")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # ConvNeXt starts with its blocks scaled by 1e-6, which would hide their convolutions.
    with torch.device(place):
        model = getattr(models, name)(**({"layer_scale": 1.0} if "convnext" in name else {}))
    x = torch.randn(4, 3, 224, 224, device=place)
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
        model(x)  # gives the batch norms real statistics
        truth = copy.deepcopy(model.eval()).double()(x.double())
        for dtype, memory_format in (
            (torch.float32, torch.contiguous_format),
            (torch.float16, torch.channels_last),
            (torch.bfloat16, torch.contiguous_format),
        ):
            typed, image = (each.to(dtype, memory_format=memory_format) for each in (copy.deepcopy(model), x))
            theirs = typed(image)
            ours, count = launches(rt.switch(typed), image)
            errors = [((y - truth).norm() / truth.norm()).item() for y in (ours, theirs)]
            print(f"{name} {dtype}: relative error {errors[0]:.2e}, cuDNN {errors[1]:.2e}")
            assert count >= sum(isinstance(layer, nn.Conv2d) for layer in typed.modules())
            assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stride": 1.5}, "stride takes one integer or 2, got 1.5"),
        ({"stride": (1, 1, 1), "padding": "same"}, "stride takes one integer or 2"),
        ({"padding": ((1, 1, 1), 1)}, "a dimension's padding takes"),
        ({"padding": "full"}, "must be one of same, valid"),
        ({"bias": True}, "bias must be a tensor, got bool"),
        ({"precision": "bogus"}, "precision must be one of"),
    ],
)
def test_wrong_options_get_our_own_error(place, options, words):
    x = torch.ones(1, 1, 3, 3, dtype=torch.half, device=place)
    with pytest.raises(rc.Error, match=words):
        rt.conv(x, x, **options)
