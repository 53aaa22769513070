"""`rawconv diff`."""

import contextlib

import click

from rawconv.cli import common, header_options
from rawconv.objects.diff import diff
from rawconv.objects.image import CodeObject
from rawconv.objects.reader import read
from rawconv.tracing import trace_file


@click.command("diff")
@click.argument("old")
@click.argument("new")
@click.option("--kernel", metavar="NAME", help="Compare only the kernels that match this name or pattern.")
@click.option("--old-target", metavar="TARGET", help="Use OLD's image for this target, such as sm_90 or gfx942.")
@click.option("--new-target", metavar="TARGET", help="Use NEW's image for this target.")
@header_options.options
@click.option("--old-header", metavar="FILE", multiple=True, help="OLD's header, in place of --header.")
@click.option("--new-header", metavar="FILE", multiple=True, help="NEW's header, in place of --header.")
@common.json_option
def command(
    old: str,
    new: str,
    kernel: str | None,
    old_target: str | None,
    new_target: str | None,
    header: tuple[str, ...],
    include_dirs: tuple[str, ...],
    defines: dict[str, str | None],
    old_header: tuple[str, ...],
    new_header: tuple[str, ...],
    as_json: bool,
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
    header_options.check_used(header or old_header or new_header, include_dirs, defines)

    def side(file: str, headers: tuple[str, ...]) -> CodeObject:
        if not headers:
            return read(file)
        from rawconv.runtime.headers import with_header

        return with_header(file, headers, include_dirs=include_dirs, defines=defines)

    before, after = side(old, old_header or header), side(new, new_header or header)
    with common.progress() if header or old_header or new_header else contextlib.nullcontext() as start:
        if start:
            start("compiling the headers")
        result = diff(before, after, kernel=kernel, old_target=old_target, new_target=new_target)
    if as_json:
        common.print_json(result.as_dict())
    else:
        common.echo(result)
    if result.breaking:
        raise click.exceptions.Exit(1)
