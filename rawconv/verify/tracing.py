"""RAWCONV_TRACE prints every launch, and RAWCONV_CAPTURE saves each to a folder."""

import dataclasses
import fnmatch
import itertools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rawconv.abi.types import Array, Integer, Pointer, Scalar, Struct, Type, Vector
from rawconv.errors import ArgumentError, Error
from rawconv.numerics import dtypes
from rawconv.runtime import tensor_maps
from rawconv.runtime.interop import foreign
from rawconv.runtime.launching import observers
from rawconv.runtime.launching.observers import Launch
from rawconv.runtime.pointers import ptr
from rawconv.text import printable
from rawconv.verify import capture_file
from rawconv.verify.case import TENSOR_MAP_SIZE, arguments, recording

DEFAULT_CAPTURE_LIMIT = 100
BYTES_SHOWN = 32
ITEMS_SHOWN = 16
LONGEST_FILE_NAME = 80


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
    kernel, config = launch.kernel, launch.config
    settings = [f"grid={config.grid}", f"block={config.block}"]
    settings += [
        f"{name}={value}"
        for name in ("shared", "cluster", "cooperative", "overlap")
        if (value := getattr(config, name))
    ]
    settings += [f"stream={launch.stream:#x}"] if launch.stream else []
    values = []
    for param, given in zip(kernel.params, launch.args or [None] * len(kernel.params), strict=True):
        shown = _decode(param.type, launch.data[param.offset :][: param.size], given)
        values.append(f"{param.name}={shown}" if param.name else shown)
    return f"{kernel.device} {kernel.signature.short_name}[{', '.join(settings)}]({', '.join(values)})"


def _decode(kind: Type, data: bytes, given: Any) -> str:
    given = given.target if isinstance(given, ptr) else given
    if len(data) == TENSOR_MAP_SIZE and (found := tensor_maps.find(data)):
        recipe = found.recipe
        return f"{recipe['kind']} map of {recipe['dtype']}{recipe['shape']} at {found.address:#x}, box {recipe['box']}"
    number = int.from_bytes(data, "little")
    if array := foreign.describe(given):
        return f"{array.dtype}{list(array.shape)} at {number:#x}"
    if isinstance(kind, Pointer):
        return f"{number:#x}" if number else "null"
    if isinstance(kind, Scalar):
        return str(np.frombuffer(data, dtypes.resolve(kind.dtype))[0])
    if isinstance(kind, Integer):
        plausible = kind.maybe_pointer and number in recording.PLAUSIBLE_ADDRESSES
        return f"{number:#x}" if plausible else str(int.from_bytes(data, "little", signed=True))
    if isinstance(kind, Struct):
        fields = given if isinstance(given, dict) else {}
        members = (
            f"{m.name}={_decode(m.type, data[m.offset :][: m.type.size], fields.get(m.name))}" for m in kind.fields
        )
        return f"{{{', '.join(members)}}}"
    if isinstance(kind, Array | Vector):
        size = kind.element.size
        items = [_decode(kind.element, data[i * size :][:size], None) for i in range(min(kind.count, ITEMS_SHOWN))]
        return f"[{', '.join(items)}{', ...' * (kind.count > ITEMS_SHOWN)}]"
    if isinstance(given, np.generic):
        return str(given)
    return f"<{len(data)} bytes {data[:BYTES_SHOWN].hex()}{'...' * (len(data) > BYTES_SHOWN)}>"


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
        safe_name = re.sub(r"\W+", "_", name, flags=re.ASCII)[:LONGEST_FILE_NAME]
        path = self._folder / f"{os.getpid()}-{number:04}-{safe_name}.rcap"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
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
