"""The kernels of executable graphs. They run with no call of their own, so they are read when the graph is made."""

import itertools
from dataclasses import dataclass, field
from types import FrameType

from rawconv.tracing import hub
from rawconv.tracing.function import Request


@dataclass
class Contents:
    nodes: dict[int, list[Request]] = field(default_factory=dict)  # by node: its kernel, or those of a child graph
    owns_memory: bool = False
    is_whole: bool = True

    def requests(self) -> list[Request]:
        return [request for requests in self.nodes.values() for request in requests]


@dataclass
class _Graph:
    number: int
    contents: Contents
    disabled: set[int] = field(default_factory=set)
    running: list[Request] | None = None


class Graphs:
    def __init__(self) -> None:
        self._graphs: dict[int, _Graph] = {}  # by the executable's handle
        self._numbers = itertools.count(1)

    def made(self, executable: int, contents: Contents) -> None:
        self._graphs[executable] = _Graph(next(self._numbers), contents)

    def updated(self, executable: int, contents: Contents) -> None:
        """Nodes go on being named by the graph that the executable was made from."""
        if graph := self._graphs.get(executable):
            graph.contents.nodes = dict(zip(graph.contents.nodes, contents.nodes.values(), strict=False))
            graph.running = None

    def set_node(self, executable: int, node: int, requests: list[Request]) -> None:
        if graph := self._graphs.get(executable):
            graph.contents.nodes[node], graph.running = requests, None

    def enable(self, executable: int, node: int, enabled: bool) -> None:
        if graph := self._graphs.get(executable):
            graph.disabled = graph.disabled - {node} if enabled else graph.disabled | {node}
            graph.running = None

    def destroyed(self, executable: int) -> None:
        self._graphs.pop(executable, None)

    def launched(self, executable: int, stream: int, caller: FrameType | None) -> list[hub.Finish]:
        graph = self._graphs.get(executable)
        if graph is None:
            hub.note("a graph that was made before tracing began was launched, and its kernels are not listed")
            return []
        if graph.running is None:
            if not graph.contents.is_whole:
                hub.note(f"graph {graph.number} has nodes whose kernels cannot be read, such as conditional ones")
            marks = {"graph": graph.number, "owns_memory": graph.contents.owns_memory}
            graph.running = [
                request._replace(extras=request.extras._replace(**marks))  # type: ignore[arg-type]
                for node, requests in graph.contents.nodes.items()
                for request in requests
                if node not in graph.disabled
            ]
        return hub.announce_graph(graph.number, graph.running, stream, caller)
