"""The .rcap format.

Eight bytes of magic, a 32-bit version, sections, and the SHA-256 of all that. A section is its stored length and its
full length (64 bits each, little-endian) and a zstd frame. The first section is JSON, and names the others by number.
"""

import dataclasses
import hashlib
import json
import mmap
import os
import re
import stat
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rawconv import host_memory
from rawconv.abi.addresses import ADDRESSES
from rawconv.abi.signature import Dim3
from rawconv.drivers.backend import LaunchConfig
from rawconv.errors import FormatError
from rawconv.numerics import dtypes
from rawconv.storage import atomic_writer
from rawconv.verify import numbers
from rawconv.verify.case import (
    ALIGNMENT,
    POINTER_SIZE,
    TENSOR_MAP_SIZE,
    Address,
    Buffer,
    Bytes,
    Case,
    Code,
    MapSlot,
    Region,
    Step,
    View,
)

MAGIC = b"\x89RCAP\r\n\x1a"
VERSION = 2  # 1 lacks `origin`, `missing` and `target`
MAX_DESCRIPTION = 64 << 20
MAX_ELEMENTS = 1 << 40
_HEADER = struct.Struct("<8sI")
_SECTION = struct.Struct("<QQ")
_DIGEST_SIZE = hashlib.sha256().digest_size
_FAST_COMPRESSION = 1
_LONGEST_FILE_NAME = 80


def path_in(folder: str | os.PathLike[str], number: int, kernel: str) -> Path:
    """Where a process saves its launch of this number."""
    name = re.sub(r"\W+", "_", kernel, flags=re.ASCII)[:_LONGEST_FILE_NAME]
    return Path(folder, f"{os.getpid()}-{number:04}-{name}.rcap")


def write(path: str | os.PathLike[str], case: Case) -> None:
    import zstandard

    blobs: list[Any] = [None]
    blobs[0] = json.dumps(_describe(case, blobs)).encode()
    compressor = zstandard.ZstdCompressor(level=_FAST_COMPRESSION)
    digest = hashlib.sha256()
    with atomic_writer(path, private=True) as file:

        def put(data: bytes) -> None:
            digest.update(data)
            file.write(data)

        put(_HEADER.pack(MAGIC, VERSION))
        for blob in blobs:
            stored = compressor.compress(blob)
            put(_SECTION.pack(len(stored), len(blob)))
            put(stored)
        file.write(digest.digest())


def read(path: str | os.PathLike[str]) -> Case:
    """The case in a file. FormatError if it is anything but a whole capture."""
    name = os.fspath(path)
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size < _HEADER.size + _DIGEST_SIZE:
            raise FormatError(f"{name} is not a capture, or is cut short")
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            blobs = _sections(content, name)
    except OSError as error:
        raise FormatError(f"cannot read {name}: {error.strerror}") from None
    try:
        return _build(json.loads(blobs[0].tobytes()), blobs)
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"{name} is not a valid capture: {type(error).__name__}: {error}") from None


def _sections(content: mmap.mmap, name: str) -> list[Bytes]:
    import zstandard

    magic, version = _HEADER.unpack(content[: _HEADER.size])
    if magic != MAGIC:
        raise FormatError(f"{name} is not a capture")
    if not 1 <= version <= VERSION:
        raise FormatError(
            f"{name} has capture format {version}, and this rawconv reads up to {VERSION}: it is newer or damaged"
        )
    end = len(content) - _DIGEST_SIZE
    with memoryview(content) as whole, whole[:end] as body:
        intact = hashlib.sha256(body).digest() == content[end:]
    if not intact:
        raise FormatError(f"{name} is damaged or cut short: its checksum does not match")

    spans, position = [], _HEADER.size
    while position + _SECTION.size <= end:
        stored, full = _SECTION.unpack(content[position : position + _SECTION.size])
        position += _SECTION.size + stored
        spans.append((position - stored, position, full))
    if position != end or not spans or spans[0][2] > MAX_DESCRIPTION:
        raise FormatError(f"{name} is not a valid capture: its sections do not add up")
    needed = sum(full for _, _, full in spans)
    if needed > host_memory.capacity():
        raise FormatError(f"{name} unpacks to {needed:,} bytes, more than this machine's memory")

    blobs = []
    for start, stop, full in spans:
        frame = content[start:stop]
        try:
            if zstandard.frame_content_size(frame) != full:
                raise FormatError(f"{name} is not a valid capture: a section has the wrong length")
            blobs.append(np.frombuffer(zstandard.ZstdDecompressor().decompress(frame), np.uint8))
        except zstandard.ZstdError as error:
            raise FormatError(f"{name} is not a valid capture: {error}") from None
    return blobs


def _describe(case: Case, blobs: list[Any]) -> dict[str, Any]:
    def store(data: bytes | Bytes) -> int:
        blobs.append(data)
        return len(blobs) - 1

    def fields(item: Buffer) -> dict[str, Any]:
        dtype = item.view.dtype
        spelled = f"V{dtype.itemsize}" if numbers.family(dtype) == "other" else dtype.name
        return vars(item) | {"view": vars(item.view) | {"dtype": spelled}}

    regions = []
    for number, region in enumerate(case.regions):
        entry = vars(region) | {"data": store(region.data)}
        if case.results is not None:
            result = case.results[number]
            entry["result"] = entry["data"] if np.array_equal(result, region.data) else store(result)
        regions.append(entry)
    steps = [
        {
            "code": step.code,
            "kernel": step.kernel,
            "config": dataclasses.asdict(step.config),
            "values": [value.hex() for value in step.values],
            "addresses": [vars(address) for address in step.addresses],
            "maps": [vars(slot) for slot in step.maps],
        }
        for step in case.steps
    ]
    return {
        "name": case.name,
        "device": case.device,
        "target": case.target,
        "codes": [{"origin": code.origin, "images": [store(image) for image in code.images]} for code in case.codes],
        "steps": steps,
        "regions": regions,
        "buffers": [fields(buffer) for buffer in case.buffers],
        "hidden": case.hidden,
        "notes": case.notes,
        "missing": case.missing,
        "finished": case.results is not None,
    }


def _number(value: Any, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{value!r:.40} is not a whole number from {low} to {high}")
    return value


def _index(value: Any, items: Sequence[Any]) -> int:
    return _number(value, 0, len(items) - 1)


def _build(entry: Any, blobs: Sequence[Bytes]) -> Case:
    def blob(number: Any) -> Bytes:
        return blobs[_index(number, blobs)]

    codes = tuple(
        Code(str(code["origin"]), tuple(blob(number).tobytes() for number in code["images"])) for code in entry["codes"]
    )
    regions = tuple(
        Region(
            blob(region["data"]),
            _number(region["misalignment"], 0, ALIGNMENT - 1),
            None if (found := region["variable"]) is None else (_index(found[0], codes), str(found[1])),
            _number(region.get("origin", 0), 0, ADDRESSES.stop),
        )
        for region in entry["regions"]
    )
    results = tuple(blob(region["result"]) for region in entry["regions"]) if entry["finished"] else None
    if results is not None and [len(result) for result in results] != [len(region.data) for region in regions]:
        raise ValueError("a result differs in size from its region")
    buffers = tuple(
        Buffer(
            str(buffer["name"]),
            _view(buffer["view"], regions),
            None if buffer["position"] is None else _number(buffer["position"], 0, MAX_ELEMENTS),
            bool(buffer["const"]),
            bool(buffer["private"]),
        )
        for buffer in entry["buffers"]
    )
    steps = tuple(_step(step, codes, regions) for step in entry["steps"])
    hidden, notes = (tuple(map(str, entry[key])) for key in ("hidden", "notes"))
    name, device, missing = str(entry["name"]), str(entry["device"]), tuple(map(str, entry.get("missing", ())))
    return Case(
        name, device, codes, steps, regions, buffers, hidden, notes, results, missing, str(entry.get("target", ""))
    )


def _view(entry: Any, regions: Sequence[Region]) -> View:
    region = _index(entry["region"], regions)
    size = len(regions[region].data)
    view = View(
        region,
        _number(entry["offset"], 0, size),
        tuple(_number(length, 0, MAX_ELEMENTS) for length in entry["shape"]),
        tuple(_number(stride, -MAX_ELEMENTS, MAX_ELEMENTS) for stride in entry["strides"]),
        dtypes.resolve(str(entry["dtype"])),
    )
    view.over(regions[region].data)  # NumPy refuses a view that leaves its region
    return view


def _dim3(entry: Any) -> Dim3:
    x, y, z = (_number(length, 0, MAX_ELEMENTS) for length in entry)
    return x, y, z


def _step(entry: Any, codes: Sequence[Code], regions: Sequence[Region]) -> Step:
    values = tuple(bytes.fromhex(value) for value in entry["values"])

    def place(slot: Any, size: int) -> tuple[int, int, int, int]:
        param, region = _index(slot["param"], values), _index(slot["region"], regions)
        at = _number(slot["at"], 0, len(values[param]) - size)
        return param, at, region, _number(slot["offset"], 0, len(regions[region].data))

    config = entry["config"]
    return Step(
        _index(entry["code"], codes),
        str(entry["kernel"]),
        LaunchConfig(
            _dim3(config["grid"]),
            _dim3(config["block"]),
            _number(config["shared"], 0, MAX_ELEMENTS),
            None if config["cluster"] is None else _dim3(config["cluster"]),
            bool(config["cooperative"]),
            bool(config["overlap"]),
        ),
        values,
        tuple(Address(*place(slot, POINTER_SIZE)) for slot in entry["addresses"]),
        tuple(MapSlot(*place(slot, TENSOR_MAP_SIZE), dict(slot["recipe"])) for slot in entry["maps"]),
    )
