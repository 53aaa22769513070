"""Save a launch, with all that it needs, to one file."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rawconv.errors import ArgumentError, DeviceError
from rawconv.runtime.device import Device
from rawconv.runtime.device_choice import device_for
from rawconv.verify import capture_file, options
from rawconv.verify.case import Case, arguments, recording
from rawconv.verify.case.arguments import Call, Launchable
from rawconv.verify.case.recording import Recording
from rawconv.verify.case.stage import Launches, Stage


def capture(
    path: str | os.PathLike[str], launch: Launchable, *args: Any, kwargs: Mapping[str, Any] | None = None
) -> Path:
    """Run `launch(*args, **kwargs)` once, and save its code, its arguments, and its buffers before and after.

    If the kernel faults, the file is still written, without results, so that the fault can be replayed.
    """
    options.check_path(path)
    call = arguments.prepare(launch, args, kwargs)
    saved = recording.record(launch, call)
    for note in saved.case.notes:
        warnings.warn(f"{saved.case.name}: {note}", stacklevel=2)
    try:
        launch(*call.args, **call.kwargs)
        results = saved.download()
    except DeviceError as error:
        capture_file.write(path, saved.case)
        raise arguments.naming(saved.case.name, error) from None
    capture_file.write(path, dataclasses.replace(saved.case, results=results))
    call.download([found.source for found in call.arrays if not found.const])
    return Path(path)


def recorded(
    launch: "Launchable | str | os.PathLike[str]", args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
) -> tuple[Call, Recording]:
    """A call as a case. A capture's path stands for a launch with all its arguments, on the default device."""
    if isinstance(launch, str | os.PathLike):
        case = dataclasses.replace(read_alone(launch, args, kwargs), results=None)
        return Call(Device(), {}, single=True), Recording(case, None, (None,) * len(case.buffers), ())
    call = arguments.prepare(launch, args, kwargs)
    return call, recording.record(launch, call)


def read_alone(path: str | os.PathLike[str], args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> Case:
    if args or kwargs:
        raise ArgumentError("a capture holds its own arguments, and takes no others")
    return capture_file.read(path)


def staged(case: Case, device: Device | str | None = None) -> Launches:
    """The case in fresh memory, as a launch that takes no arguments."""
    stage = Stage(device_for([code.read() for code in case.codes], device, case.target), case)
    stage.restore()
    return dataclasses.replace(stage.launches, kept=stage)


def capture_unrun(
    path: str | os.PathLike[str], launch: Launchable, *args: Any, kwargs: Mapping[str, Any] | None = None
) -> None:
    """Save a launch without running it, and so without results."""
    capture_file.write(path, recording.record(launch, arguments.prepare(launch, args, kwargs)).case)
