"""Save a launch, with all that it needs, to one file."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rawconv.errors import DeviceError
from rawconv.verify import capture_file, options
from rawconv.verify.case import arguments, recording
from rawconv.verify.case.arguments import Launchable


def capture(
    path: str | os.PathLike[str], launch: Launchable, *args: Any, kwargs: Mapping[str, Any] | None = None
) -> Path:
    """Run `launch(*args, **kwargs)` once, and save its code, its arguments, and its buffers before and after.

    If the kernel faults, the file is still written, without results, so that the fault can be replayed.
    """
    options.check_path(path)
    call = arguments.prepare(launch, args, kwargs)
    recorded = recording.record(launch, call)
    for note in recorded.case.notes:
        warnings.warn(f"{recorded.case.name}: {note}", stacklevel=2)
    try:
        launch(*call.args, **call.kwargs)
        results = recorded.download()
    except DeviceError as error:
        capture_file.write(path, recorded.case)
        raise arguments.naming(recorded.case.name, error) from None
    capture_file.write(path, dataclasses.replace(recorded.case, results=results))
    call.download([found.source for found in call.arrays if not found.const])
    return Path(path)


def capture_unrun(
    path: str | os.PathLike[str], launch: Launchable, *args: Any, kwargs: Mapping[str, Any] | None = None
) -> None:
    """Save a launch without running it, and so without results."""
    capture_file.write(path, recording.record(launch, arguments.prepare(launch, args, kwargs)).case)
