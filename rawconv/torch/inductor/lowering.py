"""Our ops as calls in Inductor's generated code, with its channels-last pass kept."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.virtualized import V

from rawconv.ops import strides
from rawconv.torch import compiled
from rawconv.torch.inductor.epilogues import fuse
from rawconv.torch.options import Options

_CONVOLUTION = torch.ops.rawconv.convolution.default
_WEIGHT_GRADIENT = torch.ops.rawconv.weight_gradient.default


def install() -> None:
    """Graphs without our ops are compiled as before. What is missing here raises before anything has changed."""
    _ = ir.ExternKernelOut, ir.ExternKernel.require_exact_strides, ir.FlexibleLayout.fill_ordered
    _ = ir.convert_shape_to_inductor, lowering.fallback_handler, torch.fx.Graph.find_nodes
    begin, realized = GraphLowering.__init__, lowering.needs_realized_inputs
    decide, prefer = GraphLowering.decide_layout_opt, GraphLowering.find_nodes_prefer_channels_last

    @functools.wraps(begin)
    def begin_with_ours(self: Any, gm: Any, *args: Any, **named: Any) -> None:
        if gm.graph.find_nodes(op="call_function", target=_CONVOLUTION):
            fuse(gm)
        begin(self, gm, *args, **named)

    def decide_with_ours(gm: Any, **named: Any) -> Any:
        with _shown_as_stock(gm.graph):
            return decide(gm, **named)

    def prefer_with_ours(self: Any) -> Any:
        with _shown_as_stock(self.module.graph):
            return prefer(self)

    # Inductor's cache holds code that calls these by name, so their arguments must never change.
    extern_kernels.rawconv_convolution = compiled.convolution_into
    extern_kernels.rawconv_weight_gradient = compiled.weight_gradient_into
    for op, lower in ((_CONVOLUTION, _convolution), (_WEIGHT_GRADIENT, _weight_gradient)):
        lowering.register_lowering(op, type_promotion_kind=None)(functools.partial(_or_through_dispatcher, op, lower))
        realized.add(op)
    GraphLowering.__init__ = begin_with_ours
    GraphLowering.decide_layout_opt = staticmethod(decide_with_ours)
    GraphLowering.find_nodes_prefer_channels_last = prefer_with_ours


@contextlib.contextmanager
def _shown_as_stock(graph: Any) -> Iterator[None]:
    """Inductor chooses a graph's memory format by the `aten.convolution` nodes that it finds."""
    ours = [(node, node.args) for node in graph.find_nodes(op="call_function", target=_CONVOLUTION)]
    for node, (x, w, _, _, _, stride, left, right, dilation, groups, transposed, *_) in ours:
        pairs = list(zip(left, right, strict=True))
        plain = all(isinstance(pad, int) for pair in pairs for pad in pair)
        padding = [max(pair) if plain else 0 for pair in pairs]
        node.target = torch.ops.aten.convolution.default
        node.args = (x, w, None, stride, padding, dilation, transposed, [0] * len(stride), groups)
    try:
        yield
    finally:
        for node, args in ours:
            node.target, node.args = _CONVOLUTION, args


def _or_through_dispatcher(op: Any, lower: Any, *args: Any) -> Any:
    if V.graph.cpp_wrapper or getattr(V.graph, "fx_wrapper", False):  # such code cannot call Python
        return lowering.fallback_handler(op, add_to_fallback_set=False)(*args)
    return lower(*args)


def _convolution(x: Any, w: Any, bias: Any, scale: Any, residual: Any, *arguments: Any) -> Any:
    options = _in_graphs_format(Options.of(arguments))
    inputs = [_dense(x, options.channels_last), _dense(w, options.channels_last)]
    inputs += [_dense(values, False) for values in (bias, scale) if values is not None]
    inputs += [] if residual is None else [_dense(residual, options.channels_last)]
    present = tuple(tensor is not None for tensor in (bias, scale, residual))
    return _call("rawconv_convolution", inputs, options, present=present)


def _weight_gradient(x: Any, gradient: Any, w_shape: Any, dtype: Any, *arguments: Any) -> Any:
    options = _in_graphs_format(Options.of(arguments))
    return _call("rawconv_weight_gradient", [_dense(each, options.channels_last) for each in (x, gradient)], options)


def _in_graphs_format(options: Options) -> Options:
    if V.graph.layout_opt and len(options.stride) == 2:
        V.graph.num_channels_last_conv += 1
        return options._replace(channels_last=True)
    return options


def _strides(size: Sequence[Any], channels_last: bool | None) -> list[Any]:
    order = strides.axis_order(len(size), "nchw", "nhwc" if channels_last else "nchw")
    return list(ir.FlexibleLayout.fill_ordered(size, order[::-1]))


def _dense(tensor: Any, channels_last: bool | None) -> Any:
    tensor = ir.ExternKernel.realize_input(tensor)
    return ir.ExternKernel.require_exact_strides(tensor, _strides(tensor.get_size(), channels_last))


def _call(name: str, inputs: list[Any], options: Options, **more: Any) -> Any:
    result = V.graph.current_node.meta["val"]
    size = ir.convert_shape_to_inductor(result.shape)
    layout = ir.FixedLayout(result.device, result.dtype, size, _strides(size, options.channels_last))
    named = {"options": tuple(options), **more}
    return ir.TensorBox.create(ir.ExternKernelOut(layout, inputs, (), named, None, f"extern_kernels.{name}"))
