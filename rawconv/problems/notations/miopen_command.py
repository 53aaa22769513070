"""One MIOpenDriver command: its flags, and the problem that they describe."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rawconv.errors import ProblemError
from rawconv.problems import calls, fields
from rawconv.problems.conv import DIRECTIONS, layout_name
from rawconv.problems.notations.entries import Draft, Unsupported
from rawconv.problems.notations.rows import whole_number

_PLAIN = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16", "convint8": "int8"}
_FUSED = {"CBAInfer": "fp32", "CBAInferfp16": "fp16", "CBAInferbfp16": "bf16"}
COMMANDS = _PLAIN | _FUSED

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
    *(("Z", "tensor_vect", 0), ("L", "vector_length", 1), ("M", "math_type", -1)),
    *(("U", "in_cast_type", "-1"), ("R", "wei_cast_type", "-1"), ("T", "out_cast_type", "-1")),
)
_OUTPUT_PADS = ("trans_output_pad_d", "trans_output_pad_h", "trans_output_pad_w")
_ONLY_DEFAULT = ("tensor_vect", "vector_length", "in_cast_type", "wei_cast_type", "out_cast_type")
# These change how the driver runs, checks or fills a problem, and not the problem. It never reads `pad_val`.
_HARMLESS = {
    **{"t": "time", "V": "verify", "i": "iter", "w": "wall", "s": "search", "S": "solution"},
    **{"P": "printconv", "o": "dump_output", "C": "verification_cache", "G": "gpualloc", "r": "pad_val"},
    **{"~": "gpubuffer_check", "N": "init_output_nan", "&": "tuning_policy", "J": "use_hip_graph"},
    **{"d": "in_data", "e": "weights", "a": "in_bias", "D": "dout_data"},
}
_DEFAULTS = {long: default for _, long, default in _FLAGS}
_LONG_NAMES = {short: long for short, long, _ in _FLAGS} | _HARMLESS

# The fused driver gives some letters another meaning.
_FUSED_DEFAULTS = _DEFAULTS | {"batchsize": 32, "forw": 1, "fusion_mode": 0, "activMode": 3}
_FUSED_LONG_NAMES = {
    **_LONG_NAMES,
    **{"F": "fusion_mode", "m": "activMode", "M": "bnMode", "A": "alpha", "B": "beta", "G": "gamma", "D": "dot_graph"},
}
_FUSIONS = ("cbna", "cna", "na", "cn", "cba", "ca", "cb")  # convolution, bias, normalisation, activation
_ACTIVATIONS = {0: None, 3: "relu"}

LONG_FLAGS = frozenset(f"--{long}" for names in (_LONG_NAMES, _FUSED_LONG_NAMES) for long in names.values())

_LAYOUT_FLAGS = ("in_layout", "fil_layout", "out_layout")
_TF32_ALLOWED = 0
_FORWARD = 1
_EVERY_DIRECTION = 7


@dataclass(frozen=True)
class Command:
    name: str
    stated: tuple[str, ...]  # the long names of its flags, in their order
    flags: dict[str, Any]  # those that bear on the problem, with the defaults

    @property
    def is_fused(self) -> bool:
        return self.name in _FUSED

    @property
    def passes(self) -> tuple[str, ...]:
        """Of a line that asks for the forward pass and others, only that one."""
        asked = self.flags["forw"] or _EVERY_DIRECTION
        if not 0 < asked <= _EVERY_DIRECTION:
            raise ProblemError(f"--forw must be 0 to {_EVERY_DIRECTION}, got {asked}")
        named = tuple(name for bit, name in enumerate(DIRECTIONS) if asked >> bit & 1)
        return named[:1] if asked & _FORWARD else named

    @property
    def has_unrun_passes(self) -> bool:
        return self.passes == ("forward",) and self.flags["forw"] != _FORWARD

    @property
    def has_partial_layout(self) -> bool:
        """Whether the driver would mix a stated layout with its default for the other tensors."""
        return len({layout_name(self.flags[name] or "nchw") for name in _LAYOUT_FLAGS}) > 1

    def lacks(self, names: Sequence[str]) -> bool:
        """Whether it leaves out one of these flags that bears on the problem."""
        return any(name in self.flags and name not in self.stated for name in names)


def parse(name: str, words: Sequence[str]) -> Command:
    command = next((known for known in COMMANDS if known.lower() == name.lower()), None)
    if command is None:
        raise ProblemError(f"{fields.quote(name)} is not supported; these are: {', '.join(COMMANDS)}")
    defaults, long_names = (_FUSED_DEFAULTS, _FUSED_LONG_NAMES) if command in _FUSED else (_DEFAULTS, _LONG_NAMES)
    flags: dict[str, Any] = dict(defaults)
    stated = []
    for index in range(0, len(words), 2):
        flag = words[index]
        if not flag.startswith("-"):
            raise ProblemError(f"expected a flag, found {fields.quote(flag)}")
        long = flag[2:] if flag in LONG_FLAGS else long_names.get(flag[1:])
        if long is None:
            raise ProblemError(f"{fields.quote(flag)} is not a known MIOpenDriver flag, and might change the problem")
        if index + 1 == len(words) or re.match(r"-[^0-9]", words[index + 1]):
            raise ProblemError(f"{flag} has no value")
        stated.append(long)
        if long in defaults:
            value = words[index + 1]
            flags[long] = value.lower() if isinstance(defaults[long], str) else whole_number(flag, value)
    return Command(command, tuple(stated), flags)


def _check_supported(flags: dict[str, Any], transposed: bool) -> None:
    for name in _ONLY_DEFAULT + (() if transposed else _OUTPUT_PADS):
        if flags[name] != _DEFAULTS[name]:
            raise ProblemError(f"--{name} {flags[name]} is not supported")


def _layout(flags: dict[str, Any]) -> str:
    stated = {name: layout_name(flags[name]) for name in _LAYOUT_FLAGS if flags[name]}
    if len(set(stated.values())) > 1:
        given = ", ".join(f"--{name} {layout.upper()}" for name, layout in stated.items())
        raise ProblemError(f"the layouts differ ({given}), but all three must be the same. Choose one with --layout")
    return next(iter(stated.values()), "nchw")


def fused_epilogue(command: Command) -> dict[str, Any]:
    mode, activation = command.flags["fusion_mode"], command.flags["activMode"]
    if not 0 <= mode < len(_FUSIONS):
        raise ProblemError(f"--fusion_mode must be 0 to {len(_FUSIONS) - 1}, got {mode}")
    steps = _FUSIONS[mode]
    if "n" in steps:
        raise Unsupported(f"{command.name} -F {mode} fuses a batch normalisation; only -F 4, 5 and 6 run")
    if "a" in steps and activation not in _ACTIVATIONS:
        raise Unsupported(f"{command.name} -m {activation} fuses an activation other than ReLU, which is -m 3")
    return {"bias": "b" in steps, "activation": _ACTIVATIONS[activation] if "a" in steps else None}


def draft(where: str, command: Command, layout: str | None = None, *, is_logged: bool = False) -> Draft:
    """`layout` takes the place of the command's own."""
    flags = command.flags
    epilogue = fused_epilogue(command) if command.is_fused else {"bias": flags["bias"] != 0}
    transposed = fields.choice("--mode", flags["mode"], ("conv", "trans")) == "trans"
    _check_supported(flags, transposed)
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
    pad_mode = "default" if command.is_fused and flags["pad_mode"] == "conv" else flags["pad_mode"]  # its own word
    pad_mode = fields.choice("--pad_mode", pad_mode, ("default", "same", "valid"))
    if pad_mode != "default" and transposed:
        raise ProblemError(f"--pad_mode {pad_mode} with --mode trans is ambiguous; give the padding with -p and -q")
    if pad_mode != "default" and max(dilation) > 1 and max(taps) > 1:
        raise ProblemError(f"--pad_mode {pad_mode} with a dilation is ambiguous; give the padding with -p and -q")
    if pad_mode != "default":
        # The driver pads both sides alike, so it drops an odd element.
        padding = calls.same_padding(size, taps, stride, dilation)[0] if pad_mode == "same" else (0,) * dims
    dtype = COMMANDS[command.name]
    precision = "tf32" if dtype == "fp32" and flags["math_type"] == _TF32_ALLOWED else None
    values = {
        **{"n": flags["batchsize"], "c": flags["in_channels"], "k": flags["out_channels"]},
        **{"size": size, "filter": taps, "stride": stride, "dilation": dilation, "padding": padding},
        **{"groups": flags["group_count"], **epilogue},
        **{"dtype": dtype, "precision": precision, "layout": layout or _layout(flags)},
    }
    if transposed:
        # The library logs one group's output channels, where the driver reads them all.
        outputs = flags["out_channels"] * (flags["group_count"] if is_logged else 1)
        extra = along("trans_output_pad", 0)
        values |= calls.transposed_geometry(size, taps, stride, values.pop("padding"), extra, dilation)
        values |= {"c": outputs, "k": flags["in_channels"]}
    return Draft(where, values, passes=command.passes, transposed=transposed)
