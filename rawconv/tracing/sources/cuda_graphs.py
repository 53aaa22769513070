"""The kernels of a CUDA graph, from its nodes."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

from rawconv.drivers.cuda import api, cupti
from rawconv.drivers.cuda.api import LaunchAttributeId, NodeType
from rawconv.tracing import hub
from rawconv.tracing.function import PLAIN, Extras, Request
from rawconv.tracing.sources.cuda_functions import Functions, extras_of, request_of
from rawconv.tracing.sources.graphs import Contents
from rawconv.tracing.sources.process import MEMORY, word


class NodeReader:
    def __init__(self, driver: api.Driver, functions: Functions) -> None:
        self._driver, self._functions = driver, functions

    def any_node(self, description: int, context: int) -> list[Request]:
        kind, inner = c_int.from_address(description).value, description + cupti.NODE_PARAMS_UNION
        if kind == NodeType.GRAPH:
            return self.contents(word(inner), context).requests()
        return self.kernel_node(inner, context) if kind == NodeType.KERNEL else []

    def kernel_node(self, description: int, context: int, extras: Extras = PLAIN) -> list[Request]:
        function, *shape, table, extra, kernel = cupti.KERNEL_NODE.unpack_from(MEMORY, description)
        known = self._functions.find(function or kernel, context)
        if known is None:
            hub.note("a graph has a kernel that the driver does not describe")
            return []
        hub.watchers_of(known[0])  # its code may be unloaded before the graph runs
        return [request_of(known, shape, table, extra, extras, from_caller=False)]

    def contents(self, graph: int, context: int) -> Contents:
        driver, contents, count, kind = self._driver, Contents(), c_size_t(), c_int()
        driver.call("cuGraphGetNodes", graph, None, byref(count))
        nodes = (c_void_p * count.value)()
        if count.value:
            driver.call("cuGraphGetNodes", graph, nodes, byref(count))
        for node in filter(None, nodes):
            driver.call("cuGraphNodeGetType", node, byref(kind))
            contents.nodes[node] = []
            if kind.value == NodeType.KERNEL:
                description = ctypes.create_string_buffer(2 * cupti.KERNEL_NODE.size)
                driver.call("cuGraphKernelNodeGetParams_v2", node, description)
                contents.nodes[node] = self.kernel_node(ctypes.addressof(description), context, self._options(node))
            elif kind.value == NodeType.GRAPH:
                child = c_void_p()
                driver.call("cuGraphChildGraphNodeGetGraph", node, byref(child))
                inner = self.contents(child.value or 0, context)
                contents.nodes[node] = inner.requests()
                contents.is_whole &= inner.is_whole
            contents.owns_memory |= kind.value == NodeType.MEM_ALLOC
            contents.is_whole &= kind.value != NodeType.CONDITIONAL
        return contents

    def _options(self, node: int) -> Extras:
        found = {}
        for identifier in (LaunchAttributeId.CLUSTER_DIMENSION, LaunchAttributeId.COOPERATIVE):
            value = (c_uint * 16)()
            if not self._driver.status("cuGraphKernelNodeGetAttribute", node, identifier, value):
                found[int(identifier)] = value[:3]
        return extras_of(found)
