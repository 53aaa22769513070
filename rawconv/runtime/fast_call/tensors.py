"""Checking all of a launch's PyTorch tensors with one call, by the guard that torch.compile uses for its inputs."""

import sys
from collections.abc import Callable
from typing import Any

from rawconv.runtime.core import shapes
from rawconv.runtime.interop import foreign

_LONGEST_WAIT = 1024  # calls between attempts; making a guard costs as much as ten of them


class Learner:
    """Keeps `recognise` in a launcher's namespace: it passes tensors like some that passed the usual checks.

    They may differ in their first extent only. Where shapes keep changing it is replaced ever more seldom.
    `torch_stream` comes with it, since PyTorch may not be loaded before.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace, self._wait, self._left = namespace, 1, 1
        namespace["recognise"] = _never

    def learn(self, *tensors: Any) -> bool:
        self._left -= 1
        if self._left <= 0:
            self._wait = self._left = min(2 * self._wait, _LONGEST_WAIT)
            self._namespace["torch_stream"] = foreign.stream_reader("torch")
            self._namespace["recognise"] = _guard(tensors)
        return True


def _never(*tensors: Any) -> bool:
    return False


def _guard(tensors: tuple[Any, ...]) -> Callable[..., bool]:
    sizes = [[None, *tensor.shape[1:]][: tensor.dim()] for tensor in tensors]
    strides = [list(shapes.dense_strides(tensor.shape, 1)) for tensor in tensors]
    try:
        guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
        check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    except (AttributeError, TypeError):  # it is private, and may change
        return _never
    return check if check(*tensors) else _never
