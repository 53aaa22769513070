"""Folding what follows a convolution in an ATen graph into its epilogue: activation(sum * scale + bias + residual).

Inductor has already taken batch norms and activations apart, so this follows the arithmetic, not the layers.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from rawconv.torch.options import Options

aten, _CONVERT = torch.ops.aten, torch.ops.prims.convert_element_type.default

_ADD, _SUB, _MUL, _DIV = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor
_VIEWS = (aten.unsqueeze.default, aten.view.default, aten.reshape.default, aten.expand.default, _CONVERT)
_X = object()  # the activation's input
_ACTIVATIONS = (
    ("relu", (aten.relu.default, _X)),
    ("silu", (_MUL, _X, (aten.sigmoid.default, _X))),
    ("silu", (_DIV, _X, (_ADD, (aten.exp.default, (aten.neg.default, _X)), 1))),
    ("gelu", (_MUL, (_MUL, _X, 0.5), (_ADD, (aten.erf.default, (_MUL, _X, math.sqrt(0.5))), 1))),
)


class _Chain(NamedTuple):
    """What has been followed so far, up to `end`."""

    end: Node
    steps: tuple[tuple[Any, Node], ...] = ()  # an arithmetic op, and its value for each channel
    residual: Node | None = None
    activation: str | None = None


def fuse(module: Any) -> None:
    graph, mutations, epochs = module.graph, 0, {}
    for node in graph.nodes:
        mutations += _may_write(node)
        epochs[node] = mutations
    computed: list[Node] = []
    for node in graph.find_nodes(op="call_function", target=torch.ops.rawconv.convolution.default):
        x, w, bias, scale, residual, *arguments = node.args
        options = Options.of(arguments).for_tensors(_value(x), _value(w))
        node.args = (*node.args[:5], *options)
        if scale is None and residual is None and options.activation is None and _value(node).is_floating_point():
            chain = _longest_chain(node, epochs)
            if chain.end is not node:
                fused = _rewrite(node, chain, options)
                epochs[fused] = epochs[node]
                computed += [values for values in fused.args[2:4] if values not in (None, bias)]
    _compute_together(graph, computed)
    module.recompile()


def _value(node: Any) -> Any:
    return node.meta["val"]


def _may_write(node: Node) -> bool:
    if node.op != "call_function":
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return isinstance(node.target, torch._ops.HigherOrderOperator) or bool(node.is_impure())


def _longest_chain(conv: Node, epochs: dict[Node, int]) -> _Chain:
    """The convolution will run where the chain ends, so nothing between may write to what it reads."""
    best = chain = _Chain(conv)
    while (longer := _extended(chain, _value(conv))) and epochs.get(longer.end) == epochs[conv]:
        chain = longer
        if _value(chain.end).dtype == _value(conv).dtype:
            best = chain
    return best


def _extended(chain: _Chain, y: Any) -> _Chain | None:
    if chain.activation is None and (found := _activation_of(chain.end)):
        return chain._replace(activation=found[0], end=found[1])
    user, *others = chain.end.users or [None]
    if user is None or others or user.kwargs or user.op != "call_function":
        return None
    if user.target is _CONVERT:
        return chain._replace(end=user) if user.args[1] in (y.dtype, torch.float32) else None
    if user.target not in (_ADD, _SUB, _MUL, _DIV) or chain.activation or not _same_shape(_value(user), y):
        return None
    first, second = user.args
    other = first if second is chain.end and user.target in (_ADD, _MUL) else second
    if other is chain.end or not isinstance(other, Node) or not isinstance(_value(other), torch.Tensor):
        return None
    if _value(user).dtype not in (y.dtype, torch.float32) or _value(other).device != y.device:
        return None
    if chain.residual is None and _is_per_channel(_value(other), y):
        return chain._replace(end=user, steps=(*chain.steps, (user.target, other)))
    if other.target is _CONVERT and _value(other).dtype == torch.float32:
        other = other.args[0]
    if chain.residual is None and user.target is _ADD and _value(other).dtype == y.dtype:
        return chain._replace(end=user, residual=other) if _same_shape(_value(other), y) else None
    return None


def _same_shape(first: Any, second: Any) -> bool:
    return bool(first.dim() == second.dim() and statically_known_true(sym_eq(first.shape, second.shape)))


def _is_per_channel(values: Any, y: Any) -> bool:
    shape = (*[1] * (y.dim() - values.dim()), *values.shape)
    wanted = (1, y.shape[1], *[1] * (y.dim() - 2))
    return bool(values.is_floating_point() and statically_known_true(sym_eq(shape, wanted)))


def _activation_of(x: Node) -> tuple[str, Node] | None:
    """The activation that alone reads `x`, and its last node."""
    nearby = [*x.users, *(second for first in x.users for second in first.users)]
    for name, pattern in _ACTIVATIONS:
        for end in nearby:
            inside: set[Node] = set()
            if _matches(end, pattern, x, inside) and all(set(each.users) <= inside for each in {x, *inside} - {end}):
                return name, end
    return None


def _matches(node: Any, pattern: Any, x: Node, inside: set[Node]) -> bool:
    if pattern is _X:
        return node is x
    if not isinstance(pattern, tuple):
        return isinstance(node, int | float) and math.isclose(node, pattern)
    if not isinstance(node, Node) or node.target is not pattern[0] or node.kwargs or len(node.args) != len(pattern) - 1:
        return False
    inside.add(node)
    return all(_matches(arg, part, x, inside) for arg, part in zip(node.args, pattern[1:], strict=True))


def _emit(graph: Any, target: Any, *args: Any) -> Node:
    node = graph.call_function(target, args)
    values = torch.fx.node.map_arg(args, _value)
    with torch._guards.detect_fake_mode(values):
        node.meta["val"] = target(*values)
    return node


def _rewrite(conv: Node, chain: _Chain, options: Options) -> Node:
    graph, (x, w, bias), scale = conv.graph, conv.args[:3], None

    def flat(values: Node) -> Node:
        return _emit(graph, _CONVERT, _emit(graph, aten.reshape.default, values, [-1]), torch.float32)

    with graph.inserting_before(chain.end):
        if chain.steps and bias is not None:
            bias = flat(bias)
        for target, other in chain.steps:
            values = flat(other)
            if bias is not None:
                bias = _emit(graph, target, bias, values)
            elif target in (_ADD, _SUB):
                bias = values if target is _ADD else _emit(graph, aten.neg.default, values)
            if target in (_MUL, _DIV) and scale is not None:
                scale = _emit(graph, target, scale, values)
            elif target in (_MUL, _DIV):
                scale = values if target is _MUL else _emit(graph, aten.reciprocal.default, values)
        arguments = (x, w, bias, scale, chain.residual, *options._replace(activation=chain.activation))
        fused = graph.call_function(conv.target, arguments)
    fused.meta = {**conv.meta, "val": _value(chain.end)}
    chain.end.replace_all_uses_with(fused)
    _erase_unused(chain.end)
    return fused


def _erase_unused(node: Node) -> None:
    if not node.users and not node._erased and node.op == "call_function" and not _may_write(node):
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _erase_unused(source)


def _compute_together(graph: Any, computed: list[Node]) -> None:
    """One launch for every layer's scale and bias, where they come from the graph's inputs alone."""
    early = {node: None for node in graph.nodes if node.op in ("placeholder", "get_attr")}
    for node in graph.nodes:
        simple = node.target in _VIEWS or torch.Tag.pointwise in getattr(node.target, "tags", ())
        if simple and not _may_write(node) and all(source in early for source in node.all_input_nodes):
            early[node] = None
    chosen = [node for node in dict.fromkeys(computed) if node in early and _value(node).is_cuda]
    if len(chosen) < 2:
        return
    needed = set(chosen)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    last = graph.find_nodes(op="placeholder")[-1]
    for node in [node for node in graph.nodes if node in needed and node.op != "placeholder"]:
        last.append(node)
        last = node
    with graph.inserting_before(last.next):
        together = _emit(graph, aten._foreach_mul.Scalar, chosen, 1.0)
        for index, node in enumerate(chosen):
            item = graph.call_function(operator.getitem, (together, index))
            item.meta["val"] = _value(together)[index]
            node.replace_all_uses_with(item, lambda user: user.target is torch.ops.rawconv.convolution.default)
