"""RAWCONV_TRACE prints every launch of our own launcher, and RAWCONV_CAPTURE saves each to a folder."""

import dataclasses
import fnmatch
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path

from rawconv.errors import ArgumentError, Error
from rawconv.runtime.launching import observers
from rawconv.runtime.launching.observers import Launch
from rawconv.text import printable
from rawconv.tracing.listing import Format
from rawconv.tracing.sources import ours
from rawconv.verify import capture_file
from rawconv.verify.case import arguments, recording

DEFAULT_CAPTURE_LIMIT = 100


def install() -> None:
    if os.environ.get("RAWCONV_TRACE", "0") not in ("", "0"):
        observers.add(trace)
    if (folder := os.environ.get("RAWCONV_CAPTURE", "0")) not in ("", "0"):
        limit = os.environ.get("RAWCONV_CAPTURE_LIMIT") or str(DEFAULT_CAPTURE_LIMIT)
        if not limit.isdecimal():
            raise ArgumentError(f"RAWCONV_CAPTURE_LIMIT must be a whole number; got {limit!r}")
        observers.add(Capturer(Path(folder), os.environ.get("RAWCONV_CAPTURE_KERNEL") or "*", int(limit)))


def trace(launch: Launch) -> None:
    _say(describe(launch))


def describe(launch: Launch) -> str:
    """One line. Values are decoded from the packed bytes, so they are what the kernel gets."""
    function, shape, values, extras = ours.request_of(launch)
    return Format(function.device, function.description.signature).line(shape, launch.stream, values, extras)


class Capturer:
    """Saves each launch before it runs, so that a crash leaves its cause behind, and again with its results."""

    def __init__(self, folder: Path, pattern: str, limit: int) -> None:
        self._folder, self._pattern, self._limit = folder.absolute(), pattern, limit
        self._numbers = itertools.count(1)

    def __call__(self, launch: Launch) -> Callable[[], None] | None:
        kernel = launch.kernel
        name = kernel.signature.short_name
        if not any(fnmatch.fnmatchcase(spelling, self._pattern) for spelling in (name, kernel.name)):
            return None
        if kernel.device.captures:
            _say(f"{name} was not captured: a graph is being recorded")
            return None
        number = next(self._numbers)
        if number > self._limit:
            if number == self._limit + 1:
                _say(f"stopped capturing after {self._limit} launches; RAWCONV_CAPTURE_LIMIT raises that")
            return None
        path = capture_file.path_in(self._folder, number, name)
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ArgumentError(f"RAWCONV_CAPTURE: cannot make the folder {self._folder}: {error.strerror}") from None
        call = arguments.prepare(kernel.configured(launch.config), launch.args or ())
        recorded = recording.of_launches(name, [launch], call)
        capture_file.write(path, recorded.case)
        _say("; ".join([f"capturing {name} to {path}", *recorded.case.notes]))

        def add_results() -> None:
            try:
                results = recorded.download()
            except Error as error:
                _say(f"{path} has no results: {error}")
            else:
                capture_file.write(path, dataclasses.replace(recorded.case, results=results))

        return add_results


def _say(text: str) -> None:
    sys.stderr.write(f"rawconv: {printable(text)}\n")  # one write, so that threads do not mix their lines
    sys.stderr.flush()
