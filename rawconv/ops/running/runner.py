"""Queueing an executable's launches, with the scratch memory that they need."""

from rawconv.kernels.family import Buffers
from rawconv.ops.executable import Executable, address_check
from rawconv.ops.running import scratch
from rawconv.ops.running.binding import Addresses, Bindings
from rawconv.ops.running.frameworks import Framework
from rawconv.ops.running.scratch import Scratch


class Runner:
    """Serves every thread and stream, unless it is given scratch memory of its `own`."""

    def __init__(self, executable: Executable, own: Scratch | None = None) -> None:
        self.executable, self.device, self._own = executable, executable.device, own
        problem, program = executable.problem, executable.program
        self._workspace_size, self._counters_size = program.workspace_size, program.counters_size
        self._alignment = executable.choice.candidate.alignment
        self._substitutes: dict[Executable, Runner] = {}
        count = len(problem.operands)
        self._last_aligned = count - 1 if problem.operands[-1].name == "residual" else 2  # a bias may lie anywhere

        def buffers(addresses: Addresses) -> Buffers:
            more = dict(zip(("workspace", "counters"), addresses[count:], strict=False))
            return Buffers.of(problem, addresses[:count])._replace(**more)

        self._check = address_check(problem)
        self._bindings = Bindings(lambda addresses: program.bind(buffers(addresses)), self._check)

    def run(self, addresses: Addresses, stream: int, framework: Framework) -> list[object] | None:
        """Launch on the problem's operands. While a graph is captured, this returns the list that it keeps alive."""
        misaligned = (addresses[0] | addresses[1] | addresses[2] | addresses[self._last_aligned]) % self._alignment
        if misaligned and (substitute := self._substitute(addresses)) is not None:
            return substitute.run(addresses, stream, framework)
        graph = None
        if stream and (framework.may_be_capturing(self.device) or self.device.captures):
            graph = scratch.of_graph(self.device, stream)
        if self._workspace_size or self._counters_size:
            _held, workspace, counters = self._scratch(stream, framework, graph)
            addresses += (workspace, counters)
        self._bindings.run(addresses, stream)
        if graph is None or graph.kept is None:
            return None
        graph.kept.append(self)
        return graph.kept

    def _scratch(self, stream: int, framework: Framework, graph: Scratch | None) -> tuple[object, int, int]:
        """What holds the workspace until the launches are queued, its address, and that of the counters."""
        device, size, owner = self.device, self._workspace_size, graph or self._own
        held, workspace, counters = None, 0, 0
        if size:
            if owner is None or (self._own is None and framework.pool_knows_graph(device, stream)):
                held, workspace = framework.workspace(size, device)
            workspace = workspace or (owner or scratch.of_thread(device, stream, size)).workspace_address(size)
        if self._counters_size:
            counters = (owner or scratch.of_thread(device, stream)).counters_address(self._counters_size, stream)
        return held, workspace, counters

    def _substitute(self, addresses: Addresses) -> "Runner | None":
        self._check(addresses)
        executable = self.executable.for_buffers(Buffers.of(self.executable.problem, addresses))
        if executable is self.executable:
            return None
        if executable not in self._substitutes:
            self._substitutes[executable] = Runner(executable, self._own)
        return self._substitutes[executable]
