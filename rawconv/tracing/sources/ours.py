"""The launches of rawconv's own launcher, on any device. It knows more than a driver: prototypes, and arrays."""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any, cast

from rawconv.errors import Error
from rawconv.objects.image import CodeObject
from rawconv.runtime.interop import foreign
from rawconv.runtime.launching import observers
from rawconv.runtime.launching.loaded import BaseKernel
from rawconv.runtime.module import Module
from rawconv.runtime.pointers import ptr
from rawconv.runtime.tensor_maps import TensorMap
from rawconv.tracing import hub
from rawconv.tracing.function import Description, Extras, Function, Request

_functions: weakref.WeakKeyDictionary[BaseKernel, Function] = weakref.WeakKeyDictionary()


class OurSource:
    def __init__(self, is_watched: Callable[[str], bool]) -> None:
        """`is_watched` says whether a kind of device has a driver's source, which sees all of a graph's nodes."""
        self._is_watched = is_watched
        self._graphs: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)
        observers.active.insert(0, self._launch)  # as the oldest, it does not hear of launches that a guard swallows
        observers.graph_observers.append(self._graph)

    def end(self) -> None:
        observers.remove(self._launch)
        observers.graph_observers.remove(self._graph)

    def _launch(self, launch: observers.Launch) -> AbstractContextManager[None]:
        def announce() -> list[hub.Finish]:
            device = launch.kernel.device
            if launch.stream in device.captures or device.backend.capture_id(launch.stream):
                return []
            return hub.announce(request_of(launch), launch.stream, sys._getframe())

        return _announced(announce)

    def _graph(self, graph: object, launches: list[observers.Launch], stream: int) -> AbstractContextManager[None]:
        if self._is_watched(launches[0].kernel.device.info.kind):
            return contextlib.nullcontext()
        number = self._graphs.get(graph) or self._graphs.setdefault(graph, next(self._numbers))

        def announce() -> list[hub.Finish]:
            nodes = [node._replace(extras=node.extras._replace(graph=number)) for node in map(request_of, launches)]
            return hub.announce_graph(number, nodes, stream, sys._getframe())

        return _announced(announce)


@contextlib.contextmanager
def _announced(announce: Callable[[], list[hub.Finish]]) -> Iterator[None]:
    """The driver's source leaves the launch inside alone."""
    finishes, refusal = [], None
    try:
        finishes = announce()
    except Exception:
        hub.report_error()
    hub.busy.add(get_ident())
    try:
        yield
    except Error as error:
        refusal = str(error)
        raise
    finally:
        hub.busy.discard(get_ident())
        try:
            hub.conclude(finishes, refusal)
        except Exception:
            hub.report_error()


def request_of(launch: observers.Launch) -> Request:
    kernel, config = launch.kernel, launch.config
    if kernel not in _functions:
        _functions[kernel] = _function(kernel)
    values = [launch.data[param.offset :][: param.size] for param in kernel.signature.as_stated().explicit]
    extras = Extras(config.cluster, config.cooperative, config.overlap, labels=dict(_labels(launch.args or ())))
    return Request(_functions[kernel], (*config.grid, *config.block, config.shared), values, extras)


def _function(kernel: BaseKernel) -> Function:
    code, device = kernel.module.code, kernel.device
    holding = CodeObject(tuple(image for image in code.images if kernel.name in image.kernels), code.origin)
    description = Description(kernel.signature.as_stated(), holding)
    variable = functools.partial(_variable, weakref.proxy(cast(Module, kernel.module)))
    return Function(kernel.name, device.spec, device.backend, lambda: description, variable)


def _variable(module: Module, name: str) -> tuple[int, int]:
    array = module.variable(name)
    return array.address, array.nbytes


def _labels(value: Any) -> Iterator[tuple[int, str]]:
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _labels(item)
    elif isinstance(value, ptr):
        yield from _labels(value.target)
    elif isinstance(value, TensorMap):
        recipe = value.recipe
        words = f"{recipe['kind']} map of {recipe['dtype']}{recipe['shape']} at {value.address:#x}, box {recipe['box']}"
        yield int.from_bytes(value.data, "little"), words
    elif (array := foreign.describe(value)) and array.address:
        yield array.address, f"{array.dtype}{list(array.shape)} at {array.address:#x}"
