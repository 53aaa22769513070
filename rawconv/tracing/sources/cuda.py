"""Every launch of this process on an NVIDIA GPU, through CUPTI. The runtime's launches reach the driver too."""

import functools
import struct
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_void_p
from threading import get_ident
from types import FrameType
from typing import Any, TypeVar

from rawconv.drivers.cuda import api, cupti, library
from rawconv.drivers.cuda.cupti import Call
from rawconv.tracing import hub
from rawconv.tracing.function import PLAIN, Extras, Request
from rawconv.tracing.sources import process
from rawconv.tracing.sources.cuda_functions import Functions, extras_of, request_of
from rawconv.tracing.sources.cuda_graphs import NodeReader
from rawconv.tracing.sources.graphs import Graphs
from rawconv.tracing.sources.process import MEMORY, word

_PER_THREAD_STREAM = 2
_STATUS = struct.Struct("<I")
_TWO_WORDS = struct.Struct("<QQ")
_THREE_WORDS = struct.Struct("<QQQ")
_COOPERATIVE = Extras(cooperative=True)
_PLAIN_LAUNCH = int(Call.cuLaunchKernel)
_UNKNOWN: tuple[Any, Any] = None, None
_read_data, _read_launch = cupti.CALLBACK_DATA.unpack_from, cupti.LAUNCH_KERNEL.unpack_from
_read_status = _STATUS.unpack_from

Item = TypeVar("Item")
Started = Sequence[hub.Finish]
Before = Callable[[int, int, int, FrameType | None], Started | None]  # the call's parameters, its context and stream 0


class CudaSource:
    """NoDeviceError if there is no driver, and DeviceError if CUPTI does not serve. It does not start the driver."""

    def __init__(self) -> None:
        self._driver = api.Driver(library.load_cuda())
        self._functions, self._graphs = Functions(self._driver), Graphs()
        self._nodes = NodeReader(self._driver, self._functions)
        self._started: dict[int, Started] = {}  # by thread
        self._has_captured = False  # a lister has watched from the start, and need not ask before this
        self._is_capturing = self._driver.library["cuStreamIsCapturing"]
        self._before = self._launch_handlers()
        self._after = self._other_handlers()
        hub.pass_on_interrupts(self._callback)
        found = cupti.load(self._driver.version[0])
        self._subscription = cupti.Subscription(found, self._callback, map(Call, (*self._before, *self._after)))

    def end(self) -> None:
        self._subscription.end()

    def _callback(self, _: int | None, domain: int, call: int, data: int) -> None:
        """The two cases that it answers itself are nearly all calls, and each costs the program its time."""
        leaving, params, result, context = _read_data(MEMORY, data)
        try:
            if call == _PLAIN_LAUNCH:
                if leaving:
                    if not (self._started or _read_status(MEMORY, result)[0]):
                        return
                else:
                    fields = _read_launch(MEMORY, params)
                    function, reader = self._functions.known.get((fields[0], context), _UNKNOWN)
                    if function and function.watchers == []:
                        return
                    if function and function.lister and fields[9] and not hub.busy:
                        if not (self._has_captured and fields[8] and self._records_graph(fields[8])):
                            caller = sys._getframe().f_back
                            function.lister(fields[1:8], fields[8], reader.from_pointers(fields[9]), caller)
                        return
            self._handle(call, leaving, params, result, context, sys._getframe().f_back)
        except Exception:
            hub.report_error()

    def _handle(
        self, call: int, leaving: int, params: int, result: int, context: int, caller: FrameType | None
    ) -> None:
        thread, status = get_ident(), leaving and _read_status(MEMORY, result)[0]
        if call in self._after:
            if leaving and not status:
                with hub.undisturbed():
                    self._after[call](params, context)
        elif thread in hub.busy:
            pass
        elif leaving:
            hub.conclude(self._started.pop(thread, ()), self._driver.describe(status) if status else None)
        else:
            handler, default_stream = self._before[call]
            if finishes := handler(params, context, default_stream, caller):
                self._started[thread] = finishes

    # Launches

    def _launch_handlers(self) -> dict[int, tuple[Before, int]]:
        handlers: dict[str, Before] = {
            "cuLaunchKernel": self._launch,
            "cuLaunchCooperativeKernel": functools.partial(self._launch, extras=_COOPERATIVE),
            "cuLaunchKernelEx": self._launch_ex,
            "cuGraphLaunch": self._launch_graph,
        }
        return {
            int(Call[name + suffix]): (handler, default)
            for name, handler in handlers.items()
            for suffix, default in (("", 0), ("_ptsz", _PER_THREAD_STREAM))
        }

    def _launch(
        self, params: int, context: int, default: int, caller: FrameType | None, extras: Extras = PLAIN
    ) -> Started | None:
        fields = cupti.LAUNCH_KERNEL.unpack_from(MEMORY, params)
        known = self._functions.find(fields[0], context)
        if not known or not hub.watchers_of(known[0]):
            return None
        extra = 0 if fields[9] or extras.cooperative else word(params + cupti.LAUNCH_KERNEL.size)
        return self._announce(request_of(known, fields[1:8], fields[9], extra, extras), fields[8] or default, caller)

    def _launch_ex(self, params: int, context: int, default: int, caller: FrameType | None) -> Started | None:
        config, handle, table, extra = cupti.LAUNCH_KERNEL_EX.unpack_from(MEMORY, params)
        known = self._functions.find(handle, context)
        if not config or not known or not hub.watchers_of(known[0]):
            return None
        fields = cupti.LAUNCH_CONFIG.unpack_from(MEMORY, config)
        stream, first, count = fields[7:]
        extras = PLAIN
        if first and count:
            attributes = cupti.LAUNCH_ATTRIBUTE.iter_unpack(MEMORY[first : first + count * cupti.LAUNCH_ATTRIBUTE.size])
            extras = extras_of({identifier: value for identifier, *value in attributes})
        return self._announce(request_of(known, fields[:7], table, extra, extras), stream or default, caller)

    def _announce(self, request: Request, stream: int, caller: FrameType | None) -> Started | None:
        if stream and self._records_graph(stream):
            return None
        if (lister := request.function.lister) and request.extras is PLAIN:
            lister(request.shape, stream, request.values, caller)
            return None
        return hub.announce(request, stream, caller)

    def _launch_graph(self, params: int, context: int, default: int, caller: FrameType | None) -> Started | None:
        executable, stream = _TWO_WORDS.unpack_from(MEMORY, params)
        return self._graphs.launched(executable, stream or default, caller)

    def _records_graph(self, stream: int) -> bool:
        state = c_int()
        self._is_capturing(c_void_p(stream), byref(state))
        return bool(state.value)

    # Calls that have succeeded

    def _other_handlers(self) -> dict[int, Callable[[int, int], None]]:
        functions, graphs = self._functions, self._graphs

        def made(table: dict[int, Item], convert: Callable[[int], Item]) -> Callable[[int, int], None]:
            """For a call whose first parameter receives a handle, and whose second is what that is made from."""

            def remember(params: int, context: int) -> None:
                handle, origin = _TWO_WORDS.unpack_from(MEMORY, params)
                table[word(handle)] = convert(origin)

            return remember

        def instantiated(params: int, context: int) -> None:
            executable, graph = _TWO_WORDS.unpack_from(MEMORY, params)
            graphs.made(word(executable), self._nodes.contents(graph, context))

        def enabled(params: int, context: int) -> None:
            executable, node, flag = struct.unpack_from("<QQI", MEMORY, params)
            graphs.enable(executable, node, bool(flag))

        def began_capture(params: int, context: int) -> None:
            self._has_captured = True

        groups: dict[str, Callable[[int, int], None]] = {
            " ".join(call.name for call in Call if call.name.startswith("cuStreamBeginCapture")): began_capture,
            "cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary cuLibraryLoadData": made(
                functions.code, process.loaded_at
            ),
            "cuModuleLoad cuLibraryLoadFromFile": made(functions.code, process.loaded_from),
            "cuLibraryGetModule": made(functions.library_of, int),
            "cuKernelGetFunction": made(functions.kernel_of, int),
            "cuTexObjectCreate": made(functions.handles, lambda _: "texture"),
            "cuSurfObjectCreate": made(functions.handles, lambda _: "surface"),
            "cuModuleUnload cuLibraryUnload": lambda params, _: functions.unload(word(params)),
            "cuCtxDestroy_v2 cuDevicePrimaryCtxReset_v2": lambda *_: functions.forget_contexts(),
            "cuGraphInstantiate cuGraphInstantiate_v2 cuGraphInstantiateWithFlags": instantiated,
            "cuGraphInstantiateWithParams cuGraphInstantiateWithParams_ptsz": instantiated,
            "cuGraphExecDestroy": lambda params, _: graphs.destroyed(word(params)),
            "cuGraphExecUpdate cuGraphExecUpdate_v2": lambda params, context: graphs.updated(
                word(params), self._nodes.contents(word(params + 8), context)
            ),
            "cuGraphNodeSetEnabled": enabled,
            "cuGraphExecKernelNodeSetParams cuGraphExecKernelNodeSetParams_v2": self._node_set(self._nodes.kernel_node),
            "cuGraphExecChildGraphNodeSetParams": self._node_set(
                lambda *child: self._nodes.contents(*child).requests()
            ),
            "cuGraphExecNodeSetParams": self._node_set(self._nodes.any_node),
        }
        return {int(Call[name]): handler for names, handler in groups.items() for name in names.split()}

    def _node_set(self, read: Callable[[int, int], list[Request]]) -> Callable[[int, int], None]:
        def handler(params: int, context: int) -> None:
            executable, node, description = _THREE_WORDS.unpack_from(MEMORY, params)
            self._graphs.set_node(executable, node, read(description, context))

        return handler
