"""rawconv run"""

import difflib
import warnings
from pathlib import Path
from typing import Any

import click

from rawconv.cli import common, header_options, launch_options
from rawconv.objects.reader import read
from rawconv.runtime import compiler
from rawconv.runtime.device import Device
from rawconv.runtime.device_choice import device_for
from rawconv.tuning.timing import bench
from rawconv.verify import shell_values
from rawconv.verify.capture import capture, capture_unrun
from rawconv.verify.guard import guard

SOURCE_SUFFIXES = (".cu", ".hip")


def _dimensions(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(int(part) for part in text.replace("x", ",").split(","))
    except ValueError:
        raise click.BadParameter("expected X, X,Y or X,Y,Z") from None


def _selector(name: str) -> str | int:
    return int(name) if name.isdecimal() else name


@click.command(context_settings={"ignore_unknown_options": True})  # so that -1.5 is an argument
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("kernel")
@click.argument("words", metavar="[ARG]...", nargs=-1)
@click.option("-g", "--grid", metavar="X[,Y,Z]", required=True, callback=_dimensions, help="Blocks in the grid.")
@click.option("-b", "--block", metavar="X[,Y,Z]", callback=_dimensions, help="Threads in a block.")
@click.option("--shared", type=int, metavar="BYTES", help="Dynamic shared memory.")
@click.option("--cluster", metavar="X[,Y,Z]", callback=_dimensions, help="Blocks in a cluster.")
@click.option("--cooperative", is_flag=True, help="Launch cooperatively.")
@click.option("-p", "--prototype", metavar="C", help='The parameters, as in "float a, const float* x, int n".')
@header_options.options
@click.option("--out", "outputs", metavar="NAME", multiple=True, help="A buffer that must be written whole.")
@click.option("--inout", metavar="NAME", multiple=True, help="A buffer that is read and written.")
@click.option("--scratch", metavar="NAME", multiple=True, help="A buffer that may end as anything.")
@click.option(
    "--expect", metavar="NAME=FILE", multiple=True, callback=launch_options.pairs, help="Compare with a .npy."
)
@launch_options.checking
@click.option("--fence", is_flag=True, help="End each buffer at an unmapped page, so that stray reads fault (NVIDIA).")
@click.option("--nondeterministic", is_flag=True, help="Let results differ between runs.")
@click.option("--waive", metavar="KIND|FILE:LINE", multiple=True, help="Leave out such findings of a CPU device.")
@click.option(
    "--only-block",
    "blocks",
    metavar="N|X,Y[,Z]",
    multiple=True,
    callback=lambda ctx, param, texts: [_dimensions(ctx, param, text) for text in texts],
    help="On a CPU device, run only these blocks and judge only what they write. -1 is the last.",
)
@click.option("--time", "timed", is_flag=True, help="Time it, if it passes.")
@click.option("--cold", is_flag=True, help="Time it with a cold L2 cache.")
@click.option("--flop", type=float, help="Operations in one launch, for TFLOP/s.")
@click.option("--capture", "capture_path", metavar="FILE", help="Save the launch, for `rawconv replay`.")
@click.option("--seed", type=click.IntRange(0), default=0, help="For generated buffers.")
@common.device_option
@common.json_option
@click.pass_context
def command(ctx: click.Context, /, file: Path, kernel: str, words: tuple[str, ...], **options: Any) -> None:
    """Launch KERNEL from FILE, guarded. FILE is a code object, or .cu or .hip source.

    \b
    Each ARG is a value, or NAME=VALUE; a struct's fields are NAME.FIELD=VALUE.
      2.5  -3  0x10  true  null    a number or a null pointer
      float32:2.5  i64:7           a number with its own type
      1,2,3                        a vector, or an array in a struct
      hex:0a00ff00                 raw bytes
      x.npy  x.npy:bfloat16        a buffer from a file
      random:float32:64x128        a generated buffer; also zeros, ones, arange, integers
      out:float32:1024             an output: poisoned, and checked to be written whole
    A buffer's type may be left out where the parameter has one.
    In options, NAME is a parameter's name or its position from 0.

    \b
      rawconv run saxpy.ptx saxpy 2.0 x.npy y.npy 1024 -g 4 -b 256 --expect 2=want.npy --time
    """
    if unknown := next((word for word in words if word.startswith("--")), None):
        names = [name for param in ctx.command.params for name in param.opts if name.startswith("--")]
        option = unknown.partition("=")[0]
        raise click.NoSuchOption(option, possibilities=difflib.get_close_matches(option, names), ctx=ctx)
    if options["blocks"] and (options["capture_path"] or options["timed"] or options["cold"] or options["flop"]):
        raise click.UsageError("--only-block cannot go with timing or --capture, which run the whole grid")
    is_source = file.suffix.lower() in SOURCE_SUFFIXES
    flags = {"include_dirs": options["include_dirs"], "defines": options["defines"]}
    header_options.check_used(is_source or options["header"], **flags)
    if is_source:
        device = Device(options["device"])
        lines = ["-lineinfo"] if device.info.emulated and not device.info.is_amd else []  # for findings and waivers
        code = compiler.compile(file, target=device, options=lines, **flags)
    else:
        code = read(file)
        device = device_for([code], options["device"])
    types = {"header": options["header"], **flags} if options["header"] else {}
    launch = (
        device.load(code)
        .kernel(kernel, options["prototype"], **types)
        .launcher(
            options["grid"],
            options["block"],
            options["shared"],
            cluster=options["cluster"],
            cooperative=options["cooperative"],
        )
    )
    given = shell_values.ShellArguments(launch.params, words, options["seed"])
    expected = {_selector(name): shell_values.load(path) for name, path in options["expect"].items()}
    outputs = [*given.outputs, *map(_selector, options["outputs"])]

    with warnings.catch_warnings(action="ignore"):  # the report has them as notes
        if options["capture_path"]:  # first, since the launch that faults is the one most worth keeping
            capture_unrun(options["capture_path"], launch, *given.args, kwargs=given.kwargs)
        report = guard(
            launch,
            *given.args,
            kwargs=given.kwargs,
            outputs=outputs or None,
            inout=list(map(_selector, options["inout"])) or None,
            scratch=list(map(_selector, options["scratch"])),
            deterministic=not options["nondeterministic"],
            fence=options["fence"],
            expected=expected,
            check=False,
            waive=options["waive"],
            blocks=options["blocks"] or None,
            **launch_options.of(options),
        )
        if options["capture_path"] and report.findings:
            common.note("note: the capture has no results, since a kernel with findings is not run unguarded")
        elif options["capture_path"]:
            fresh = shell_values.ShellArguments(launch.params, words, options["seed"])
            capture(options["capture_path"], launch, *fresh.args, kwargs=fresh.kwargs)
    timing = None
    if report and (options["timed"] or options["cold"] or options["flop"]):
        timing = bench(launch, *given.args, kwargs=given.kwargs, cold=options["cold"], flop=options["flop"])
    launch_options.finish(ctx, report, options, timing)
