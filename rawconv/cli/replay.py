"""rawconv replay"""

from typing import Any

import click

from rawconv.cli import common, launch_options
from rawconv.tuning.timing import bench
from rawconv.verify.capture import staged
from rawconv.verify.export import export
from rawconv.verify.replay import read_with, replay


@click.command()
@click.argument("capture", type=click.Path())
@click.option("--module", metavar="FILE", help="A new build of the kernel, to run instead of the captured one.")
@launch_options.checking
@click.option("--guard", is_flag=True, help="Run it several times, to find races and reads outside its memory too.")
@click.option("--time", "timed", is_flag=True, help="Time it, if it passes.")
@click.option(
    "--export", "folder", metavar="FOLDER", help="Run nothing; write a reproducer that needs only the driver."
)
@common.device_option
@common.json_option
@click.pass_context
def command(ctx: click.Context, /, capture: str, **options: Any) -> None:
    """Run a saved launch again, and compare its results with the saved ones.

    A capture holds code, and this runs it: replay only files that you would trust as programs.
    """
    device, module = options["device"], options["module"]
    if options["folder"]:
        source = export(read_with(capture, module), options["folder"])
        if options["as_json"]:
            common.print_json({"source": str(source)})
        else:
            common.echo(f"Wrote {source}, whose first lines say how to build it.")
        return
    report = replay(capture, device, module, guard=options["guard"], check=False, **launch_options.of(options))
    timing = bench(staged(read_with(capture, module), device)) if report and options["timed"] else None
    launch_options.finish(ctx, report, options, timing)
