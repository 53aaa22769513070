"""Finding a convolution, its batch norm, a residual and an activation in a row, and running them as one launch."""

import functools
import inspect
import operator
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from rawconv.torch import eager, redirecting, stock
from rawconv.torch.folding.norms import Norm, Norms
from rawconv.torch.folding.reads import MISSING
from rawconv.torch.folding.stand_ins import home_of, is_our_method
from rawconv.torch.folding.tracing import Trace, arguments_of, callee_of
from rawconv.torch.options import Switch

_NORMS = {nn.BatchNorm1d: 3, nn.BatchNorm2d: 4, nn.BatchNorm3d: 5}  # and the axes that each takes
_NORM_ARGUMENTS = ("running_mean", "running_var", "weight", "bias", "training", "eps")
_ACTIVATIONS = {
    **dict.fromkeys((nn.ReLU, functional.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    **dict.fromkeys((nn.SiLU, functional.silu), "silu"),
    **dict.fromkeys((nn.GELU, functional.gelu), "gelu"),
}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_WRITES_NOTHING = (*_CONVOLUTIONS, *_NORMS, nn.AvgPool2d, nn.MaxPool2d)
_FUNCTIONS_THAT_WRITE_NOTHING = (getattr, operator.getitem, operator.eq, torch._assert, functional.batch_norm)


class Chain:
    """Stands for the layers, and runs them one by one where no kernel of ours would give the same."""

    def __init__(self, conv: Any, switch: Switch) -> None:
        self.conv, self.switch = conv, switch
        self.normalise: Any = None
        self.number: int | None = None  # of its norm
        self.add: Any = None  # of the sum so far and the residual
        self.activate: Any = None
        self.activation: str | None = None

    def __call__(self, pairs: list[Any], x: Any, residual: Any = None) -> Any:
        y = self._folded(pairs, x, residual)
        if y is None:
            y = self.conv(x) if self.normalise is None else self.normalise(self.conv(x))
            y = y if self.add is None else self.add(y, residual)
            y = y if self.activate is None else self.activate(y)
        return y

    def _folded(self, pairs: list[Any], x: Any, residual: Any) -> Any:
        conv, number, adds, plain = self.conv, self.number, self.add is not None, stock.PLAIN_TYPES
        if conv.padding_mode != "zeros" or type(x) not in plain or (adds and type(residual) not in plain):
            return None
        w, (scale, bias) = conv.weight, (None, conv.bias) if number is None else pairs[number]
        if type(w) not in plain or (bias is not None and type(bias) not in plain) or x.dim() != w.dim():
            return None
        geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
        extra, (precision, _, keep_copies) = conv.output_padding if conv.transposed else None, self.switch
        settings = (*geometry, extra, self.activation, precision, True, keep_copies, number is not None, adds)
        return eager.convolve(x, w, bias, settings, scale, residual)


def fold(trace: Trace, switch: Switch) -> int:
    """Replace each chain in the graph by one call, and count them."""
    graph, count, norms = trace.graph, 0, list[Norm]()
    first = next(node for node in graph.nodes if node.op != "placeholder" and "constant" not in node.meta)
    with graph.inserting_before(first):
        pairs = graph.call_function(operator.call)
    exposed = _exposed(graph)
    for node in [node for node in graph.nodes if node is not pairs and _is_switched(trace, node)]:
        chain, nodes, residual = Chain(callee_of(node), switch), [node], []
        _ask_input_for_axes(node)
        if (user := _follower(nodes)) and (norm := _take_norm(trace, chain, user, node, exposed)):
            chain.number = len(norms)
            norms.append(norm)
            nodes.append(user)
        if (user := _follower(nodes)) and (added := _addition(user, nodes[-1])):
            chain.add, residual = added[0], [added[1]]
            nodes.append(user)
        if (user := _follower(nodes)) and _take_activation(trace, chain, user):
            nodes.append(user)
        if len(nodes) > 1:
            arguments = (trace.constant(chain), pairs, *arguments_of(node), *residual)
            with graph.inserting_before(nodes[-1]):
                nodes[-1].replace_all_uses_with(graph.call_function(operator.call, arguments))
            for each in reversed(nodes):
                graph.erase_node(each)
            count += 1
    for number, value in enumerate(trace.constants):
        if redirecting.is_convolution(value):
            trace.constants[number] = functools.partial(redirecting.redirected, switch, value)
    pairs.args = (trace.constant(Norms(norms).scales_and_biases),)
    for node in [node for node in graph.nodes if "constant" in node.meta and not node.users]:
        graph.erase_node(node)
    return count


def _is_switched(trace: Trace, node: fx.Node) -> bool:
    layer = callee_of(node)
    if not isinstance(layer, _CONVOLUTIONS) or len(arguments_of(node)) != 1 or node.kwargs:
        return False
    if not home_of(trace.reads.attribute(type(layer), "_conv_forward")).startswith("torch."):
        return False
    own = trace.reads.item(vars(layer), "forward" if layer.transposed else "_conv_forward")
    return is_our_method(own, layer)


def _exposed(graph: fx.Graph) -> set[int]:
    """The ids of the tensors that the model's own code uses, and so might write to, but as a norm's arguments."""
    users = [(node.meta["constant"], user) for node in graph.nodes if "constant" in node.meta for user in node.users]
    return {id(value) for value, user in users if not _is_functional_norm(user)}


def _is_functional_norm(node: fx.Node) -> bool:
    return callee_of(node) is functional.batch_norm and _norm_arguments(node)["training"] is False


def _norm_arguments(node: fx.Node) -> dict[str, Any]:
    bound = inspect.signature(functional.batch_norm).bind(*arguments_of(node), **node.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _ask_input_for_axes(conv: fx.Node) -> None:
    """Code that checks how many axes the result has would count as another user of it."""
    for user in [user for user in conv.users if user.target is getattr and user.args[1] == "ndim"]:
        user.replace_input_with(conv, arguments_of(conv)[0])


def _follower(nodes: list[fx.Node]) -> Any:
    """The only user of the last node. The chain will run in its place, so nothing between may write to a tensor."""
    if len(nodes[-1].users) != 1:
        return None
    (user,) = nodes[-1].users
    between = nodes[-1].next
    while between is not user:
        callee = callee_of(between)
        if type(callee) not in (*_WRITES_NOTHING, Chain) and callee not in _FUNCTIONS_THAT_WRITE_NOTHING:
            return None
        between = between.next
    return user


def _take_norm(trace: Trace, chain: Chain, node: fx.Node, y: fx.Node, exposed: set[int]) -> Norm | None:
    callee, conv = callee_of(node), chain.conv
    if _NORMS.get(type(callee)) == len(conv.kernel_size) + 2:
        values, normalise = {name: _read(trace, callee, name) for name in _NORM_ARGUMENTS}, callee
    elif _is_functional_norm(node) and (given := _norm_arguments(node)).pop("input") is y:
        values = {name: getattr(value, "meta", {}).get("constant", value) for name, value in given.items()}
        normalise = functools.partial(callee, **values)
    else:
        return None
    mean, variance, gain, shift, training, eps = (values[name] for name in _NORM_ARGUMENTS)
    norm = Norm(mean, variance, gain, shift, _read(trace, conv, "bias"), eps)
    if training or mean is None or variance is None or not isinstance(eps, float):
        return None
    for tensor in norm.tensors:
        if type(tensor) not in stock.PLAIN_TYPES or id(tensor) in exposed:
            return None
        if tensor.shape != mean.shape or tensor.dim() != 1 or tensor.device != mean.device:
            return None
    chain.normalise = normalise
    return norm


def _read(trace: Trace, layer: Any, name: str) -> Any:
    value = trace.reads.item(vars(layer), name)
    return trace.reads.member(layer, name, ("_parameters", "_buffers")) if value is MISSING else value


def _addition(node: fx.Node, y: fx.Node) -> tuple[Any, fx.Node] | None:
    add = callee_of(node)
    if add not in (operator.add, operator.iadd, torch.add) or node.kwargs or len(arguments_of(node)) != 2:
        return None
    first, second = arguments_of(node)
    if first is y and second is not y and isinstance(second, fx.Node):
        return add, second
    if first is not y and isinstance(first, fx.Node) and add is not operator.iadd:
        return (lambda y, residual: residual + y), first
    return None


def _take_activation(trace: Trace, chain: Chain, node: fx.Node) -> bool:
    callee = callee_of(node)
    name = _ACTIVATIONS.get(type(callee) if isinstance(callee, nn.Module) else callee)
    form = _read(trace, callee, "approximate") if type(callee) is nn.GELU else node.kwargs.get("approximate", "none")
    if name is None or form != "none" or len(arguments_of(node)) != 1 or "out" in node.kwargs:
        return False
    chain.activation, chain.activate = name, callee if isinstance(callee, nn.Module) else getattr(functional, name)
    return True
