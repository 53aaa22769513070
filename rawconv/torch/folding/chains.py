"""Finding a convolution, its batch norm, a residual and an activation in a row, and running them as one launch."""

import operator
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from rawconv.torch import copies, eager, stock
from rawconv.torch.folding.tracing import has_hooks

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_ACTIVATIONS = {
    **dict.fromkeys((nn.ReLU, functional.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    **dict.fromkeys((nn.SiLU, functional.silu), "silu"),
    **dict.fromkeys((nn.GELU, functional.gelu), "gelu"),
}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_WRITES_NOTHING = (*_CONVOLUTIONS, *_NORMS, nn.Identity, nn.AvgPool2d, nn.MaxPool2d)


def is_convolution(layer: Any) -> bool:
    own = vars(layer).get("forward" if getattr(layer, "transposed", False) else "_conv_forward")
    is_switched = getattr(getattr(own, "func", None), "__module__", "").startswith("rawconv.")
    return is_switched and any(type(layer).forward is kind.forward for kind in _CONVOLUTIONS)


class Chain:
    """Stands for the layers, and runs them one by one whenever folding would change what happens."""

    def __init__(self, conv: Any, precision: str | None) -> None:
        self.conv, self.precision = conv, precision
        self.norm: Any = None
        self.add: Any = None  # of the sum so far and the residual
        self.activate: Any = None
        self.activation: str | None = None
        self.layers = [conv]

    def run(self, x: Any, residual: Any = None) -> Any:
        y = self._folded(x, residual)
        if y is None:
            y = self.conv(x) if self.norm is None else self.norm(self.conv(x))
            y = y if self.add is None else self.add(y, residual)
            y = y if self.activate is None else self.activate(y)
        return y

    def _folded(self, x: Any, residual: Any) -> Any:
        conv, norm, scale = self.conv, self.norm, None
        if any(map(has_hooks, self.layers)) or conv.padding_mode != "zeros" or type(x) is not torch.Tensor:
            return None
        w, bias = conv.weight, conv.bias
        if type(w) not in stock.PLAIN_TYPES or (self.add is not None and type(residual) not in stock.PLAIN_TYPES):
            return None
        if norm is not None:
            tensors = (norm.running_var, norm.running_mean, norm.weight, norm.bias, bias)
            if norm.training or tensors[0] is None or x.dim() != w.dim():
                return None
            present = tuple([tensor is not None for tensor in tensors])
            scale, bias = copies.derived(
                [tensor for tensor in tensors if tensor is not None],
                lambda *_: _scale_and_bias(*tensors, norm.eps),
                (norm.eps, present),
            )
        extra = conv.output_padding if conv.transposed else None
        settings = (conv.stride, conv.padding, conv.dilation, conv.groups, extra, self.activation, self.precision, True)
        return eager.convolve(x, w, bias, (*settings, norm is not None, self.add is not None), scale, residual)


def _scale_and_bias(variance: Any, mean: Any, gain: Any, shift: Any, bias: Any, eps: float) -> tuple[Any, Any]:
    scale = (variance.float() + eps).rsqrt_()
    scale = scale if gain is None else scale.mul_(gain)
    centred = scale * (mean if bias is None else mean.float() - bias)
    return scale, centred.neg_() if shift is None else shift - centred


def fold(module: Any, graph: fx.Graph, precision: str | None) -> int:
    """Replace each chain in the graph by one call, and count them."""
    count = 0
    for node in graph.find_nodes(op="call_module"):
        layer = None if node._erased else module.get_submodule(node.target)
        if layer is None or not is_convolution(layer) or len(node.args) != 1 or node.kwargs:
            continue
        chain, nodes, residual = Chain(layer, precision), [node], []
        if (user := _follower(module, nodes)) and type(norm := _layer(module, user)) in _NORMS:
            chain.norm = norm
            chain.layers.append(norm)
            nodes.append(user)
        if (user := _follower(module, nodes)) and (added := _addition(user, nodes[-1])):
            chain.add, residual = added[0], [added[1]]
            nodes.append(user)
        if (user := _follower(module, nodes)) and _take_activation(chain, user, _layer(module, user)):
            nodes.append(user)
        if len(nodes) > 1:
            with graph.inserting_before(nodes[-1]):
                nodes[-1].replace_all_uses_with(graph.call_function(_as_function(chain), (*node.args, *residual)))
            for each in reversed(nodes):
                graph.erase_node(each)
            count += 1
    return count


def _as_function(chain: Chain) -> Any:
    """Generated code names its functions, and a bound method has no name of its own."""

    def folded(*tensors: Any) -> Any:
        return chain.run(*tensors)

    return folded


def _layer(module: Any, node: fx.Node) -> Any:
    layer = module.get_submodule(node.target) if node.op == "call_module" and len(node.args) == 1 else None
    return None if layer is None or node.kwargs or "forward" in vars(layer) else layer


def _follower(module: Any, nodes: list[fx.Node]) -> Any:
    """The only user of the last node. The chain will run in its place, so nothing between may write to a tensor."""
    if len(nodes[-1].users) != 1:
        return None
    (user,) = nodes[-1].users
    between = nodes[-1].next
    while between is not user:
        is_layer = between.op == "call_module" and type(module.get_submodule(between.target)) in _WRITES_NOTHING
        if not (is_layer or getattr(between.target, "__module__", None) == __name__):
            return None
        between = between.next
    return user


def _addition(node: fx.Node, y: fx.Node) -> tuple[Any, fx.Node] | None:
    if node.target not in (operator.add, operator.iadd, torch.add) or node.kwargs or len(node.args) != 2:
        return None
    first, second = node.args
    if first is y and second is not y and isinstance(second, fx.Node):
        return node.target, second
    if first is not y and isinstance(first, fx.Node) and node.target is not operator.iadd:
        return (lambda y, residual: residual + y), first
    return None


def _take_activation(chain: Chain, node: fx.Node, layer: Any) -> bool:
    name = _ACTIVATIONS.get(type(layer) if node.op == "call_module" else node.target)
    exact = getattr(layer, "approximate", node.kwargs.get("approximate", "none")) == "none"
    if name is None or not exact or len(node.args) != 1:
        return False
    chain.activation, chain.activate = name, layer or getattr(functional, name)
    chain.layers += [layer] if layer else []
    return True
