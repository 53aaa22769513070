"""Every launch of this process on an AMD GPU, through HIP's hook for tracers."""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from threading import get_ident
from types import FrameType

from rawconv import text
from rawconv.abi.signature import Signature
from rawconv.drivers.hip import api, tracer
from rawconv.drivers.hip.backend import HipBackend
from rawconv.drivers.hip.tracer import Call, NodeType
from rawconv.errors import Error, LoadError
from rawconv.objects import reader
from rawconv.objects.image import CodeObject
from rawconv.tracing import hub
from rawconv.tracing.function import PLAIN, Description, Extras, Function, Request
from rawconv.tracing.sources import describing, process
from rawconv.tracing.sources.graphs import Contents, Graphs
from rawconv.tracing.sources.process import MEMORY, ArgumentReader, Loaded, word

_COOPERATIVE = Extras(cooperative=True)
_LOADS: dict[Call, Callable[[int], Loaded]] = {Call.hipModuleLoad: process.loaded_from}
_LOADS |= dict.fromkeys((Call.hipModuleLoadData, Call.hipModuleLoadDataEx), process.loaded_at)
_INSTANTIATES = (Call.hipGraphInstantiate, Call.hipGraphInstantiateWithFlags, Call.hipGraphInstantiateWithParams)
_BY_STUB = {
    Call.hipLaunchKernel: tracer.LAUNCH,
    Call.hipExtLaunchKernel: tracer.LAUNCH,
    Call.hipLaunchCooperativeKernel: tracer.COOPERATIVE_LAUNCH,
}
_IN_THREADS = (Call.hipExtModuleLaunchKernel, Call.hipHccModuleLaunchKernel)
_BY_FUNCTION = (Call.hipModuleLaunchKernel, Call.hipModuleLaunchCooperativeKernel, *_IN_THREADS)
_UNREAD = (Call.hipLaunchKernelExC, Call.hipDrvLaunchKernelEx)


class HipSource:
    """DeviceError if this HIP cannot be traced. It does not start the runtime."""

    def __init__(self) -> None:
        self._api = api.load()
        self._code: dict[int, Loaded] = {}  # by module
        self._named: dict[int, tuple[int, str]] = {}  # by function: its module and its symbol
        self._functions: dict[tuple[int, int], Function] = {}  # by function or stub, and device
        self._backends: dict[int, HipBackend] = {}
        self._graphs = Graphs()
        self._started: dict[int, tuple[Sequence[hub.Finish], int]] = {}  # by thread
        hub.pass_on_interrupts(self._enter, self._leave)
        self._subscription = tracer.Subscription(self._api.library, self._enter, self._leave, frozenset(Call))

    def end(self) -> None:
        self._subscription.end()

    def _enter(self, call: int, data: int) -> None:
        if get_ident() in hub.busy:
            return
        try:
            finishes = self._launching(call, data + tracer.ARGUMENTS, sys._getframe().f_back)
            if finishes is not None:
                self._started[get_ident()] = finishes, self._last_error()
        except Exception:
            hub.report_error()

    def _leave(self, call: int, data: int) -> None:
        """The hook is not told a call's result. After a failure we call nothing that would replace the last error."""
        try:
            if started := self._started.pop(get_ident(), None):
                finishes, before = started
                status = self._last_error()
                failed = status and status != before
                hub.conclude(finishes, self._api.functions["hipGetErrorName"](status).decode() if failed else None)
            else:
                with hub.undisturbed():
                    self._note(call, data + tracer.ARGUMENTS)
        except Exception:
            hub.report_error()

    def _last_error(self) -> int:
        return int(self._api.library.hipPeekAtLastError())

    def _note(self, call: int, arguments: int) -> None:
        result, origin, name = tracer.MADE_FROM.unpack_from(MEMORY, arguments)
        if call == Call.hipModuleUnload:
            self._code.pop(result, None)
            gone = {function for function, (module, _) in self._named.copy().items() if module == result}
            self._named = {function: known for function, known in self._named.items() if function not in gone}
            self._functions = {key: function for key, function in self._functions.items() if key[0] not in gone}
        elif call in _LOADS and result and origin and word(result):
            self._code[word(result)] = _LOADS[Call(call)](origin)
        elif call == Call.hipModuleGetFunction and result and name and word(result):
            self._named.setdefault(word(result), (origin, text.from_c(ctypes.string_at(name))))
        elif call in _INSTANTIATES and result and word(result):
            self._graphs.made(word(result), self._contents(origin))

    def _launching(self, call: int, arguments: int, caller: FrameType | None) -> list[hub.Finish] | None:
        extra = 0
        if call == Call.hipGraphLaunch:
            return self._graphs.launched(word(arguments), word(arguments + 8), caller)
        if call in _BY_STUB:
            handle, *shape, table, shared, stream = _BY_STUB[Call(call)].unpack_from(MEMORY, arguments)
        elif call in _BY_FUNCTION:
            layout = tracer.EXT_MODULE_LAUNCH if call in _IN_THREADS else tracer.MODULE_LAUNCH
            handle, *shape, shared, stream, table, extra = layout.unpack_from(MEMORY, arguments)
        else:
            if call in _UNREAD:
                hub.note(f"launches through {Call(call).name} are not listed")
            return None
        function = self._function(handle, is_stub=call in _BY_STUB)
        if function is None or not hub.watchers_of(function) or (stream and function.backend.capture_id(stream)):
            return None
        if call in _IN_THREADS:
            if any(threads % max(size, 1) for threads, size in zip(shape[:3], shape[3:], strict=True)):
                hub.note(f"{function.short_name} has a partial last block, which is listed and captured as whole")
            shape[:3] = (-(-threads // max(size, 1)) for threads, size in zip(shape[:3], shape[3:], strict=True))
        is_cooperative = call in (Call.hipLaunchCooperativeKernel, Call.hipModuleLaunchCooperativeKernel)
        extras = _COOPERATIVE if is_cooperative else PLAIN
        request = _request(function, (*shape, shared), table, 0 if is_cooperative else extra, extras)
        return hub.announce(request, stream, caller)

    def _function(self, handle: int, *, is_stub: bool) -> Function | None:
        index = self._api.get("hipGetDevice")
        if handle and (handle, index) not in self._functions:
            if index not in self._backends:
                self._backends[index] = HipBackend(self._api, index, only_device=True)  # it is current when we use it
            backend, variable = self._backends[index], None
            module, name = self._named.get(handle) or (0, self._name(handle, is_stub))
            if not name:
                return None
            if is_stub:
                read = functools.partial(_file, process.file_at(handle))
            else:
                read = functools.partial(_module, self._code.get(module), backend.info.target)
                variable = functools.partial(backend.variable, module)
            describe = functools.partial(_describe, name, backend.info.target, read)
            self._functions[handle, index] = Function(name, f"hip:{index}", backend, describe, variable)
        return self._functions.get((handle, index))

    def _name(self, handle: int, is_stub: bool) -> str:
        ask = self._api.library["hipKernelNameRefByPtr" if is_stub else "hipKernelNameRef"]
        ask.restype = c_char_p
        return text.from_c(ask(c_void_p(handle), None))

    def _contents(self, graph: int) -> Contents:
        library, contents, count, kind = self._api.library, Contents(), c_size_t(), c_int()
        library.hipGraphGetNodes(c_void_p(graph), None, byref(count))
        nodes = (c_size_t * count.value)()
        library.hipGraphGetNodes(c_void_p(graph), nodes, byref(count))
        for node in nodes:
            library.hipGraphNodeGetType(c_void_p(node), byref(kind))
            contents.owns_memory |= kind.value == NodeType.MemAlloc
            if kind.value == NodeType.Graph:
                child = c_void_p()
                library.hipGraphChildGraphNodeGetGraph(c_void_p(node), byref(child))
                contents.nodes[node] = self._contents(child.value or 0).requests()
            elif kind.value == NodeType.Kernel:
                description = ctypes.create_string_buffer(2 * tracer.KERNEL_NODE.size)
                library.hipGraphKernelNodeGetParams(c_void_p(node), description)
                fields = tracer.KERNEL_NODE.unpack_from(description)
                (extra, handle), (table, shared) = fields[3:5], fields[8:]
                function = self._function(handle, is_stub=process.file_at(handle) is not None)
                contents.is_whole &= function is not None
                if function:
                    contents.nodes[node] = [
                        _request(function, (*fields[5:8], *fields[:3], shared), table, extra, PLAIN)
                    ]
        return contents


def _request(function: Function, shape: Sequence[int], table: int, extra: int, extras: Extras) -> Request:
    arguments = _reader(function)
    if table:
        return Request(function, shape, arguments.from_pointers(table), extras)
    values, short = arguments.from_buffer(extra, trusts_size=False)
    return Request(function, shape, values, extras if short is None else extras._replace(buffer_size=short))


@functools.lru_cache(maxsize=1024)
def _reader(function: Function) -> ArgumentReader:
    return ArgumentReader([(param.offset or 0, param.size) for param in function.description.signature.explicit])


def _describe(name: str, target: str, read: Callable[[], CodeObject]) -> Description:
    """HIP does not tell a kernel's parameters, so without its code there are none to show."""
    try:
        return describing.from_code(name, target, read())
    except Error as error:
        lack = str(error).partition("\n")[0]
        hub.note(f"the arguments of {name} are not listed: {lack}")
        return Description(Signature(name, ()), None, lack)


def _module(loaded: Loaded | None, target: str) -> CodeObject:
    if loaded is None:
        raise LoadError("its code was loaded before tracing began")
    return describing.read(loaded, target)


@functools.cache
def _file(path: str | None) -> CodeObject:
    """A `<<<>>>` launch names a stub on the host, and the file that has the stub has the code."""
    if path is None:
        raise LoadError("its stub lies in no file")
    return reader.read_file(path, reader.Options(mapped=True))
