"""One module's own `forward` as a graph, in which its layers are calls.

It runs on a stand-in for the module, so nothing global is patched and the module cannot be changed. Whatever a graph
would misrepresent raises `Untraceable`.
"""

import copy
import operator
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import fx, nn

# Code that uses these names decides on something that a stand-in for a tensor would get wrong, or that is not recorded.
_UNSEEN = frozenset({"isinstance", "is_tensor", "type", "hasattr", "random", "stream", "print", "is_grad_enabled"})
_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "setitem")


class Untraceable(Exception):
    pass


class _Proxy(fx.Proxy):  # type: ignore[misc]
    """PyTorch's own records `a += b` as `a + b`."""


def _record_in_place(name: str) -> None:
    def method(self: _Proxy, *others: Any) -> Any:
        return self.tracer.create_proxy("call_function", getattr(operator, name), (self, *others), {})

    setattr(_Proxy, f"__{name}__", method)


for _name in _IN_PLACE:
    _record_in_place(_name)


def _modes() -> tuple[Any, ...]:
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cuda", "cpu")]
    return torch.is_grad_enabled(), *autocast


class _Tracer(fx.proxy.GraphAppendingTracer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.modes = _modes()
        self.stand_ins: list[tuple[Any, dict[str, Any]]] = []  # and each one's attributes before the trace
        self.inlined: list[Any] = []

    def proxy(self, node: fx.Node) -> _Proxy:
        if _modes() != self.modes:
            raise Untraceable("it changes autocast or the gradient mode")
        return _Proxy(node, self)

    def create_arg(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor | nn.Module):
            raise Untraceable("it passes on a module, or a tensor that is no parameter or buffer")
        return super().create_arg(value)

    def stand_in(self, module: Any, path: str) -> Any:
        twin, prefix = copy.copy(module), f"{path}." if path else ""
        own = vars(twin)
        own.update({name: copy.copy(value) for name, value in own.items() if isinstance(value, list | dict | set)})
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else self.stand_in(child, prefix + name)
        for tensors in (twin._parameters, twin._buffers):
            for name in [name for name, tensor in tensors.items() if tensor is not None]:
                tensors[name] = self.create_proxy("get_attr", prefix + name, (), {})
        own.pop("forward", None)
        if not path or is_plain_sequence(module):
            self.inlined.append(module)
        else:
            own["forward"] = lambda *args, **named: self.create_proxy("call_module", path, args, named)
        for hooks in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
            own[hooks].clear()
        self.stand_ins.append((twin, _identities(own)))
        return twin


def _identities(attributes: dict[str, Any]) -> dict[str, Any]:
    def contents(value: Any) -> list[int]:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | set) else ()
        return [id(value), *map(id, items)]

    return {name: contents(value) for name, value in attributes.items()}


def has_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_plain_sequence(module: Any) -> bool:
    own = vars(module).get("forward")
    is_ours = own is None or getattr(getattr(own, "func", None), "__module__", "").startswith("rawconv.")
    return type(module).forward is nn.Sequential.forward and is_ours and not has_hooks(module)


def _names_used(kind: type, code: CodeType, seen: set[CodeType]) -> Iterator[str]:
    """In a method, and in those of the same class that it names."""
    seen.add(code)
    yield from code.co_names
    methods = [getattr(vars(base).get(name), "__code__", None) for name in code.co_names for base in kind.__mro__[:-2]]
    for inner in (*code.co_consts, *methods):
        if isinstance(inner, CodeType) and inner not in seen:
            yield from _names_used(kind, inner, seen)


def trace(module: Any, inputs: int) -> tuple[fx.Graph, list[Any]]:
    """The graph for so many tensors, and the modules whose own code it holds."""
    forward = type(module).forward
    if not hasattr(forward, "__code__") or _UNSEEN.intersection(_names_used(type(module), forward.__code__, set())):
        raise Untraceable("it asks what its values are")
    tracer = _Tracer()
    arguments = [tracer.create_proxy("placeholder", f"input{number}", (), {}) for number in range(inputs)]
    try:
        result = forward(tracer.stand_in(module, ""), *arguments)
        tracer.create_node("output", "output", (tracer.create_arg(result),), {})
    except Exception as error:  # any code may fail on a stand-in, in any way
        raise Untraceable(str(error)) from None
    if any(_identities(vars(twin)) != before for twin, before in tracer.stand_ins):
        raise Untraceable("it changes its own attributes")
    for node in tracer.graph.find_nodes(op="get_attr"):
        if not node.users:
            tracer.graph.erase_node(node)
    return tracer.graph, tracer.inlined
