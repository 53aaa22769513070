"""A hook that sees every launch. It costs nothing while no observer is installed."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from rawconv.drivers.backend import LaunchConfig
from rawconv.runtime.launching.loaded import BaseKernel


@dataclass(frozen=True)
class Launch:
    kernel: BaseKernel
    config: LaunchConfig
    stream: int
    data: bytes
    args: tuple[Any, ...] | None  # one value for each of the kernel's params; None for a raw launch


# Called on the launching thread, before the launch. It returns None, or True to swallow the launch,
# or a function to call once the launch is queued, or a context to launch in.
Observer = Callable[[Launch], Callable[[], object] | AbstractContextManager[None] | bool | None]

active: list[Observer] = []  # launchers hold this very list
# For our own graphs, which a driver may not report: from a graph, its launches and a stream to a context.
graph_observers: list[Callable[[object, list[Launch], int], AbstractContextManager[None]]] = []


def add(observer: Observer) -> None:
    active.append(observer)


def remove(observer: Observer) -> None:
    active.remove(observer)


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    add(observer)
    try:
        yield
    finally:
        remove(observer)


def run(launch: Launch, fire: Callable[[], None]) -> None:
    """The newest observer sees it first, so the older ones never hear of a launch that it swallows."""
    afterwards = []
    with contextlib.ExitStack() as around:
        for observer in active[::-1]:
            answer = observer(launch)
            if answer is True:
                return
            if isinstance(answer, AbstractContextManager):
                around.enter_context(answer)
            elif callable(answer):
                afterwards.append(answer)
        fire()
    for finish in afterwards:
        finish()
