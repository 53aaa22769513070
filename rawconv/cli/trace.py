"""rawconv trace"""

import os
import signal
from typing import Any

import click

from rawconv.cli import common, header_options
from rawconv.tracing.api import settings_for
from rawconv.tracing.program import command as program
from rawconv.tracing.settings import DEFAULT_CAPTURE_LIMIT

_MIB = 1 << 20


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- PROGRAM [ARG]...", nargs=-1, required=True)
@click.option("--kernel", metavar="PATTERN", multiple=True, help="Only the kernels whose names match, as in '*gemm*'.")
@click.option("--check", is_flag=True, help="Check each launch's arguments, and wait for it to name one that faults.")
@click.option("--capture", metavar="FOLDER", help="Save the first launch of each kernel, for `rawconv replay`.")
@click.option(
    "--capture-limit",
    type=click.IntRange(1),
    default=DEFAULT_CAPTURE_LIMIT // _MIB,
    show_default=True,
    metavar="MIB",
    help="The most device memory in one capture.",
)
@click.option("--json", "json_path", metavar="FILE", help="Write a record for each launch, for `rawconv diff`.")
@click.option("-q", "--quiet", is_flag=True, help="Print findings and the summary, but no line for each launch.")
@header_options.options
@click.pass_context
def command(ctx: click.Context, /, words: tuple[str, ...], **options: Any) -> None:
    """Run PROGRAM, and list its kernel launches on standard error.

    The program's output and exit status are left alone, except that --check exits with 1 on a problem.

    \b
      rawconv trace -- python train.py
      rawconv trace --check --capture cases --kernel '*gemm*' -- ./app
    """
    header = options["header"], options["include_dirs"], options["defines"]
    header_options.check_used(*header)
    limit = options["capture_limit"] * _MIB
    settings = settings_for(options["kernel"], options["check"], options["capture"], limit, *header)
    ending = program.run(words, settings, json_path=options["json_path"], quiet=options["quiet"])
    common.note("\n".join(f"rawconv: {line}" for line in ending.summary.splitlines()))
    if settings.check and ending.has_problems:
        ctx.exit(1)
    if ending.status < 0:
        _end_by(-ending.status)
    ctx.exit(ending.status)


def _end_by(number: int) -> None:
    """As the program ended, but with no core of our own to replace its."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
