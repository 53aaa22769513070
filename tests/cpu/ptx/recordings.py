"""A GPU's outputs, as tools/record_cpu_golden.py stores them: xz of a line of JSON, then the arrays' bytes."""

import functools
import json
import lzma
from pathlib import Path

import numpy as np

import rawconv as rc

FOLDER = Path(__file__).parent / "recorded"
VERSION = 1


def encode(device: rc.Device, arrays: dict) -> bytes:
    listing = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    header = {"version": VERSION, "device": device.info.name, "driver": device.info.driver, "arrays": listing}
    return lzma.compress(json.dumps(header).encode() + b"\n" + b"".join(array.tobytes() for array in arrays.values()))


@functools.cache
def load(name):
    line, _, data = lzma.decompress((FOLDER / f"{name}.xz").read_bytes()).partition(b"\n")
    header = json.loads(line)
    assert header["version"] == VERSION
    arrays, offset = {}, 0
    for key, dtype, shape in header["arrays"]:
        arrays[key] = np.frombuffer(data, dtype, int(np.prod(shape)), offset).reshape(shape)
        offset += arrays[key].nbytes
    return arrays
