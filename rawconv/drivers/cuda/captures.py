"""Graphs that another library captures: which one a stream is in, and when it is destroyed."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_int, c_uint64, c_void_p

from rawconv.drivers.cuda import api
from rawconv.drivers.cuda.context import Context

_SEMAPHORE_BYTES = 64  # at least a sem_t


def capture_of(context: Context, stream: int) -> tuple[int, int]:
    """The capture's number and its graph, or zeros."""
    state, number, graph = c_int(), c_uint64(), c_void_p()
    context.call("cuStreamGetCaptureInfo_v3", stream, byref(state), byref(number), byref(graph), None, None, None)
    if state.value != api.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return 0, 0
    return number.value, graph.value or 0


def watch(context: Context, stream: int) -> Callable[[], bool]:
    """The driver calls a user object's destructor on a thread of its own, even at exit, so that must not be Python."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = c_void_p
    semaphore = c_void_p(libc.malloc(_SEMAPHORE_BYTES))  # never freed: the graph may outlive the interpreter
    libc.sem_init(semaphore, 0, 0)
    destructor = ctypes.cast(libc.sem_post, c_void_p)
    token = context.get(c_void_p, "cuUserObjectCreate", semaphore, destructor, 1, api.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    context.call("cuGraphRetainUserObject", capture_of(context, stream)[1], token, 1, api.CU_GRAPH_USER_OBJECT_MOVE)

    def is_destroyed() -> bool:
        posts = c_int()
        libc.sem_getvalue(semaphore, byref(posts))
        return posts.value > 0

    return is_destroyed
