"""rawconv devices"""

import dataclasses

import click

from rawconv.cli import common
from rawconv.errors import DeviceError
from rawconv.runtime.core import discovery


@click.command("devices")
@common.json_option
def command(as_json: bool) -> None:
    """List the devices found, and say why a driver did not load.

    The exit code is 3 if a driver is installed and fails.
    """
    findings = discovery.survey()
    devices = {discovery.spec_of(info.kind, info.index): info for found in findings for info in found.devices}
    if as_json:
        listed = [
            {"device": spec, **dataclasses.asdict(info), "emulated": info.emulated} for spec, info in devices.items()
        ]
        missing = [
            {"kind": found.kind, "failed": found.failed, "reason": str(found.error)}
            for found in findings
            if found.error
        ]
        common.print_json({"devices": listed, "unavailable": missing})
    else:
        header = ("device", "name", "target", "driver", "memory", "multiprocessors")
        rows = [
            (spec, info.name, info.target, info.driver, common.byte_size(info.memory), info.multiprocessors)
            for spec, info in devices.items()
        ]
        common.echo(common.table(header, rows, right=("memory", "multiprocessors")))
        for found in findings:
            if found.error:
                common.echo(f"{found.kind}: {'FAILED' if found.failed else 'none'}: {found.error}")
    if any(found.failed for found in findings):
        raise click.exceptions.Exit(DeviceError.exit_code)
