"""A module's `forward` with its chains folded, for as long as all that it read stays as it was traced."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn.modules import module as modules

from rawconv.torch import stock
from rawconv.torch.folding import chains
from rawconv.torch.folding.reads import Reads
from rawconv.torch.folding.stand_ins import Untraceable, is_plain_code
from rawconv.torch.folding.tracing import Trace
from rawconv.torch.options import Switch

_QUICK_CHANGES = 4  # traces in a row that serve one call each, before it waits ever longer for the next


def may_fold(module: Any) -> bool:
    forward = type(module).forward
    if forward is nn.Module.forward or not hasattr(forward, "__code__") or not is_plain_code(forward.__code__):
        return False
    return any(isinstance(layer, nn.modules.conv._ConvNd) and layer is not module for layer in module.modules())


class _Traced(NamedTuple):
    inputs: int
    reads: Reads
    function: Callable[..., Any] | None


class Folded:
    """Traces at the first call, and again when anything that the traced code read has changed."""

    def __init__(self, switch: Switch) -> None:
        self.switch = switch
        self._traced: _Traced | None = None  # one value, so that no thread sees the parts of two
        self._changes = 0  # calls since one found the trace still good

    def __reduce__(self) -> tuple[Any, ...]:
        return Folded, (self.switch,)

    def function(self, module: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
        """What to call with these arguments, or None for the module's own `forward`."""
        if torch.is_grad_enabled() or module.training or stock.is_watched():
            return None
        if modules._global_forward_hooks or modules._global_forward_pre_hooks:
            return None
        for value in args:
            if type(value) is not torch.Tensor:
                return None
        traced = self._traced
        if traced is not None and traced.inputs == len(args) and traced.reads.still_hold():
            self._changes = 0
            return traced.function
        self._changes += 1
        if self._changes > _QUICK_CHANGES and self._changes.bit_count() > 1:
            return None
        traced = self._traced = self._trace(module, len(args))
        return traced.function

    def _trace(self, module: Any, inputs: int) -> _Traced:
        trace, function = Trace(Reads()), None
        try:
            trace.record(module, inputs)
        except Untraceable as error:
            stock.log.info("the forward of %s runs as it is written: %s", type(module).__name__, error)
        else:
            if chains.fold(trace, self.switch):
                function = functools.partial(fx.GraphModule(nn.Module(), trace.graph).forward, trace.constants)
        return _Traced(inputs, trace.reads, function)
