"""What the direct families share: each lays a problem out in several ways, and the cost model ranks them."""

import hashlib
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import ProblemError
from rawconv.kernels import arguments, overlap, sources
from rawconv.kernels.direct.cost import Work, estimate_us
from rawconv.kernels.direct.order import BY_KERNEL
from rawconv.kernels.direct.shape import Shape, sample_bytes, shape_of
from rawconv.kernels.family import Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.numerics.order import Order
from rawconv.numerics.types import TYPES
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device

CHUNK = 16  # bytes in the widest access, and so the tensors' alignment
SHIPPED_TYPES = ("fp16", "bf16")
_OLDEST_SM = 80
_OFFSET_LIMIT = 2**30  # half of what offsets hold, since tiles overhang the tensors
_OFFERED = 10  # candidates that need a compiler; a few that do not are offered besides
_OFFERED_PREBUILT = 3
_COMPILED_ACTIVATIONS = {"silu": "kSilu", "gelu": "kGelu"}


class By(int):
    """A tiling's field that the kernel divides by."""


Tiling = Mapping[str, Any]  # ints, and the tilings of nested structs


class Variant(NamedTuple):
    """What is compiled into a kernel, sizes aside."""

    file: str
    tag: str  # spells `defines` out, for the object's name
    defines: tuple[tuple[str, int | str], ...]

    @lru_cache(maxsize=1024)  # noqa: B019
    def source(self, dtype: str, out_dtype: str, activation: str | None = None, ties_away: bool = False) -> Source:
        """`dtype` may be "tf32"."""
        compiled_activation = _COMPILED_ACTIVATIONS.get(activation or "")
        words = ["direct", *self.file.split("/"), dtype]
        words += [f"to_{out_dtype}"] * (TYPES[dtype].c != TYPES[out_dtype].c)
        words += [str(activation)] * bool(compiled_activation) + ["away"] * ties_away + [self.tag]
        defines = (
            ("IN_TYPE", TYPES[dtype].c),
            ("OUT_TYPE", TYPES[out_dtype].c),
            ("SPLIT_FP32", int(dtype == "fp32")),
            ("ACTIVATION", compiled_activation or "kIdentity"),
            ("TIES_AWAY", int(ties_away)),
        )
        return Source("_".join(words), f"direct/{self.file}.cu", f"sm_{_OLDEST_SM}", defines + self.defines)


class Layout(NamedTuple):
    """One way to run a problem, in full."""

    config: Config
    variant: Variant
    shape: Shape
    tiling: Tiling
    extent: int  # in tiles or images: the one size that is never compiled in
    grid: tuple[int, int]
    threads: int
    shared: int
    work: Work
    is_flipped: bool = False


class DirectFamily(Family[ConvProblem]):
    algorithm = "direct"
    problem_type = ConvProblem
    tiling_struct: ClassVar[str]
    headers: ClassVar[tuple[str, ...]] = ("common/arguments.h", "direct/arguments.h")
    tensors: ClassVar[str] = "const void* x, const void* w, void* y"
    # What `quick` last offered, since `build` usually comes next and would work it out again.
    _latest: tuple[ConvProblem | None, DeviceInfo | None, list[Layout]] = (None, None, [])

    @abstractmethod
    def shape_refusal(self, problem: ConvProblem, shape: Shape) -> str | None:
        """Why the design does not suit the problem."""

    @abstractmethod
    def layouts(self, problem: ConvProblem, shape: Shape, info: DeviceInfo) -> Iterator[Layout]:
        """Every way to run it, whether or not the device has room."""

    def layouts_like(
        self, problem: ConvProblem, shape: Shape, info: DeviceInfo, like: Config | None
    ) -> Iterator[Layout]:
        """At least those that run the kernel of `like`, or with None those that may ship. The fewer, the quicker."""
        return self.layouts(problem, shape, info)

    def flipped(self, layout: Layout) -> Layout | None:
        """The same with a kernel that heeds `Shape.flipped`, if there is one."""
        return None

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if reason := self.design_refusal(problem, info):
            return reason
        if not any(fits(layout, info) for layout in self.layouts(problem, shape_of(problem), info)):
            return "no tile of it fits the device"
        return None

    def design_refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if sources.sm_number(info) < _OLDEST_SM:
            return f"it needs an NVIDIA GPU of sm_{_OLDEST_SM} or later"
        if problem.has_ops or problem.vector > 1 or problem.filter_layout:
            return "it takes no C expressions, vectorised channels or crsk filters"
        if sample_bytes(problem) >= _OFFSET_LIMIT:
            return "a sample or the weights take 1 GiB or more"
        if problem.n * problem.groups >= _OFFSET_LIMIT:
            return "it has 2^30 samples and groups or more"
        return self.shape_refusal(problem, shape_of(problem))

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        room = {True: _OFFERED_PREBUILT, False: _OFFERED}
        offered = [self._offer(problem, layout, info) for layout in self.fitting(problem, info)]
        candidates = []
        for estimate, layout, ships in sorted(offered, key=lambda offer: offer[0]):
            if room[ships]:
                room[ships] -= 1
                candidates.append(self.candidate(problem, layout, info, estimate))
        return candidates

    def quick(self, problem: ConvProblem, info: DeviceInfo, like: Config | None = None) -> Sequence[Candidate]:
        if self.design_refusal(problem, info):
            return []
        specialize = like.get("specialize", 0) if like else 0
        found = [
            (estimate_us(layout.work, info, False, bool(specialize)), layout)
            for layout in self.layouts_like(problem, shape_of(problem), info, like)
            if layout.config.get("specialize", 0) == specialize and fits(layout, info)
        ]
        best = [layout for _, layout in sorted(found, key=lambda pair: pair[0])[:_OFFERED_PREBUILT]]
        self._latest = (problem, info, best)
        return [self.candidate(problem, layout, info, self._offer(problem, layout, info)[0]) for layout in best]

    def configured(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Candidate | None:
        layout = self.layout_of(problem, info, config)
        return self.candidate(problem, layout, info, self._offer(problem, layout, info)[0]) if layout else None

    def layout_of(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Layout | None:
        *asked, offered = self._latest
        at_hand = offered if asked == [problem, info] else []
        layouts = itertools.chain(at_hand, self.layouts_like(problem, shape_of(problem), info, config))
        return next((layout for layout in layouts if layout.config == config and fits(layout, info)), None)

    def candidate(self, problem: ConvProblem, layout: Layout, info: DeviceInfo, estimate: float) -> Candidate:
        source, flipped = self.source_of(problem, layout, info), self.flipped(layout)
        flipping = () if flipped is None else (source if flipped is layout else self.source_of(problem, flipped, info),)
        return Candidate(layout.config, estimate, (source,), CHUNK, flipping)

    def _offer(self, problem: ConvProblem, layout: Layout, info: DeviceInfo) -> tuple[float, Layout, bool]:
        """With its estimate, and whether it ships."""
        specialized = bool(layout.config.get("specialize"))
        ships = not specialized and sources.is_prebuilt(self.source_of(problem, layout, info))
        early = sources.sm_number(info) >= overlap.OLDEST_SM
        return estimate_us(layout.work, info, early, specialized), layout, ships

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        return self.program(problem, device, self._required(problem, device.info, config))

    def build_flipped(self, problem: ConvProblem, device: Device, config: Config) -> Program | None:
        layout = self.flipped(self._required(problem, device.info, config))
        return layout and self.program(problem, device, layout._replace(is_flipped=True))

    def _required(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Layout:
        wanted = {name: value for name, value in config.items() if name != "family"}
        layout = self.layout_of(problem, info, wanted)
        if layout is None:
            raise ProblemError(f"{self.name} has no configuration {wanted} for {problem.label}")
        return layout

    def order(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Order | None:
        layout = self.layout_of(problem, info, config)
        if layout is None or layout.variant.file not in BY_KERNEL:
            return None
        return BY_KERNEL[layout.variant.file](problem, {**dict(layout.variant.defines), **layout.tiling})

    def program(self, problem: ConvProblem, device: Device, layout: Layout) -> Program:
        source = self.source_of(problem, layout, device.info)
        parameters = f"{self.tensors}, Epilogue epilogue, unsigned count, Shape shape, {self.tiling_struct} tiling"
        kernel = sources.load(device, source, sources.declarations(*self.headers) + parameters)
        launcher = kernel.launcher(layout.grid, layout.threads, layout.shared, overlap=overlap.is_twin(source))
        tiling = tiling_fields(layout.tiling)

        def bind(buffers: Buffers) -> Sequence[Step]:
            tensors = map(arguments.pointer, (buffers.x, buffers.w, buffers.y))
            sizes = (layout.extent, layout.shape.fields(int(layout.is_flipped)), tiling)
            return [Step(launcher, (*tensors, arguments.epilogue(problem, buffers), *sizes))]

        return Program(source.name, bind)

    def source_of(self, problem: ConvProblem, layout: Layout, info: DeviceInfo) -> Source:
        ties_away = problem.rounding == "away" and problem.out_dtype.startswith("int")
        source = layout.variant.source(problem.math, problem.out_dtype, problem.activation, ties_away)
        if layout.config.get("specialize"):
            source = _specialized(source, problem, layout)
        return overlap.twin(source, sources.sm_number(info))

    def fitting(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Layout]:
        return [layout for layout in self.layouts(problem, shape_of(problem), info) if fits(layout, info)]


def fits(layout: Layout, info: DeviceInfo) -> bool:
    in_grid = all(blocks <= most for blocks, most in zip(layout.grid, info.max_grid, strict=False))
    return in_grid and layout.shared <= info.max_shared and layout.extent < _OFFSET_LIMIT


def specializations(ships: bool) -> tuple[int, ...]:
    """Sizes at run time are slower, so only the kernels that ship have them, in the types that do not ship too."""
    return (0, 1) if ships else (1,)


def tiling_fields(tiling: Tiling) -> dict[str, Any]:
    def field(value: Any) -> Any:
        if isinstance(value, By):
            return arguments.divisor(int(value))
        return value if isinstance(value, int) else tiling_fields(value)

    return {name: field(value) for name, value in tiling.items()}


def _specialized(source: Source, problem: ConvProblem, layout: Layout) -> Source:
    epilogue = arguments.epilogue(problem, Buffers(0, 0, 0))
    fixed = {f"epilogue.{name}": epilogue[name] for name in ("plain", "activation")}
    fixed |= {f"shape.{name}": value for name, value in layout.shape._asdict().items()}
    for name, value in tiling_fields(layout.tiling).items():
        if isinstance(value, dict):
            fixed |= {f"tiling.{name}.{part}": f"{number}u" for part, number in value.items()}
        else:
            fixed[f"tiling.{name}"] = value
    prelude = "#define FIX_SIZES " + " ".join(f"{name} = {value};" for name, value in fixed.items())
    digest = hashlib.sha256(prelude.encode()).hexdigest()[:8]
    return replace(source, name=f"{source.name}_{digest}", prelude=prelude)
