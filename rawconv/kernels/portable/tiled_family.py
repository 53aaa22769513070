"""What the families of the tiled kernels (ptx/src/portable/product.h) have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, TypeVar

from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import ProblemError
from rawconv.kernels.arguments import ceil_div
from rawconv.kernels.family import Algorithm, Candidate, Config, Family, Program, Source
from rawconv.kernels.portable import split_sum, targets, tiles
from rawconv.kernels.portable.layouts import CHUNK_BYTES, Fields
from rawconv.kernels.portable.tiles import Tile
from rawconv.problems.base import Problem
from rawconv.runtime.device import Device

P = TypeVar("P", bound=Problem)

_BLOCKS_A_MULTIPROCESSOR = 2
_FEWEST_TURNS = 4  # of a part that is worth its own block
_MOST_SPLITS = 4096


def _turns(problem: Problem) -> int:
    return ceil_div(problem.depth, tiles.tile_depth(problem.math))


class Tiling(NamedTuple):
    """One configuration."""

    tile: Tile
    specialize: int = 0  # the sizes are compiled in
    splits: int = 1  # blocks that share each sum

    @classmethod
    def of(cls, config: Config) -> "Tiling | None":
        tile = next((tile for tile in tiles.TILES if str(tile) == config.get("tile")), None)
        specialize, splits = config.get("specialize", 0), config.get("splits", 1)
        if tile is None or specialize not in (0, 1) or not isinstance(splits, int) or not 1 <= splits <= _MOST_SPLITS:
            return None
        return cls(tile, int(specialize), splits)

    @property
    def config(self) -> Config:
        return self._asdict() | {"tile": str(self.tile)}

    def split(self, problem: Problem) -> Fields:
        """A `Split`."""
        return split_sum.split(problem.output.size, _turns(problem), self.splits)


class TiledFamily(Family[P]):
    """Its configurations are those of `Tiling`."""

    algorithm: Algorithm = "implicit_gemm"
    later_keys: ClassVar[Config] = {"splits": 1}
    nvidia_tiles: tuple[Tile, ...] = (tiles.NARROW,)  # that ship; AMD has the narrow one
    specializes = True
    preparation_us = 0.0
    most_splits_offered = split_sum.PARTS_IN_TURN

    @abstractmethod
    def blocks(self, problem: P, info: DeviceInfo, tile: Tile) -> int:
        """With no split."""

    @abstractmethod
    def loads(self, problem: P, info: DeviceInfo) -> tuple[Fields, Fields]:
        """The `Access` of each operand, if the buffers are aligned."""

    @abstractmethod
    def kernel_sources(self, problem: P, info: DeviceInfo, tiling: Tiling) -> tuple[Source, ...]:
        """All but that of the kernel that adds up parts."""

    @abstractmethod
    def program(self, problem: P, device: Device, tiling: Tiling) -> Program: ...

    def relative_cost(self, problem: P) -> float:
        """Its time over that of the channels-last forward kernel with the same tiles and loads."""
        return 1.0

    def can_split(self, problem: P) -> bool:
        return problem.output.size <= split_sum.MOST_OUTPUTS and not problem.epilogue.output_op

    def _estimates(self, problem: P, info: DeviceInfo, shapes: Sequence[Tile]) -> list[tuple[float, Tiling]]:
        """Of each tile, unsplit and split, best first."""
        loads, estimates = self.loads(problem, info), {}
        for tile in shapes:
            blocks = self.blocks(problem, info, tile)
            for tiling in {Tiling(tile), Tiling(tile, splits=self._worthwhile_splits(problem, info, blocks))}:
                estimates[tiling] = self._estimate_us(problem, info, tiling, blocks, loads)
        return sorted((estimate, tiling) for tiling, estimate in estimates.items())

    def quick(self, problem: P, info: DeviceInfo, like: Config | None = None) -> Sequence[Candidate]:
        if self.refusal(problem, info):
            return []
        shapes = self.nvidia_tiles if targets.target_of(info) == targets.NVIDIA else (tiles.NARROW,)
        if like is not None and (theirs := Tiling.of(like)):
            shapes = (theirs.tile,)
        estimate, tiling = self._estimates(problem, info, shapes)[0]
        return [self._candidate(problem, info, tiling, estimate)]

    def candidates(self, problem: P, info: DeviceInfo) -> Sequence[Candidate]:
        """Those with the sizes compiled in come last: a compilation for each shape is for those who ask, or tune."""
        estimates = self._estimates(problem, info, tiles.TILES)
        found = [self._candidate(problem, info, tiling, estimate) for estimate, tiling in estimates]
        if self.specializes:
            last = found[-1].estimate_us + tiles.LAUNCH_US
            unsplit = (tiling._replace(specialize=1) for _, tiling in estimates if tiling.splits == 1)
            found += [self._candidate(problem, info, tiling, last) for tiling in unsplit]
        return found

    def configured(self, problem: P, info: DeviceInfo, config: Config) -> Candidate | None:
        tiling = Tiling.of(config)
        if tiling is None or tiling.config != config or (tiling.specialize and not self.specializes):
            return None
        blocks = self.blocks(problem, info, tiling.tile)
        if tiling.splits > 1 and not (self.can_split(problem) and blocks * tiling.splits <= targets.most_blocks(info)):
            return None
        estimate = self._estimate_us(problem, info, tiling, blocks, self.loads(problem, info))
        return self._candidate(problem, info, tiling, estimate)

    def build(self, problem: P, device: Device, config: Config) -> Program:
        tiling = Tiling.of(config)
        if tiling is None:
            raise ProblemError(f"{self.name} has no configuration {dict(config)}; its tiles are {tiles.NAMES}")
        return self.program(problem, device, tiling)

    def _worthwhile_splits(self, problem: P, info: DeviceInfo, blocks: int) -> int:
        """Enough to fill the chip."""
        turns = _turns(problem)
        filling = _BLOCKS_A_MULTIPROCESSOR * info.multiprocessors // blocks
        splits = min(filling, turns // _FEWEST_TURNS, self.most_splits_offered)
        return split_sum.evened(turns, splits) if splits > 1 and self.can_split(problem) else 1

    def _estimate_us(
        self, problem: P, info: DeviceInfo, tiling: Tiling, blocks: int, loads: tuple[Fields, Fields]
    ) -> float:
        estimate = tiles.estimate_us(problem, info, tiling.tile, blocks, tiling.splits, *loads)
        estimate = self.preparation_us + estimate * self.relative_cost(problem)
        return estimate + (split_sum.estimate_us(problem.output.size, tiling.splits, info) if tiling.splits > 1 else 0)

    def _candidate(self, problem: P, info: DeviceInfo, tiling: Tiling, estimate_us: float) -> Candidate:
        needed = self.kernel_sources(problem, info, tiling)
        if tiling.splits > 1:
            needed += (split_sum.source_for(targets.target_of(info)),)
        return Candidate(tiling.config, estimate_us, needed, CHUNK_BYTES if tiling.specialize else 1)
