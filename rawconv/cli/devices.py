"""rawconv devices"""

import dataclasses

import click

from rawconv.cli import common
from rawconv.errors import DeviceError, NoDeviceError
from rawconv.runtime.core import discovery


@click.command("devices")
@common.json_option
def command(as_json: bool) -> None:
    """List the devices found, and say why a driver did not load.

    The exit code is 3 if a driver is installed and fails.
    """
    survey = discovery.survey()
    devices = survey.devices
    missing = [
        {"kind": kind, "failed": not isinstance(error, NoDeviceError), "reason": str(error)}
        for kind, error in survey.errors
    ]
    if as_json:
        listed = [
            {"device": spec, **dataclasses.asdict(info), "emulated": info.emulated} for spec, info in devices.items()
        ]
        common.print_json({"devices": listed, "unavailable": missing})
    else:
        header = ("device", "name", "target", "driver", "memory", "multiprocessors")
        rows = [
            (spec, info.name, info.target, info.driver, common.byte_size(info.memory), info.multiprocessors)
            for spec, info in devices.items()
        ]
        common.echo(common.table(header, rows, right=("memory", "multiprocessors")))
        for entry in missing:
            common.echo(f"{entry['kind']}: {'FAILED' if entry['failed'] else 'none'}: {entry['reason']}")
    if any(entry["failed"] for entry in missing):
        raise click.exceptions.Exit(DeviceError.exit_code)
