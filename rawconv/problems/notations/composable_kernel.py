"""The positional arguments of Composable Kernel's convnd example."""

import re
from typing import Any

from rawconv.errors import ProblemError
from rawconv.problems.notations.entries import Draft, Unsupported
from rawconv.problems.notations.rows import COMMAND_END, whole_number

_PROFILER = "ckProfiler"
_EXAMPLE = r"(?:example_)?(?:grouped_)?conv(?:nd|[123]d)_(?:fwd|bwd)\w*"
PROGRAM = re.compile(rf"""(?:^|[/\\"'])(?:{_EXAMPLE}|{_PROFILER})(?:\.exe)?["']?$""")

_LISTS = ("filter", "size", "stride", "dilation", "pad_left", "pad_right")
_SETTINGS = 3  # verify, init and repeats
_VERIFY = (0, 1, 2)  # no, against its host reference, against its GPU reference
_DATA = {0: {}, 1: {"x": "integers", "w": "integers", "y": "integers"}, 2: {"x": "reals", "w": "reals", "y": "reals"}}
_DEFAULT_SHAPE = (2, 128, 256, 192, 3, 3, 71, 71, 2, 2, 1, 1, 1, 1, 1, 1)
_TYPES = ("fp16", "bf16", "int8", "fp32")
_HARMLESS_IN_NAME = {"", "xdl", "dl", "wmma", *_TYPES}


def _arguments(text: str) -> list[str]:
    return COMMAND_END.split(f" {text}", maxsplit=1)[0].split()


def _split(line: str) -> tuple[str, list[str]] | None:
    """The program's name, if it is there, and its arguments."""
    words = line.split()
    for index, word in enumerate(words):
        if PROGRAM.search(word):
            return re.split(r"[/\\]", word)[-1], _arguments(" ".join(words[index + 1 :]))
    words = _arguments(line)
    return ("", words) if words and all(re.fullmatch(r"-?[0-9]+", word) for word in words) else None


def _lines(text: str) -> list[tuple[int, str]]:
    found, carried = [], ""
    for number, line in enumerate(text.split("\n"), 1):
        carried += line.rstrip()
        if carried.endswith("\\"):
            carried = carried[:-1] + " "
            continue
        if carried.strip() and not carried.lstrip().startswith("#"):
            found.append((number, carried))
        carried = ""
    return found


def recognises(text: str) -> bool:
    return any(_split(line) for _, line in _lines(text)[:1])


def read(text: str, source: str) -> list[Draft]:
    drafts = []
    for number, line in _lines(text):
        where = f"{source}, line {number}"
        try:
            program, words = _split(line) or ("", line.split())
            if program.startswith(_PROFILER):
                raise ProblemError(
                    f"{_PROFILER}'s arguments are not read. Write 1 2 1, then its numbers from the count of "
                    "dimensions on, and give its type and layout with --dtype and --layout"
                )
            drafts.append(_draft(where, program, [whole_number("each argument", word) for word in words]))
        except ProblemError as error:
            raise ProblemError(f"{where}: {error}") from None
    return drafts


def _draft(where: str, program: str, numbers: list[int]) -> Draft:
    if "bwd" in program:
        raise Unsupported(f"{program} is a backward pass. Give its numbers without its name, and add --direction")
    variant = program.strip("\"'").removesuffix(".exe").partition("_fwd")[2]
    if unknown := set(variant.split("_")) - _HARMLESS_IN_NAME:
        raise ProblemError(f"{', '.join(sorted(unknown))} in the program's name might change the problem")
    if len(numbers) < _SETTINGS and (numbers or not program):
        raise ProblemError("Composable Kernel's arguments start with three numbers: verify, init and repeats")
    verify, init, repeats = numbers[:_SETTINGS] or (1, 1, 1)
    if verify not in _VERIFY or init not in _DATA or repeats < 0:
        raise ProblemError(
            f"verify must be 0 to 2, init 0 to 2 and repeats at least 0; got {verify}, {init}, {repeats}"
        )

    dims, *shape = numbers[_SETTINGS:] or _DEFAULT_SHAPE
    if dims not in (1, 2, 3):
        raise ProblemError(f"the fourth argument is the number of dimensions, 1 to 3; got {dims}")
    listed = len(_LISTS) * dims
    if len(shape) - listed not in (3, 4):
        raise ProblemError(
            f"a {dims}D problem takes {listed + 7} arguments, or {listed + 8} with G before N, but there are "
            f"{len(numbers)}: verify init repeats dimensions [G] N K C, then {dims} each for {', '.join(_LISTS)}"
        )
    grouped = len(shape) - listed == 4
    groups, n, k, c = shape[:4] if grouped else (1, *shape[:3])
    values: dict[str, Any] = {"n": n, "c": c * groups, "k": k * groups, "groups": groups, "layout": "nhwc"}
    values["dtype"] = next((name for name in _TYPES if name in program), "fp32")
    lists = shape[-listed:]
    values |= {name: lists[index * dims : (index + 1) * dims] for index, name in enumerate(_LISTS)}
    settings: dict[str, Any] = {"verify": bool(verify), **_DATA[init]}
    if repeats > 1:  # later versions take only 0 or 1 here, for whether to time the kernel
        settings["repeats"] = repeats
    return Draft(where, values, settings=settings)
