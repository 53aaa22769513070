"""What the direct families share: each lays a problem out in several ways, and the cost model ranks them."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import ProblemError
from rawconv.ops import arguments, sources
from rawconv.ops.direct.cost import Work, estimate_us
from rawconv.ops.direct.shape import Shape, sample_bytes, shape_of
from rawconv.ops.family import Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device

CHUNK = 16  # bytes in the widest access, and so the tensors' alignment
_OLDEST_SM = 80
_OFFSET_LIMIT = 2**30  # half of what offsets hold, since tiles overhang the tensors
_OFFERED = 10  # candidates that need a compiler; a few that do not are offered besides
_OFFERED_PREBUILT = 3
_COMPILED_ACTIVATIONS = {"silu": "kSilu", "gelu": "kGelu"}


class By(int):
    """A tiling's field that the kernel divides by."""


Tiling = Mapping[str, int]


@dataclass(frozen=True)
class Variant:
    """What is compiled into a kernel, sizes aside."""

    file: str
    tag: str  # spells `defines` out, for the object's name
    defines: tuple[tuple[str, int | str], ...]

    def source(self, dtype: str, out_dtype: str, activation: str | None = None, ties_away: bool = False) -> Source:
        """`dtype` may be "tf32"."""
        compiled_activation = _COMPILED_ACTIVATIONS.get(activation or "")
        words = ["direct", self.file, dtype]
        words += [f"to_{out_dtype}"] * (arguments.C_TYPES[dtype] != arguments.C_TYPES[out_dtype])
        words += [str(activation)] * bool(compiled_activation) + ["away"] * ties_away + [self.tag]
        defines = (
            ("IN_TYPE", arguments.C_TYPES[dtype]),
            ("OUT_TYPE", arguments.C_TYPES[out_dtype]),
            ("SPLIT_FP32", int(dtype == "fp32")),
            ("ACTIVATION", compiled_activation or "kIdentity"),
            ("TIES_AWAY", int(ties_away)),
        )
        return Source("_".join(words), f"direct/{self.file}.cu", f"sm_{_OLDEST_SM}", defines + self.defines)


@dataclass(frozen=True)
class Layout:
    """One way to run a problem, in full."""

    config: Config
    variant: Variant
    tiling: Tiling
    count: int  # of tiles or images: the one size that is never compiled in
    grid: tuple[int, int]
    threads: int
    shared: int
    work: Work


class DirectFamily(Family[ConvProblem]):
    algorithm = "direct"
    problem_type = ConvProblem
    tiling_struct: ClassVar[str]

    @abstractmethod
    def shape_refusal(self, problem: ConvProblem, shape: Shape) -> str | None:
        """Why the design does not suit the problem."""

    @abstractmethod
    def layouts(self, problem: ConvProblem, shape: Shape, info: DeviceInfo) -> Iterator[Layout]:
        """Every way to run it, whether or not the device has room."""

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if sources.sm_number(info) < _OLDEST_SM:
            return f"it needs an NVIDIA GPU of sm_{_OLDEST_SM} or later"
        if problem.has_ops or problem.vector > 1 or problem.filter_layout:
            return "it takes no C expressions, vectorised channels or crsk filters"
        if sample_bytes(problem) >= _OFFSET_LIMIT:
            return "a sample or the weights take 1 GiB or more"
        if reason := self.shape_refusal(problem, shape_of(problem)):
            return reason
        if next(self.fitting(problem, info), None) is None:
            return "no tile of it fits the device"
        return None

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        shape, shipped = shape_of(problem), set(self.prebuilt())
        room = {True: _OFFERED_PREBUILT, False: _OFFERED}
        offered = []
        for layout in sorted(self.fitting(problem, info), key=lambda layout: estimate_us(layout.work, info)):
            ships = not layout.config["specialize"] and _general_source(problem, layout) in shipped
            if room[ships]:
                room[ships] -= 1
                source = source_of(problem, shape, layout)
                offered.append(Candidate(layout.config, estimate_us(layout.work, info), (source,), CHUNK))
        return offered

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        wanted = {name: value for name, value in config.items() if name != "family"}
        layout = next((layout for layout in self.fitting(problem, device.info) if layout.config == wanted), None)
        if layout is None:
            raise ProblemError(f"{self.name} has no configuration {wanted} for {problem.label}")
        return self.program(problem, device, layout)

    def program(self, problem: ConvProblem, device: Device, layout: Layout) -> Program:
        shape = shape_of(problem)
        source = source_of(problem, shape, layout)
        prototype = (
            sources.declarations("common/arguments.h", "direct/arguments.h")
            + "const void* x, const void* w, void* y, Epilogue epilogue, unsigned count, Shape shape, "
            + f"{self.tiling_struct} tiling"
        )
        launcher = sources.load(device, source, prototype).launcher(layout.grid, layout.threads, layout.shared)
        sizes = (layout.count, shape._asdict(), _tiling_fields(layout.tiling))

        def bind(buffers: Buffers) -> Sequence[Step]:
            tensors = map(arguments.pointer, (buffers.x, buffers.w, buffers.y))
            return [Step(launcher, (*tensors, arguments.epilogue(problem, buffers), *sizes))]

        return Program(source.name, bind)

    def fitting(self, problem: ConvProblem, info: DeviceInfo) -> Iterator[Layout]:
        for layout in self.layouts(problem, shape_of(problem), info):
            fits_grid = all(blocks <= most for blocks, most in zip(layout.grid, info.max_grid, strict=False))
            if fits_grid and layout.shared <= info.max_shared and layout.count < _OFFSET_LIMIT:
                yield layout


def round_up(number: int, to: int) -> int:
    return arguments.ceil_div(number, to) * to


def _tiling_fields(tiling: Tiling) -> dict[str, int | dict[str, int]]:
    return {name: arguments.divisor(int(value)) if isinstance(value, By) else value for name, value in tiling.items()}


def _general_source(problem: ConvProblem, layout: Layout) -> Source:
    ties_away = problem.rounding == "away" and problem.out_dtype.startswith("int")
    return layout.variant.source(problem.math, problem.out_dtype, problem.activation, ties_away)


def source_of(problem: ConvProblem, shape: Shape, layout: Layout) -> Source:
    source = _general_source(problem, layout)
    if not layout.config["specialize"]:
        return source
    epilogue = arguments.epilogue(problem, Buffers(0, 0, 0))
    fixed = {f"epilogue.{name}": epilogue[name] for name in ("plain", "activation")}
    fixed |= {f"shape.{name}": value for name, value in shape._asdict().items()}
    for name, value in _tiling_fields(layout.tiling).items():
        if isinstance(value, dict):
            fixed |= {f"tiling.{name}.{part}": f"{number}u" for part, number in value.items()}
        else:
            fixed[f"tiling.{name}"] = value
    prelude = "#define FIX_SIZES " + " ".join(f"{name} = {value};" for name, value in fixed.items())
    digest = hashlib.sha256(prelude.encode()).hexdigest()[:8]
    return Source(f"{source.name}_{digest}", source.file, source.target, source.defines, prelude)
