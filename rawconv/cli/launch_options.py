"""What `run` and `replay` share."""

from collections.abc import Callable, Mapping
from typing import Any

import click

from rawconv.cli import common
from rawconv.errors import KernelError
from rawconv.tuning.timing import Timing
from rawconv.verify import shell_values
from rawconv.verify.guard.report import LaunchReport

Command = Callable[..., None]

_FAULTS = frozenset({"shared-race", "async-race"})  # the findings that can end a plain launch on a CPU device too


def pairs(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    split = [text.partition("=") for text in texts]
    if not all(name and path for name, _, path in split):
        raise click.BadParameter("expected NAME=FILE")
    if len({name for name, _, _ in split}) < len(split):
        raise click.BadParameter("a NAME is given twice")
    return {name: path for name, _, path in split}


def checking(command: Command) -> Command:
    options = (
        click.option("--ulps", type=float, help="Allow this many units in the last place. The default is exact."),
        click.option("--rtol", type=float, help="Allow this relative error."),
        click.option("--atol", type=float, help="Allow this absolute error."),
        click.option("--save", metavar="NAME=FILE", multiple=True, callback=pairs, help="Save a result as .npy."),
        click.option("--picture", metavar="FILE", help="Save a PNG of where the first failed comparison is wrong."),
        click.option("--isolate", is_flag=True, help="Run in a worker process, with a deadline."),
        click.option(
            "--timeout", type=float, metavar="SECONDS", help="That deadline, 60 unless given. Implies --isolate."
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def of(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `checking` that `guard` and `replay` take."""
    return {name: options[name] for name in ("ulps", "rtol", "atol", "isolate", "timeout")}


def finish(ctx: click.Context, report: LaunchReport, options: Mapping[str, Any], timing: Timing | None = None) -> None:
    if options["as_json"]:
        common.print_json(report.to_json() | {"timing": timing and timing.to_json()})
    else:
        common.echo(report if timing is None else f"{report}\n{timing}")
    for name, path in options["save"].items():
        shell_values.save(path, report.output(int(name) if name.isdecimal() else name))
    failed = [comparison for comparison in report.comparisons.values() if comparison.mask is not None]
    if options["picture"] and failed:
        failed[0].save_picture(options["picture"])
    ctx.exit(0 if report else KernelError.exit_code if _FAULTS.intersection(report.kinds) else 1)
