"""rawconv replay"""

from typing import Any

import click

from rawconv.cli import common, launch_options
from rawconv.verify.replay import replay


@click.command()
@click.argument("capture", type=click.Path())
@click.option("--module", metavar="FILE", help="A new build of the kernel, to run instead of the captured one.")
@launch_options.checking
@common.device_option
@common.json_option
@click.pass_context
def command(ctx: click.Context, /, capture: str, **options: Any) -> None:
    """Run a saved launch again, and compare its results with the saved ones.

    A capture holds code, and this runs it: replay only files that you would trust as programs.
    """
    report = replay(capture, options["device"], options["module"], check=False, **launch_options.of(options))
    launch_options.finish(ctx, report, options)
