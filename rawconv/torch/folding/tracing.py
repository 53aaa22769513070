"""A module's `forward` as one graph, down to PyTorch's own layers and functions.

No other code is left in it, not even a hook, so nothing can change a layer while the graph runs.
"""

import operator
import sys
from typing import Any

import torch
from torch import fx, nn

from rawconv.torch import stock
from rawconv.torch.folding.reads import Reads
from rawconv.torch.folding.stand_ins import Run, StandIn, Untraceable, home_of

_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "setitem")
_IDLE_IN_EVALUATION = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_FOLLOWED = (nn.Sequential.forward, nn.Identity.forward)


class _Proxy(fx.Proxy):  # type: ignore[misc]
    """PyTorch's own records `a += b` as `a + b`, is found in no set, and has a text that is not the tensor's."""

    def __hash__(self) -> int:
        raise Untraceable("it looks a value up")

    def __getattr__(self, name: str) -> Any:
        attribute = _Attribute(self, name)
        if name in ("shape", "ndim"):
            _ = attribute.node  # read now, and not where it is first used: an op in place may come between
        return attribute

    def __str__(self) -> str:
        raise Untraceable("it makes text of a value")

    def __format__(self, spec: str) -> str:
        return "?" if "_assert" in sys._getframe(1).f_code.co_names else str(self)


class _Attribute(fx.proxy.Attribute, _Proxy):  # type: ignore[misc]
    pass


def _record_in_place(name: str) -> None:
    def method(self: _Proxy, *others: Any) -> Any:
        return self.tracer.create_proxy("call_function", getattr(operator, name), (self, *others), {})

    setattr(_Proxy, f"__{name}__", method)


for _name in _IN_PLACE:
    _record_in_place(_name)


class _Tracer(fx.proxy.GraphAppendingTracer):  # type: ignore[misc]
    def proxy(self, node: fx.Node) -> _Proxy:
        return _Proxy(node, self)

    def create_arg(self, value: Any) -> Any:
        if type(value) is StandIn:
            raise Untraceable("it passes an object on")
        return super().create_arg(value)


class Trace(Run):
    """The graph's first input is `constants`: the layers, functions and tensors that it uses."""

    def __init__(self, reads: Reads) -> None:
        super().__init__(reads)
        self.graph = fx.Graph()
        self.constants: list[Any] = []
        self._tracer = _Tracer(self.graph)
        self._table = self._last_input = self.graph.placeholder("constants")

    def record(self, module: Any, inputs: int) -> None:
        arguments = [_Proxy(self.graph.placeholder(f"input{number}"), self._tracer) for number in range(inputs)]
        self._last_input = arguments[-1].node if arguments else self._table
        forward = self.reads.attribute(self.reads.attribute(module, "__class__"), "forward")
        try:
            self.graph.output(self._tracer.create_arg(self.function(forward, StandIn(self, module), *arguments)))
        except Exception as error:  # any code may fail on a stand-in, in any way
            raise Untraceable(str(error)) from None

    def constant(self, value: Any) -> fx.Node:
        with self.graph.inserting_after(self._last_input):
            node = self.graph.call_function(operator.getitem, (self._table, len(self.constants)))
        self.constants.append(value)
        node.meta["constant"] = value
        return node

    def tensor(self, tensor: Any) -> Any:
        if type(tensor) not in stock.PLAIN_TYPES:
            raise Untraceable(f"it holds a {type(tensor).__name__}")
        return _Proxy(self.constant(tensor), self._tracer)

    def call_module(self, module: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        reads, kind = self.reads, self.reads.attribute(module, "__class__")
        hooks = [reads.contents(reads.item(vars(module), name)) for name in ("_forward_hooks", "_forward_pre_hooks")]
        if any(hooks) or reads.attribute(kind, "__call__") is not nn.Module.__call__ or self.has_other_forward(module):
            raise Untraceable(f"a {kind.__name__} has a hook, or is called in a way of its own")
        forward = reads.attribute(kind, "forward")
        if kind in _IDLE_IN_EVALUATION and not reads.attribute(module, "training") and len(args) == 1:
            return args[0]
        if forward in _FOLLOWED or not home_of(forward).startswith("torch.nn.modules."):
            return self.function(forward, StandIn(self, module), *args, **named)
        if reads.contents(module._modules):  # parametrisations, say
            raise Untraceable(f"a {kind.__name__} holds other modules")
        return self._call(module, args, named)

    def call_torch(self, function: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        given: list[Any] = []
        fx.node.map_aggregate((args, named), given.append)
        if function is torch._C._log_api_usage_once or (function is torch._assert and args[0] is True):
            return None
        if not any(isinstance(value, _Proxy) for value in given):
            raise Untraceable(f"{function.__name__} may give something else each time")
        return self._call(function, args, named)

    def _call(self, callee: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        constant = _Proxy(self.constant(callee), self._tracer)
        return self._tracer.create_proxy("call_function", operator.call, (constant, *args), named)


def callee_of(node: fx.Node) -> Any:
    """The layer or function that a node calls, or a method's name."""
    return node.args[0].meta["constant"] if node.target is operator.call else node.target


def arguments_of(node: fx.Node) -> tuple[Any, ...]:
    return tuple(node.args[1:] if node.target is operator.call else node.args)
