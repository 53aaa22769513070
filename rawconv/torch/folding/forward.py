"""A module's `forward` with its chains folded, for as long as the module stays as it was traced."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.nn.modules import module as modules

from rawconv.torch import stock
from rawconv.torch.folding import chains, tracing


def holds_convolution(module: Any) -> bool:
    """Among the layers that its trace would call."""
    return any(
        chains.is_convolution(child) or (_is_container(child) and holds_convolution(child))
        for child in module.children()
    )


def _is_container(module: Any) -> bool:
    return tracing.is_plain_sequence(module) or isinstance(module, nn.ModuleList | nn.ModuleDict)


class Folded:
    """Traces at the first call, and again when an attribute, a layer or a hook of the traced code has changed."""

    def __init__(self, precision: str | None) -> None:
        self.precision = precision
        self._inputs = -1
        self._function: Callable[..., Any] | None = None
        self._watched: list[dict[str, Any]] = []
        self._as_traced: list[dict[str, Any]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Folded, (self.precision,)

    def function(self, module: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
        """What to call with the module and these arguments, or None for its own `forward`."""
        if torch.is_grad_enabled() or module.training or stock.is_watched():
            return None
        if modules._global_forward_hooks or modules._global_forward_pre_hooks:
            return None
        for value in args:
            if type(value) is not torch.Tensor:
                return None
        with contextlib.suppress(RuntimeError, ValueError):  # a new array as an attribute has no truth value
            if len(args) == self._inputs and self._watched == self._as_traced:
                return self._function
        self._trace(module, len(args))
        return self._function

    def _trace(self, module: Any, inputs: int) -> None:
        function, inlined = None, [module]
        try:
            graph, inlined = tracing.trace(module, inputs)
        except tracing.Untraceable as error:
            stock.log.info("nothing is folded in the forward of %s: %s", type(module).__name__, error)
        else:
            if chains.fold(module, graph, self.precision):
                function = type(fx.GraphModule(module, graph)).forward
        lists = [child for each in inlined for child in each.children() if _is_container(child)]
        parts = [(vars(each), each._modules, each._forward_hooks, each._forward_pre_hooks) for each in inlined + lists]
        watched = [part for each in parts for part in each]
        self._function, self._inputs = function, inputs
        self._watched, self._as_traced = watched, [dict(part) for part in watched]
