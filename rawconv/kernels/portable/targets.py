"""The chips that the portable kernels run on, and their `Source` for each."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rawconv import storage
from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import ProblemError
from rawconv.kernels import arguments, sources
from rawconv.kernels.family import Buffers, Source
from rawconv.objects.amd_targets import GENERIC_TARGETS
from rawconv.problems.base import Problem
from rawconv.problems.conv import ConvProblem

OLDEST_SM = 80
NVIDIA = f"sm_{OLDEST_SM}"
OTHER_GFX11 = "gfx11-generic"
AMD = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", OTHER_GFX11)
TARGETS = (NVIDIA, *AMD)
DIRECT_TYPES = ("fp16", "bf16", "fp32", "int8")

_HAS_MATRIX_UNITS = re.compile(r"gfx(908|90a|942|950|11\w\w|11-generic|120\d)")
_FIRST_HIP_WITH_GENERIC = (6, 4)
_MOST_HIP_THREADS = 2**32 - 1  # along one axis of a grid
THREADS = 256


def target_of(info: DeviceInfo) -> str:
    if sources.sm_number(info):
        return NVIDIA
    chip = info.target.partition(":")[0]
    if chip in AMD or chip not in GENERIC_TARGETS[OTHER_GFX11]:
        return chip
    too_old = info.kind == "hip" and tuple(map(int, info.driver.split("."))) < _FIRST_HIP_WITH_GENERIC
    return chip if too_old else OTHER_GFX11


def most_blocks(info: DeviceInfo) -> int:
    return min(info.max_grid[0], _MOST_HIP_THREADS // THREADS) if info.is_amd else info.max_grid[0]


def device_refusal(info: DeviceInfo, *, needs_matrix_units: bool) -> str | None:
    target = target_of(info)
    if target == NVIDIA:
        too_old = sources.sm_number(info) < OLDEST_SM
        return f"{info.name} is {info.target}, and the kernels need {NVIDIA} (Ampere) or later" if too_old else None
    if needs_matrix_units and not _HAS_MATRIX_UNITS.fullmatch(target):
        return f"{info.name} is {target}, and the kernel needs the matrix instructions of {', '.join(AMD)}"
    if target not in AMD and not sources.can_compile(info):
        return f"{info.name} is {target}: objects ship for {', '.join(AMD)}, and other chips need hiprtc"
    return None


def make_source(kernel: str, variant: str, target: str, defines: Mapping[str, int | str], prelude: str = "") -> Source:
    """`kernel` is its file's path, without the suffix."""
    name = "_".join(filter(None, (kernel.rpartition("/")[2], variant)))
    file = f"portable/{kernel}.cu" if target == NVIDIA else f"{kernel}.hip"
    unique = f"{name}_{storage.cache_key(prelude)[:12]}" if prelude else name
    return Source(f"portable_{unique}", file, target, (("RC_NAME", f"rawconv_{name}"), *defines.items()), prelude)


def prototype(parameters: str, *headers: str) -> str:
    return sources.declarations("common/arguments.h", "portable/arguments.h", *headers) + parameters


def expressions_prelude(problem: ConvProblem) -> str:
    """The user's C expressions, as the functions that the kernels call."""
    lines = []
    for name in ("input_op", "weight_op", "output_op"):
        if expression := getattr(problem, name):
            _check_expression(name, expression)
            lines.append(f"__attribute__((device)) inline float rc_{name}(float v) {{ return ({expression}); }}")
            lines.append(f"#define RC_{name.upper()} rc_{name}")
    return "\n".join(lines)


def _check_expression(name: str, expression: str) -> None:
    """It must stay one expression inside the parentheses that it is put in."""
    found = re.search(r"[^\w\s.,+\-*/%<>=!&|^~?:()]|//|/\*|<%|%>|%:|<:|:>", expression, re.ASCII)
    if found:
        raise ProblemError(f"{name} must be one C expression in v, and cannot hold {found[0]!r}")
    depth = 0
    for character in expression:
        depth += (character == "(") - (character == ")")
        if depth < 0:
            break
    if depth:
        raise ProblemError(f"{name} has unbalanced parentheses: {expression!r}")


def sizes_prelude(shapes: Sequence[Mapping[str, Any]], problem: Problem, **further: Mapping[str, Any]) -> str:
    """Makes a constant of each field on which all the launches agree, and of each absent operand's null pointer.

    `further` has the kernel's other structs, by the names of their parameters.
    """
    present = {operand.name: 1 for operand in problem.operands}
    epilogue = arguments.epilogue(problem, Buffers(**present))
    epilogue |= {name: 0 for name, value in epilogue.items() if value is None}
    first, *others = (dict(_flatten("shape", shape)) for shape in shapes)
    fixed = {field: value for field, value in first.items() if all(other[field] == value for other in others)}
    fixed |= {field: value for field, value in _flatten("epilogue", epilogue) if isinstance(value, int)}
    fixed |= {field: value for name, fields in further.items() for field, value in _flatten(name, fields)}
    assignments = "; ".join(f"{field} = {value}" for field, value in fixed.items())
    return f"\n#define RC_FIX_SIZES(shape, epilogue) {assignments}"


def _flatten(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, field in value.items():
            yield from _flatten(f"{path}.{name}", field)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flatten(f"{path}[{index}]", item)
    else:
        yield path, value
