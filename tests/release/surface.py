"""What users' programs and scripts rely on, as text.

`python -m tests.release.surface` rewrites pinned/, unless that would break a line of released/. A release copies
the one folder to the other.
"""

import ast
import inspect
import json
import sys
import tempfile
from pathlib import Path

import click
from click.testing import CliRunner

import rawconv as rc
from rawconv.cli.main import main
from tests.release import promises

PINNED = Path(__file__).with_name("pinned")

# Classes that users construct. The others are returned to them, so their constructors are free to change.
CONSTRUCTED = {
    "ConvProblem",
    "ShiftProblem",
    "GemmProblem",
    "Device",
    "ptr",
    "reference.Bounded",
    "reference.Order",
    "reference.Quantized",
}
_PROBLEM = "x_shape w_shape y_shape flop min_bytes to_dict"
MEMBERS = {
    "CodeObject": "images unreadable",
    "Image": "format target version unit kernels data",
    "Signature": "name demangled params size segment_size max_threads required_block cluster resources",
    "Param": "offset size hidden name type type_source",
    "Device": "array empty zeros pinned load stream event synchronize free_memory info",
    "DeviceArray": "at device address shape strides dtype ndim size nbytes numpy copy_to copy_from copy astype fill "
    "fill_bytes reshape view transpose T free __getitem__ __setitem__ __array__ __dlpack__ __cuda_array_interface__",
    "Module": "kernel variable unload",
    "Kernel": "launcher pack __getitem__",
    "Launcher": "device name params on raw __call__",
    "Stream": "capture record wait synchronize",
    "Event": "record synchronize done elapsed_ms",
    "Graph": "launch",
    "Plan": "params on __call__ problem device config algorithm kernel workspace_size order",
    "ConvProblem": f"{_PROBLEM} out_size",
    "ShiftProblem": _PROBLEM,
    "GemmProblem": _PROBLEM,
    "DeviceInfo": "kind index name target driver memory multiprocessors warp_size max_threads max_block max_grid "
    "max_shared emulated",
    "Resources": "registers scalar_registers accumulator_registers shared stack spills warp_size",
    "Texture": "handle device",
    "Surface": "handle device numpy",
    "TensorMap": "data array",
    "Explanation": "kernel arguments problems notes as_dict __bool__",
    "Diff": "changes compared breaking as_dict",
    "Change": "kind kernel message breaking targets",
    "Finding": "kind message",
    "Comparison": "passed count total findings kinds worst max_error bound_ratio rms_ratio inconclusive mask "
    "save_picture to_json __bool__",
    "LaunchReport": "passed findings kinds comparisons notes output to_json __bool__",
    "Timing": "samples median_us min_us max_us spread tflops gbps method clock_mhz throttled warnings to_json",
    "Tuning": "config launcher timing trials",
    "Trial": "config status reason timing cached",
    "Trace": "problems warnings notes summary",
    "TracedLaunch": "number kernel name signature device grid block shared cluster stream graph source data arguments "
    "problems warnings capture to_json",
    "Tables": "steps masks rows",
    "reference.Expected": "values exact bound rms shape indices hardware",
    "reference.OrderReport": "hardware order checked within_bound __bool__",
    "reference.Quantized": "elements scales format axis tensor_scale shape T dequantize packed tiled_scales",
    "reference.Bounded": "value bound rms shape sum mean var max min clip erf rounded expected",
}


def spelled(name, function):
    """Names, kinds and defaults. Annotations are left out: each Python and NumPy prints them differently."""
    params = [param.replace(annotation=param.empty) for param in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature(params)}"


def attributes(cls):
    """What an instance has and its class may lack: fields, annotations, and what its methods assign."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("rawconv"):
            nodes = ast.walk(ast.parse(inspect.getsource(base)))
            stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
            names |= {node.attr for node in stored if ast.unparse(node.value) == "self"}
            names |= set(inspect.get_annotations(base))
    return {name for name in names if not inspect.isfunction(getattr(cls, name, None))}


def describe(name, value):
    if not inspect.isclass(value):
        yield spelled(name, value)
    elif issubclass(value, Exception):
        yield f"class {name}({', '.join(base.__name__ for base in value.__bases__)}), exit code {value.exit_code}"
    else:
        yield spelled(name, value) if name in CONSTRUCTED else f"class {name}"
        fields = attributes(value)
        for member in MEMBERS.get(name, "").split():
            found = None if member in fields else getattr(value, member)
            is_method = inspect.isfunction(found) or inspect.ismethod(found)
            yield spelled(f"{name}.{member}", found) if is_method else f"{name}.{member}"


def signatures():
    public = {name: getattr(rc, name) for name in rc.__all__ if name != "reference"}
    public |= {f"reference.{name}": getattr(rc.reference, name) for name in rc.reference.__all__}
    return [line for name, value in public.items() for line in describe(name, value)]


def flags():
    context, lines = click.Context(main), []
    for command in main.list_commands(context):
        for param in main.get_command(context, command).params:
            if isinstance(param, click.Argument):
                lines.append(f"{command} <argument{'s' if param.nargs < 0 else ''}{'' if param.required else '?'}>")
                continue
            choices = "|".join(getattr(param.type, "choices", ())) or "VALUE"
            value = [] if param.is_flag else [choices + ("..." if param.multiple else "")]
            lines.append(" ".join([command, *param.opts, *param.secondary_opts, *value]))
    return lines


def _paths(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if not (key == "config" and path.startswith("conv")):  # its keys are each kernel family's own
                yield from _paths(item, f"{path}.{key}")


def json_keys(folder):
    source = 'extern "C" __global__ void fill(float* y, int n) { y[threadIdx.x] = n; }'
    ptx, cubin, case, want = (str(folder / name) for name in ("fill.ptx", "fill.cubin", "case.rcap", "want.npy"))
    Path(ptx).write_bytes(rc.compile(source, target="sm_80").images[0].data)
    Path(cubin).write_bytes(rc.compile(source.replace("int", "long"), target="sm_80", output="cubin").images[0].data)
    cpu = ["--device", "cpu"]
    run = ["run", ptx, "fill", "-g", "1", "-b", "4", "-p", "float* y, int n", *cpu]
    tiny = ["-n", "1", "-c", "2", "-k", "2", "--size", "3x3", "--filter", "1", *cpu]
    commands = [
        ("inspect", ["inspect", cubin]),
        ("inspect --hex", ["inspect", ptx, "fill", "--hex", "01" * 12]),
        ("inspect --emit", ["inspect", cubin, "--emit", "c"]),
        ("diff", ["diff", ptx, cubin]),
        ("run", [*run, "out:4", "1", "--time", "--save", f"y={want}", "--capture", case]),
        ("run", [*run, "out:4", "2", "--expect", f"y={want}"]),
        ("run", [*run, "out:3", "1"]),
        ("replay", ["replay", case, *cpu]),
        ("conv", ["conv", *tiny, "--repeats", "1"]),
        ("conv --dry-run", ["conv", *tiny, "--dry-run"]),
        ("conv --list-kernels", ["conv", *tiny, "--list-kernels"]),
        ("devices", ["devices"]),
    ]
    found = {}
    for name, args in commands:
        result = CliRunner().invoke(main, [*args, "--json"], catch_exceptions=False)
        assert result.stdout, result.output
        found |= dict.fromkeys(_paths(json.loads(result.stdout), f"{name}: "))
    return sorted(found)


def write(current):
    if lost := [line for name, lines in current.items() for line in promises.broken(name, lines)]:
        sys.exit("Not written: programs rely on these released lines.\n  " + "\n  ".join(lost))
    for name, lines in current.items():
        (PINNED / f"{name}.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write({"signatures": signatures(), "flags": flags(), "json_keys": json_keys(Path(scratch))})
