"""MIOpenDriver command lines, alone or in a log."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rawconv.errors import ProblemError
from rawconv.problems import calls, fields
from rawconv.problems.conv import layout_name
from rawconv.problems.notations.entries import Draft, Unsupported
from rawconv.problems.notations.rows import COMMAND_END, whole_number

COMMANDS = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16", "convint8": "int8"}

# Short flag, long flag and default. Triples run D, H, W.
_FLAGS: tuple[tuple[str, str, int | str], ...] = (
    *(("n", "batchsize", 100), ("c", "in_channels", 3), ("k", "out_channels", 32)),
    *(("!", "in_d", 32), ("H", "in_h", 32), ("W", "in_w", 32)),
    *(("@", "fil_d", 3), ("y", "fil_h", 3), ("x", "fil_w", 3)),
    *(("$", "pad_d", 0), ("p", "pad_h", 0), ("q", "pad_w", 0)),
    *(("#", "conv_stride_d", 1), ("u", "conv_stride_h", 1), ("v", "conv_stride_w", 1)),
    *(("^", "dilation_d", 1), ("l", "dilation_h", 1), ("j", "dilation_w", 1)),
    *(("%", "trans_output_pad_d", 0), ("Y", "trans_output_pad_h", 0), ("X", "trans_output_pad_w", 0)),
    *(("g", "group_count", 1), ("_", "spatial_dim", 2), ("m", "mode", "conv"), ("z", "pad_mode", "default")),
    *(("b", "bias", 0), ("F", "forw", 0), ("I", "in_layout", ""), ("f", "fil_layout", ""), ("O", "out_layout", "")),
    *(("Z", "tensor_vect", 0), ("L", "vector_length", 1)),
)
_ONLY_DEFAULT = ("trans_output_pad_d", "trans_output_pad_h", "trans_output_pad_w", "tensor_vect", "vector_length")
_HARMLESS = {
    **{"t": "time", "V": "verify", "i": "iter", "w": "wall", "s": "search", "S": "solution"},
    **{"P": "printconv", "o": "dump_output", "C": "verification_cache", "G": "gpualloc"},
}
_DEFAULTS = {long: default for _, long, default in _FLAGS}
_LONG_NAMES = {short: long for short, long, _ in _FLAGS} | _HARMLESS
LONG_FLAGS = frozenset(f"--{long}" for long in _LONG_NAMES.values())

_COMMAND = re.compile(
    r"""MIOpenDriver(?:\.exe)?["']?\s+["']?(conv\w*)|^\W*(conv(?:fp16|bfp16|int8)?)(?=\s+-|\s*$)""", re.I
)
_CONTINUED = re.compile(r"(?:\\|\s[\^`])\s*$")  # in sh, cmd and PowerShell
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_TYPOGRAPHY = str.maketrans("\u2013\u2212\u2014\u201c\u201d\u2018\u2019\"'`", "---       ")
_FORWARD = 1
_EVERY_DIRECTION = 7


@dataclass
class Log:
    drafts: list[Draft] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)  # why each backward or transposed line was left
    with_backward: int = 0  # lines that ask for the backward passes as well
    other_lines: int = 0


def recognises(text: str) -> bool:
    return "miopendriver" in text.lower() or any(_COMMAND.search(line) for _, line in _lines(text))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines that are not blank, joined where they continue, each with the number of its first."""
    first, parts = 0, list[str]()
    for number, line in enumerate([*_COLOUR.sub("", text).split("\n"), ""], 1):
        # A line that starts with a flag can only be the rest of a command that was wrapped.
        continues = bool(parts) and (_CONTINUED.search(parts[-1]) or re.match(r"\s*(?:--[a-z]\w+|-[^\s-])\s", line))
        if continues:
            parts[-1] = _CONTINUED.sub("", parts[-1])
            parts.append(re.sub(r"^\s*>+", "", line))  # a shell's second prompt
            continue
        if parts:
            yield first, " ".join(parts)
        first, parts = number, [line] if line.strip() else []
    if parts:
        yield first, " ".join(parts)


def read(text: str, source: str) -> Log:
    log = Log()
    for number, line in _lines(text):
        if (found := _COMMAND.search(line)) is None or line.lstrip().startswith("//"):
            log.other_lines += 1
            continue
        where = f"{source}, line {number}"
        try:
            flags = _flags(line[found.end() :])
            log.drafts.append(Draft(where, _fields((found[1] or found[2]).lower(), flags)))
            log.with_backward += flags["forw"] != _FORWARD
        except Unsupported as error:
            log.unsupported.append(f"{where}: {error}")
        except ProblemError as error:
            raise ProblemError(f"{where}: {error}") from None
    return log


def _flags(arguments: str) -> dict[str, Any]:
    command = COMMAND_END.split(arguments.translate(_TYPOGRAPHY), maxsplit=1)[0]
    words = re.sub(r"(--\w+)=", r"\1 ", command.replace("\\", "").rstrip(" \t,.)]}")).split()
    flags: dict[str, Any] = dict(_DEFAULTS)
    for index in range(0, len(words), 2):
        flag = words[index]
        if not flag.startswith("-"):
            raise ProblemError(f"expected a flag, found {fields.quote(flag)}")
        name = flag[2:] if flag in LONG_FLAGS else _LONG_NAMES.get(flag[1:])
        if name is None:
            raise ProblemError(f"{fields.quote(flag)} is not a known MIOpenDriver flag, and might change the problem")
        if index + 1 == len(words) or re.match(r"-[^0-9]", words[index + 1]):
            raise ProblemError(f"{flag} has no value")
        if name in _DEFAULTS:
            value = words[index + 1]
            flags[name] = value.lower() if isinstance(_DEFAULTS[name], str) else whole_number(flag, value)
    return flags


def _check_forward(flags: dict[str, Any]) -> None:
    if fields.choice("--mode", flags["mode"], ("conv", "trans")) == "trans":
        raise Unsupported("--mode trans asks for a transposed convolution, and only forward ones run")
    direction = flags["forw"]
    if not 0 <= direction <= _EVERY_DIRECTION:
        raise ProblemError(f"--forw must be 0 to {_EVERY_DIRECTION}, got {direction}")
    if direction and not direction & _FORWARD:
        raise Unsupported(f"-F {direction} asks for a backward pass, and only forward convolutions run")
    for name in _ONLY_DEFAULT:
        if flags[name] != _DEFAULTS[name]:
            raise ProblemError(f"--{name} {flags[name]} is not supported")


def _layout(flags: dict[str, Any]) -> str:
    layouts = {name: layout_name(flags[name] or "nchw") for name in ("in_layout", "fil_layout", "out_layout")}
    if len(set(layouts.values())) > 1:
        given = ", ".join(f"--{name} {layout.upper()}" for name, layout in layouts.items())
        raise ProblemError(f"the layouts differ ({given}; each defaults to NCHW), but all three must be the same")
    return layouts["in_layout"]


def _fields(command: str, flags: dict[str, Any]) -> dict[str, Any]:
    if command not in COMMANDS:
        raise ProblemError(f"{fields.quote(command)} is not supported; these are: {', '.join(COMMANDS)}")
    _check_forward(flags)
    dims = flags["spatial_dim"]
    if dims not in (2, 3):
        raise ProblemError(f"--spatial_dim must be 2 or 3, got {dims}")

    def along(prefix: str, least: int = 1) -> tuple[int, ...]:
        return tuple(fields.integer(f"--{prefix}_{axis}", flags[f"{prefix}_{axis}"], least) for axis in "dhw"[-dims:])

    size, taps, stride, dilation, padding = (
        along("in"),
        along("fil"),
        along("conv_stride"),
        along("dilation"),
        along("pad", 0),
    )
    pad_mode = fields.choice("--pad_mode", flags["pad_mode"], ("default", "same", "valid"))
    if pad_mode != "default" and max(dilation) > 1 and max(taps) > 1:
        raise ProblemError(f"--pad_mode {pad_mode} with a dilation is ambiguous; give the padding with -p and -q")
    if pad_mode != "default":
        # The driver pads both sides alike, so it drops an odd element.
        padding = calls.same_padding(size, taps, stride, dilation)[0] if pad_mode == "same" else (0,) * dims
    return {
        **{"n": flags["batchsize"], "c": flags["in_channels"], "k": flags["out_channels"]},
        **{"size": size, "filter": taps, "stride": stride, "dilation": dilation, "padding": padding},
        **{"groups": flags["group_count"], "bias": flags["bias"] != 0},
        **{"dtype": COMMANDS[command], "layout": _layout(flags)},
    }
