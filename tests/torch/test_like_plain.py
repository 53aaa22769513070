"""A switched model does all that the plain one does."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from torch.autograd import forward_ad  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import rawconv.torch as rt  # noqa: E402

USES = {}


def use(function):
    USES[function.__name__] = function
    return function


def gradients(model, x, y):
    return torch.autograd.grad(y.square().sum(), [x, *model.parameters()])


@use
def jvp(model, x):
    return torch.func.jvp(model, (x,), (x.flip(1),))


@use
def dual_numbers(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(1)))))


@use
def gradients_for_each_sample(model, x):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample).square().sum()

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


@use
def second_derivatives(model, x):
    first = torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()], create_graph=True)
    return gradients(model, x, torch.cat([each.flatten() for each in first]))


@use
def batched_gradients(model, x):
    y = model(x)
    return torch.autograd.grad(y, [x, *model.parameters()], torch.stack([y, y + 1]), is_grads_batched=True)


@use
def save_on_cpu(model, x):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        y = model.to(memory_format=torch.channels_last)(x)
    return gradients(model, x, y)


@use
def checkpointing(model, x):
    return gradients(model, x, checkpoint(model, x, use_reentrant=False))


@use
def checkpoint_recomputed_by_pytorch(model, x):
    y = checkpoint(model, x.to(memory_format=torch.channels_last), use_reentrant=False)
    with FlopCounterMode(display=False):
        return gradients(model, x, y)


def integers(model, x):
    """Which bf16 holds exactly."""
    for parameter in model.parameters():
        parameter.data.sign_()
    return x.detach().sign().requires_grad_()


@use
def weights_written_before_backward_under_autocast(model, x):
    x = integers(model, x)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = model[0](x)
    with torch.no_grad():
        model[0].weight.zero_()
    return torch.autograd.grad(y.sum(), [x, model[0].weight])


@use
def second_derivatives_under_autocast(model, x):
    x = integers(model, x)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = model[0](x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return first, torch.autograd.grad((first * x).sum(), model[0].weight)


@use
def backward_under_autocast(model, x):
    y = model(x)
    with torch.autocast(x.device.type, torch.bfloat16):
        return torch.autograd.grad(y.sum(), x, create_graph=True)


@use
def shallow_copies(model, x):
    first, second = map(copy.copy, model)
    first.stride, second._parameters = (2, 2), {"weight": -second.weight, "bias": None}
    return second(first(x))


@use
def tensors_as_sizes(model, x):
    model[0].dilation = (torch.tensor(2), torch.tensor(1))
    return model(x)


@use
def numpy_sizes_compiled(model, x):
    model[0].padding = tuple(np.array([1, 2]))
    return torch.compile(model[0], backend="eager")(x)


@use
def patched_classes(model, x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Conv2d, "_conv_forward", lambda self, x, w, bias: x + 1)
        patch.setattr(nn.ConvTranspose2d, "forward", lambda self, x: 2 * x)
        return model(x)


@use
def wrapped_and_then_restored(model, x):
    layer = model[1]
    layer.inner, layer.forward = layer.forward, lambda x: layer.inner(x) + 1
    return model(x), rt.restore(model)(x)


@use
def geometry_that_pytorch_refuses(model, x):
    model[0].padding, model[0].stride, model[1].output_padding = "same", (2, 2), (2, 2)
    for layer in model:
        with pytest.raises(RuntimeError, match="padding"):
            layer(x.new_ones(1, layer.in_channels, 5, 5))


@use
def expanded_gradient(model, x):
    return torch.autograd.grad(model(x).sum(), [x, *model.parameters()])


@use
def float64_under_autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model.double()(x.double())


@use
def complex_numbers(model, x):
    return model.to(torch.complex64)(torch.complex(x, x.flip(1)))


@use
def memory_formats(model, x):
    formats = (torch.contiguous_format, torch.channels_last)
    return [model.to(memory_format=of_w)(x.to(memory_format=of_x)).stride() for of_w in formats for of_x in formats]


@use
def views(model, x):
    return [model(view) for view in (x[..., ::2], x.transpose(2, 3), x[:1].expand_as(x), torch._neg_view(x), x[1])]


@use
def empty_batch(model, x):
    return gradients(model, x, model(x[:0]))


@use
def inference_mode(model, x):
    with torch.inference_mode():
        return copy.deepcopy(model).to(memory_format=torch.channels_last)(x.clone())


@use
def meta_device(model, x):
    return model.to("meta")(x.to("meta")).shape


@use
def default_device(model, x):
    with torch.device("meta"):
        return model(x)


@use
def tensor_subclass(model, x):
    y = model(TwoTensor(x.detach(), 2 * x.detach()))
    return y.a, y.b


@use
def flop_counter(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return counter.get_total_flops()


def saved(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    assert b"rawconv::" not in file.getvalue()
    return torch.jit.load(io.BytesIO(file.getvalue()))


@use
def jit_trace(model, x):
    return saved(torch.jit.trace(model, x))(x + 1)


@use
def jit_script(model, x):
    return saved(torch.jit.script(model))(x)


@use
def symbolic_trace(model, x):
    return torch.fx.symbolic_trace(model)(x)


@use
def export(model, x):
    program = torch.export.export(model, (x,))
    assert "rawconv" not in program.graph_module.code
    return program.module()(x + 1)


@use
def compiled_jvp(model, x):
    return torch.compile(lambda x: torch.func.jvp(model, (x,), (x.flip(1),)), backend="aot_eager")(x.detach())


@use
def output_size(model, x):
    return model[1](model[0](x), output_size=(8, 8))


@use
def replicas(model, x):
    replica = model[1]._replicate_for_data_parallel()
    replica.weight, replica.bias = 2 * model[1].weight, None
    return replica(model[0](x))


@use
def pickled(model, x):
    return pickle.loads(pickle.dumps(model))(x)


@use
def errors(model, x):
    kinds = []
    for wrong in (x[:, :1], x.half(), x[..., :1], x[0, 0], x.long(), x.to_sparse(), None):
        with pytest.raises((RuntimeError, TypeError)) as caught:
            model(wrong)
        kinds.append(hash(caught.type))
    return kinds


@pytest.mark.parametrize("name", USES)
def test_a_use_gives_what_it_gives_with_the_plain_model(place, name):
    plain = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ConvTranspose2d(3, 2, 3, 2)).to(place)
    switched, x = rt.switch(copy.deepcopy(plain)), torch.randn(2, 2, 5, 5, device=place, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch's own, of deprecations
        torch.testing.assert_close(USES[name](switched, x), USES[name](plain, x), rtol=1e-4, atol=1e-4)


def test_the_op_has_forward_derivatives(place):
    x, tangent, w = torch.randn(3, 2, 2, 3, device=place)

    def ours(x):
        return torch.ops.rawconv.conv(x, w, None, [1], [1], [1], [1], 1, None, None)

    torch.testing.assert_close(torch.func.jvp(ours, (x,), (tangent,))[1], nn.functional.conv1d(tangent, w, padding=1))


def test_the_first_releases_pickles_find_their_function():
    assert pickle.loads(b"crawconv.torch\n_layer_forward\n.") is rt.switch(nn.Conv1d(1, 1, 1))._conv_forward.func
