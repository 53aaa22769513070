"""The `rawconv` command. Each subcommand is imported only when it runs."""

import importlib
import warnings
from typing import Any

import click

from rawconv import __version__
from rawconv.cli import common
from rawconv.errors import Error, OutOfMemoryError

_COMMANDS = {
    "conv": "Run, verify and time convolutions.",
    "inspect": "Show the targets, kernels and argument layouts in a file.",
    "diff": "Show what changed in the ABI between two files.",
    "run": "Launch any kernel from the shell, guarded.",
    "trace": "List, check and capture the launches of any program.",
    "replay": "Run a saved launch again.",
    "devices": "List the devices found, and why a driver did not load.",
}
_INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"rawconv.cli.{cmd_name}").command
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        _, command, rest = super().resolve_command(ctx, args)
        return args[0], command, rest

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: common.note(f"warning: {message}")
                return super().invoke(ctx)
        except Error as error:
            common.explain(error)
            ctx.exit(error.exit_code)
        except MemoryError:
            common.note("OutOfMemoryError: the host ran out of memory")
            ctx.exit(OutOfMemoryError.exit_code)
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            common.note(f"Error: {where}{error.strerror or error}")
            ctx.exit(Error.exit_code)
        except KeyboardInterrupt as interrupt:
            common.note("\n  ".join(["interrupted", *getattr(interrupt, "__notes__", ())]))
            ctx.exit(_INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="rawconv")
def main() -> None:
    """Launch, inspect and verify GPU kernels through the raw driver.

    Exit status: 0 success, 1 a failed check, 2 bad input, 3 a device or driver failure.
    """
