"""What the patch and halo families do alike: each is a team of warpgroups over a schedule of its own kind."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import ProblemError
from rawconv.kernels import sources
from rawconv.kernels.family import Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.kernels.hopper import common, cost, directions, order, shipped
from rawconv.kernels.hopper.common import Format
from rawconv.kernels.hopper.operands import Operands
from rawconv.kernels.hopper.team import Team, Tiling, can_run, planar_input, teams
from rawconv.numerics.order import Order
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device
from rawconv.runtime.tensor_maps import tensor_map


class Launchable(Protocol):
    @property
    def grid(self) -> int: ...

    @property
    def shared_bytes(self) -> int: ...

    @property
    def run_words(self) -> int: ...

    @property
    def batches(self) -> int: ...


Schedule = TypeVar("Schedule", bound=Launchable)


class TeamFamily(Family[ConvProblem], Generic[Schedule]):
    """`deep` is always the problem as `deepened` restates it."""

    algorithm = "implicit_gemm"
    problem_type = ConvProblem
    takes_residual = True
    directions = directions.DIRECTIONS
    later_keys: ClassVar[Config] = {"transposed": 0}
    shape_struct: ClassVar[str]
    shipped_tilings: ClassVar[shipped.Table[Tiling]]

    @abstractmethod
    def limit(self, problem: ConvProblem) -> str | None:
        """What its kernel cannot do, of a forward convolution."""

    @abstractmethod
    def deepened(self, problem: ConvProblem) -> ConvProblem:
        """The problem in three dimensions."""

    @abstractmethod
    def tilings(
        self, deep: ConvProblem, team: Team, info: DeviceInfo, only: Tiling | None = None
    ) -> Iterator[tuple[Tiling, Schedule]]:
        """Those worth estimating; with `only`, those that run its kernel."""

    @abstractmethod
    def schedule(self, deep: ConvProblem, tiling: Tiling, info: DeviceInfo) -> Schedule | None:
        """None if the tiling cannot run the problem."""

    @abstractmethod
    def source(self, tiling: Tiling, numbers: Format) -> Source: ...

    @abstractmethod
    def work(self, deep: ConvProblem, tiling: Tiling, schedule: Schedule) -> cost.Work: ...

    @abstractmethod
    def shape(self, deep: ConvProblem, tiling: Tiling, schedule: Schedule) -> dict[str, Any]:
        """The kernel's `shape_struct`, but for its planar input and `transposed`."""

    @abstractmethod
    def input_view(self, deep: ConvProblem, schedule: Schedule) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape that TMA sees the input's pixels in, and that of its box."""

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        forward = directions.forward(problem)
        if reason := common.refusal(problem, info) or (self.limit(forward) if forward else directions.STRIDED):
            return reason
        assert forward is not None
        deepened = ((self.deepened(team.operands(forward).problem), team) for team in teams(forward))
        if not any(next(self.tilings(deep, team, info), None) for deep, team in deepened):
            return "a tile's input and weights do not fit in shared memory"
        return None

    def _candidate(self, operands: Operands, deep: ConvProblem, tiling: Tiling, schedule: Schedule) -> Candidate | None:
        if (numbers := operands.numbers(tiling.store_bytes, tiling.tile_k)) is None:
            return None
        if deep.residual and tiling.blocks * tiling.tile_k // 2 > common.MOST_SUMS_WITH_RESIDUAL:
            return None
        work = self.work(deep, tiling, schedule)
        return cost.candidate(
            tiling._asdict(), _source(self, tiling._replace(columns=0, transposed=0), numbers), operands, numbers, work
        )

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        found = []
        for team in teams(directions.forward(problem) or problem):
            ways = {each: _operands(problem, each, team) for each in directions.transpositions(problem)}
            assert ways[0] is not None
            deep = self.deepened(ways[0].problem)
            for tiling, schedule in self.tilings(deep, team, info):
                for transposed, operands in ways.items():
                    if operands:
                        found.append(self._candidate(operands, deep, tiling._replace(transposed=transposed), schedule))
        return cost.best_first(filter(None, found))

    def quick(self, problem: ConvProblem, info: DeviceInfo, like: Config | None = None) -> Sequence[Candidate]:
        forward = directions.forward(problem)
        if forward is None or self.limit(forward) or common.refusal(problem, info):
            return []
        kernels = [common.tiling_from(Tiling, like)] if like else shipped.for_problem(self.shipped_tilings, problem)
        widths, possible, found = common.tile_widths(forward.k, forward), set(teams(forward)), []
        for kernel in kernels:
            if kernel.tile_k not in widths or (team := kernel.team) not in possible:
                continue
            if kernel.row in team.rows(forward):
                operands = _operands(problem, 1, team) or _operands(problem, 0, team)
                assert operands is not None
                deep = self.deepened(operands.problem)
                works = {each: self.work(deep, *each) for each in self.tilings(deep, team, info, kernel)}
                if works:
                    columns = min(works, key=lambda each: works[each].rough_cost)[0].columns
                    found += [
                        self._candidate(operands, deep, tiling._replace(transposed=int(operands.transposed)), schedule)
                        for tiling, schedule in works
                        if tiling.columns == columns
                    ]
        return list(filter(None, found))

    def _scheduled(
        self, problem: ConvProblem, tiling: Tiling, info: DeviceInfo
    ) -> tuple[Operands, ConvProblem, Tiling, Schedule] | None:
        operands = _operands(problem, tiling.transposed, tiling.team)
        if operands is None:
            return None
        deep = self.deepened(operands.problem)
        schedule = self.schedule(deep, tiling, info)
        return (operands, deep, tiling, schedule) if schedule else None

    def configured(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Candidate | None:
        forward = directions.forward(problem) or problem
        tiling = common.tiling_of(Tiling, config, forward)
        if tiling is None or not can_run(forward, tiling.team, tiling.row, tiling.shared_kib, info):
            return None
        found = self._scheduled(problem, tiling, info)
        return self._candidate(*found) if found else None

    def order(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Order:
        forward = directions.forward(problem) or problem
        return directions.order(
            problem, order.by_patches(forward, int(config["row"]), transposes=bool(config["loads"]))
        )

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        tiling = common.tiling_from(Tiling, config)
        found = self._scheduled(problem, tiling, device.info)
        numbers = found[0].numbers(tiling.store_bytes, tiling.tile_k) if found else None
        if found is None or numbers is None:
            raise ProblemError(f"{self.name} cannot run {problem.label} with {dict(config)}: the patch does not fit")
        operands, deep, _, schedule = found
        source = self.source(tiling, numbers)
        parameters = f"CUtensorMap x, CUtensorMap w, {self.shape_struct} shape, Output output"
        kernel = sources.load(device, source, common.prototype(parameters))
        launcher = kernel.launcher(schedule.grid, tiling.team.threads, schedule.shared_bytes, overlap=True)
        repacker = operands.launcher(device)
        shape = self.shape(deep, tiling, schedule) | {"transposed": tiling.transposed}
        pixels, box = self.input_view(deep, schedule)

        def bind(buffers: Buffers) -> Sequence[Step]:
            buffers = operands.as_forward(buffers)
            x = w = operands.weight_map(device, buffers, tiling.tile_k, tiling.row)
            if not tiling.loads:  # else the kernel leaves its first map unused
                images = operands.input_array(device, buffers, *pixels)
                x = tensor_map(
                    images, (*box, tiling.row // deep.itemsize), swizzle=tiling.row, tf32=deep.math == "tf32"
                )
            planar = planar_input(
                buffers.x, deep.n, deep.c, deep.size, deep.itemsize, schedule.run_words, schedule.batches
            )
            main = Step(launcher, (x, w, shape | {"planar": planar}, common.output(deep, buffers)))
            return [*operands.steps(repacker, buffers), main]

        return Program(source.name, bind, operands.workspace_size)

    def prebuilt(self) -> Sequence[Source]:
        return [self.source(tiling, numbers) for numbers, tiling in shipped.rows(self.shipped_tilings)]


@lru_cache(maxsize=64)  # both families ask, for each kernel
def _operands(problem: ConvProblem, transposed: int, team: Team) -> Operands | None:
    return directions.operands(problem, transposed, team.operands)


@lru_cache(maxsize=1024)
def _source(family: TeamFamily[Any], tiling: Tiling, numbers: Format) -> Source:
    return family.source(tiling, numbers)
