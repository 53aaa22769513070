"""Joins the sources of launches to the tracers. A source reports from inside the driver, so nothing here may raise."""

import _thread
import contextlib
import ctypes
import gc
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, Protocol

from rawconv.tracing.function import Function, Lister, Request

Finish = Callable[[str | None], None]  # called once the work is queued, with why the driver refused it, if it did

_MOST_ERRORS = 5
_SECONDS_TO_RETURN = 0.005


class Watcher(Protocol):
    """A tracer's interest in one kernel."""

    lister: Lister | None

    def see(self, request: Request, stream: int, caller: FrameType | None) -> Finish | None: ...


class Listener(Protocol):
    checks: bool

    def watch(self, function: Function) -> Watcher | None: ...

    def see_graph(self, number: int, nodes: Sequence[Request], stream: int, caller: FrameType | None) -> Finish | None:
        """`nodes` has every kernel of the graph, wanted or not."""

    def note(self, text: str) -> None:
        """Something that could not be seen."""

    def refused(self, reason: str) -> None: ...


listeners: list[Listener] = []
busy: set[int] = set()  # the threads whose calls of a driver are ours. A threading.local is lost between callbacks
checking = False
_functions: weakref.WeakSet[Function] = weakref.WeakSet()
_callbacks: set[CodeType] = set()
_errors = 0


def add(listener: Listener) -> None:
    listeners.append(listener)
    ask_again()


def remove(listener: Listener) -> None:
    listeners.remove(listener)
    ask_again()


def ask_again() -> None:
    global checking
    checking = any(listener.checks for listener in listeners)
    for function in list(_functions):
        function.watchers = function.lister = None


def watchers_of(function: Function) -> list[Watcher]:
    watchers = function.watchers
    if watchers is None:
        _functions.add(function)
        watchers = []
        try:
            with undisturbed():
                watchers += filter(None, (listener.watch(function) for listener in listeners))
        finally:  # so that an error is met once
            function.watchers, function.lister = watchers, watchers[0].lister if len(watchers) == 1 else None
    return watchers


def announce(request: Request, stream: int, caller: FrameType | None) -> list[Finish]:
    return [finish for watcher in watchers_of(request.function) if (finish := watcher.see(request, stream, caller))]


def announce_graph(number: int, nodes: Sequence[Request], stream: int, caller: FrameType | None) -> list[Finish]:
    return [finish for listener in listeners if (finish := listener.see_graph(number, nodes, stream, caller))]


def conclude(finishes: Sequence[Finish], refusal: str | None) -> None:
    if refusal:
        for listener in listeners:
            listener.refused(refusal)
    for finish in finishes:
        finish(refusal)


def note(text: str) -> None:
    for listener in listeners:
        listener.note(text)


def report_error() -> None:
    """Say that the exception in hand is a fault of ours. The program goes on."""
    global _errors
    _errors += 1
    if _errors > _MOST_ERRORS:
        return
    with contextlib.suppress(Exception):
        if isinstance(error := sys.exception(), ImportError):
            lack = f"{error.name or 'a package that it needs'} does not load in {sys.executable}"
            note(f"a call was not traced in full, since {lack}: install rawconv for that Python")
        else:
            note(f"an error in rawconv left a call untraced:\n{traceback.format_exc(-4).rstrip()}")


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Hold the collector off: a finaliser that it ran would call the driver from inside a call of the driver."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def pass_on_interrupts(*callbacks: Callable[..., Any]) -> None:
    """A signal's handler may run inside a callback, where ctypes would drop its KeyboardInterrupt or SystemExit."""
    if not _callbacks:
        previous = sys.unraisablehook

        def hook(dropped: Any) -> None:
            place = dropped.exc_traceback
            if place and place.tb_frame.f_code in _callbacks and not isinstance(dropped.exc_value, Exception):
                _thread.start_new_thread(_raise_in_main_thread, (dropped.exc_value,))
            else:
                previous(dropped)

        sys.unraisablehook = hook
    _callbacks.update(callback.__code__ for callback in callbacks)


def _raise_in_main_thread(error: BaseException) -> None:
    threading.Event().wait(_SECONDS_TO_RETURN)
    if isinstance(error, KeyboardInterrupt):
        _thread.interrupt_main()
        return
    kind = type(error)  # only a class can be raised in another thread
    again = type(kind.__name__, (kind,), {"__init__": lambda self, *_: kind.__init__(self, *error.args)})
    main = ctypes.c_ulong(threading.main_thread().ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(again))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=busy.clear)
