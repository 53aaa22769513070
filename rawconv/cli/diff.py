"""`rawconv diff`."""

import click

from rawconv.cli import common
from rawconv.objects.diff import diff
from rawconv.tracing import trace_file


@click.command("diff")
@click.argument("old")
@click.argument("new")
@click.option("--kernel", metavar="NAME", help="Compare only the kernels that match this name or pattern.")
@click.option("--old-target", metavar="TARGET", help="Use OLD's image for this target, such as sm_90 or gfx942.")
@click.option("--new-target", metavar="TARGET", help="Use NEW's image for this target.")
@common.json_option
def command(
    old: str, new: str, kernel: str | None, old_target: str | None, new_target: str | None, as_json: bool
) -> None:
    """Show what changed in the ABI between two files, of any format, target or vendor.

    Exits with 1 if a caller of OLD would break on NEW.

    Of two files from `rawconv trace --json`, it shows where the runs first part, and exits with 1 if they do.
    """
    if trace_file.are_traces(old, new):
        parting = trace_file.compare(old, new, kernel)
        if as_json:
            common.print_json(parting.as_dict())
        else:
            common.echo(parting)
        raise click.exceptions.Exit(int(bool(parting)))
    result = diff(old, new, kernel=kernel, old_target=old_target, new_target=new_target)
    if as_json:
        common.print_json(result.as_dict())
    else:
        common.echo(result)
    if result.breaking:
        raise click.exceptions.Exit(1)
