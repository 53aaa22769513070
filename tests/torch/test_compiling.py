"""Switched models under torch.compile."""

import copy

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from torch._inductor import ir, lowering  # noqa: E402
from torch._inductor.decomposition import select_decomp_table  # noqa: E402
from torch._inductor.graph import GraphLowering  # noqa: E402
from torch._inductor.utils import run_and_get_code  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

import rawconv.torch as rt  # noqa: E402
from rawconv.torch.inductor.epilogues import fuse  # noqa: E402
from tests.torch.models import Block, randomised  # noqa: E402

F = nn.functional


def op(x, w, bias=None):
    return torch.ops.rawconv.conv(x, w, bias, [1, 1], [0, 0], [0, 0], [1, 1], 1, None, None)


def written_between(x, w, c):
    x = x.clone()
    y = op(x, w)
    x.zero_()
    return y.relu()


def wide(c):
    return c[:, None, None]


# Each has what its epilogue should hold, and how many ops of the output's size should be left.
EPILOGUES = {
    "batch norm": (lambda x, w, c: F.batch_norm(op(x, w, c), c, c * c + 1, c + 1, c).relu(), "bias scale relu", 0),
    "residual": (lambda x, w, c: F.silu(x + op(x, w)), "residual silu", 0),
    "gelu": (lambda x, w, c: F.gelu(op(x, w) / wide(c * c + 1) - wide(c)), "bias scale gelu", 0),
    "scale after the residual": (lambda x, w, c: (op(x, w) + x) * wide(c), "residual", 1),
    "residual after the activation": (lambda x, w, c: op(x, w).relu() + x, "relu", 1),
    "values along the width": (lambda x, w, c: op(x, w) + c, "", 1),
    "subtracted from": (lambda x, w, c: wide(c) - op(x, w), "", 1),
    "a multiple of the residual": (lambda x, w, c: torch.add(op(x, w), x, alpha=2), "", 1),
    "read twice": (lambda x, w, c: (y := op(x, w)).relu() * y, "", 2),
    "added to itself": (lambda x, w, c: (y := op(x, w)) + y, "", 1),
    "input written between": (written_between, "", 3),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", EPILOGUES)
def test_what_goes_into_the_epilogue(place, name, dtype):
    function, wanted, left = EPILOGUES[name]
    tensors = [torch.randn(shape, device=place, dtype=dtype) for shape in ((2, 4, 3, 4), (4, 4, 1, 1), (4,))]
    table = {key: value for key, value in select_decomp_table().items() if key is not torch.ops.aten.zero_.default}
    module = make_fx(function, table, tracing_mode="fake")(*tensors)
    fuse(module)
    module.graph.lint()
    (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.rawconv.convolution.default)
    found = [word for word, value in zip(("bias", "scale", "residual"), node.args[2:5], strict=True) if value]
    assert " ".join(filter(None, [*found, node.args[-2]])) == wanted
    others = [each for each in module.graph.nodes if each.op == "call_function" and each is not node]
    assert sum(getattr(each.meta["val"], "shape", None) == tensors[0].shape for each in others) == left
    tolerance = 1e-2 if dtype == torch.float16 else 1e-5
    torch.testing.assert_close(module(*tensors), function(*tensors), rtol=tolerance, atol=tolerance)


def test_inductor_lays_it_out_channels_last_and_launches_nothing_between(place):
    plain = randomised(nn.Sequential(Block(8), Block(8))).to(place).eval()
    model, x = rt.switch(copy.deepcopy(plain)), torch.randn(2, 8, 5, 5, device=place)
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    with torch.no_grad(), torch._inductor.config.patch(quick):
        y, (code,) = run_and_get_code(torch.compile(model, fullgraph=True), x)
        torch.testing.assert_close(y, plain(x), rtol=1e-4, atol=1e-4, check_stride=True)
    ours = [line for line in code.splitlines() if "extern_kernels." in line]
    assert len(ours) == 4
    assert all("rawconv_convolution" in line and "1, False, True, 'relu'" in line for line in ours)
    assert sum("present=(True, True, True)" in line for line in ours) == 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_gradients_with_dynamic_shapes(place, backend):
    plain = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.SiLU(), nn.ConvTranspose2d(8, 4, 3, 2)).to(place)
    model = rt.switch(copy.deepcopy(plain))
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for shape in ((2, 3, 6, 7), (3, 3, 9, 4)):
        x = torch.randn(shape, device=place, requires_grad=True)
        found = [torch.autograd.grad(each(x).square().sum(), [x, *each.parameters()]) for each in (compiled, plain)]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_inductor_trains_channels_last_under_autocast(place):
    """Both are measured against fp32, so the allowance is bf16's own precision."""
    plain = randomised(nn.Sequential(nn.Conv2d(8, 128, 3, 2), Block(128))).to(place)
    x, model = torch.randn(8, 8, 17, 17, device=place, requires_grad=True), rt.switch(copy.deepcopy(plain))

    def gradients(function, model, lowered):
        with torch.autocast(place, torch.bfloat16, enabled=lowered):
            y = function(x)
        found = torch.autograd.grad(y.float().square().sum(), [x, *model.parameters()])
        return torch.cat([each.flatten() for each in found])

    truth, theirs = gradients(plain, plain, False), gradients(plain, plain, True)
    ours, code = run_and_get_code(gradients, torch.compile(model, fullgraph=True), model, True)
    assert (ours - truth).norm() <= 2 * (theirs - truth).norm()
    lines = [line for line in "".join(code).splitlines() if "extern_kernels." in line or "ops.aten.conv" in line]
    assert len(lines) == 9
    assert all("rawconv_" in line and ", True, None, None)" in line for line in lines)


def test_an_inductor_that_lacks_a_private_part_is_left_alone(monkeypatch):
    before = dict(vars(GraphLowering)), dict(lowering.lowerings)
    monkeypatch.delattr(ir.FlexibleLayout, "fill_ordered")
    with pytest.warns(RuntimeWarning, match="nothing is fused"):
        rt.op._teach_inductor.__wrapped__()
    assert (dict(vars(GraphLowering)), lowering.lowerings) == before
