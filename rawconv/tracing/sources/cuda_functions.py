"""Which kernel a CUDA handle means, and which code it came from."""

import functools
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

from rawconv import text
from rawconv.drivers.cuda import api
from rawconv.drivers.cuda.api import LaunchAttributeId
from rawconv.drivers.cuda.backend import CudaBackend
from rawconv.tracing import hub
from rawconv.tracing.function import Extras, Function, Request
from rawconv.tracing.sources import describing
from rawconv.tracing.sources.process import ArgumentReader, Loaded

Known = tuple[Function, ArgumentReader]


class Functions:
    """Handles are used again after an unload, and Triton's specialisations share a name, so the key is the handle."""

    def __init__(self, driver: api.Driver) -> None:
        self.known: dict[tuple[int, int], Known] = {}  # by handle and context
        self.code: dict[int, Loaded] = {}  # by module or library
        self.library_of: dict[int, int] = {}  # by module
        self.kernel_of: dict[int, int] = {}  # by function
        self.handles: dict[int, str] = {}
        self._driver = driver
        self._owners: dict[tuple[int, int], tuple[int, int]] = {}  # each known handle's module and library
        self._backends: dict[int, CudaBackend] = {}  # by context

    def find(self, handle: int, context: int) -> Known | None:
        """None for what is no kernel, which the driver is about to refuse."""
        key = handle, context
        if key not in self.known and handle and context:
            with hub.undisturbed():
                self._learn(key)
        return self.known.get(key)

    def backend(self, context: int) -> CudaBackend:
        if context not in self._backends:
            index = self._driver.get(c_int, "cuCtxGetDevice")
            self._backends[context] = CudaBackend(self._driver, index, context)
        return self._backends[context]

    def unload(self, owner: int) -> None:
        self.code.pop(owner, None)
        for key in [key for key, owners in self._owners.copy().items() if owner in owners]:
            self._forget(key)
        for module in [module for module, library in self.library_of.copy().items() if library == owner]:
            del self.library_of[module]

    def forget_contexts(self) -> None:
        for key in self.known.copy():
            self._forget(key)
        self._backends.clear()

    def _forget(self, key: tuple[int, int]) -> None:
        self.known.pop(key, None)
        self._owners.pop(key, None)
        self.kernel_of.pop(key[0], None)

    def _learn(self, key: tuple[int, int]) -> None:
        """The runtime launches by CUkernel, which stands for a CUfunction in each context."""
        (handle, context), name = key, c_char_p()
        function, kernel = handle, self.kernel_of.get(handle, 0)
        if self._driver.status("cuFuncGetName", byref(name), handle):
            function, kernel = self._ask("cuKernelGetFunction", handle), handle
            if not function or self._driver.status("cuFuncGetName", byref(name), function):
                return
        module = self._ask("cuFuncGetModule", function)
        library = self._ask("cuKernelGetLibrary", kernel) if kernel else self.library_of.get(module, 0)
        backend, symbol, layout = self.backend(context), text.from_c(name.value), self._layout(function)
        loaded = self.code.get(library) or self.code.get(module)
        describe = functools.partial(describing.describe, symbol, backend.info.target, loaded, layout)
        variable = functools.partial(backend.variable, module)
        found = Function(symbol, f"cuda:{backend.info.index}", backend, describe, variable)
        found.handles = self.handles
        self._owners[key] = module, library
        self.known[key] = found, ArgumentReader(layout)

    def _ask(self, question: str, handle: int) -> int:
        answer = c_void_p()
        if not hasattr(self._driver.library, question) or self._driver.status(question, byref(answer), handle):
            return 0
        return answer.value or 0

    def _layout(self, function: int) -> list[tuple[int, int]]:
        layout: list[tuple[int, int]] = []
        offset, size = c_size_t(), c_size_t()
        while not self._driver.status("cuFuncGetParamInfo", function, len(layout), byref(offset), byref(size)):
            layout.append((offset.value, size.value))
        return layout


def extras_of(attributes: dict[int, list[int]]) -> Extras:
    x, y, z = attributes.get(LaunchAttributeId.CLUSTER_DIMENSION, (0, 0, 0))
    cooperative = attributes.get(LaunchAttributeId.COOPERATIVE, (0,))[0]
    overlap = attributes.get(LaunchAttributeId.PROGRAMMATIC_STREAM_SERIALIZATION, (0,))[0]
    return Extras((x, y, z) if x * y * z > 1 else None, bool(cooperative), bool(overlap))


def request_of(
    known: Known, shape: Sequence[int], table: int, extra: int, extras: Extras, from_caller: bool = True
) -> Request:
    function, reader = known
    if table:
        if hub.checking and from_caller:
            extras = extras._replace(following=reader.following(table))
        return Request(function, shape, reader.from_pointers(table), extras)
    values, short = reader.from_buffer(extra, trusts_size=True)
    return Request(function, shape, values, extras if short is None else extras._replace(buffer_size=short))
