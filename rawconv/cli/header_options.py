"""--header, -I and -D, which `inspect`, `diff`, `run` and `trace` share."""

from collections.abc import Callable
from typing import Any

import click

Command = Callable[..., None]


def _defines(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, str | None]:
    return {name: value if equals else None for name, equals, value in (text.partition("=") for text in texts)}


def options(command: Command) -> Command:
    """They reach the command as `header`, `include_dirs` and `defines`."""
    header = click.option("--header", metavar="FILE", multiple=True, help="Have a compiler take the types from this.")
    folders = click.option(
        "-I", "--include-dir", "include_dirs", metavar="FOLDER", multiple=True, help="Look for headers here."
    )
    defines = click.option(
        "-D", "--define", "defines", metavar="NAME[=VALUE]", multiple=True, callback=_defines, help="Define a macro."
    )
    return header(folders(defines(command)))


def check_used(is_used: object, include_dirs: tuple[str, ...], defines: dict[str, Any]) -> None:
    if not is_used and (include_dirs or defines):
        raise click.UsageError("-I and -D need --header")
