"""The gallery of planted bugs, as its sources describe it."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

import rawconv as rc

FOLDER = Path(__file__).parent
_ENTRY = re.compile(r"^// ([\w-]+): (.*)\n\w*BUG\((\w+)\)(?s:.*?)\}\n(?=\n|\Z)", re.MULTILINE)


class Bug(NamedTuple):
    name: str
    kind: str
    mistake: str
    source: str
    lines: range


def _bugs_in(source):
    text = (FOLDER / source).read_text()
    for match in _ENTRY.finditer(text):
        first, last = (text.count("\n", 0, position) + 1 for position in match.span())
        yield Bug(match[3], match[1], match[2], source, range(first, last))


SOURCES = ("block.cu", "grid.cu", "hopper.cu")
BUGS = [bug for source in SOURCES for bug in _bugs_in(source)]


@functools.cache
def compiled(source, fixed):
    return rc.compile(FOLDER / source, target="sm_90a", defines={"FIXED": int(fixed)}, options=["-lineinfo"])


def launch(device, bug, fixed):
    x = device.array(np.linspace(-1, 1, 4096, dtype="f"))
    y, flags = device.zeros(1024, "f"), device.zeros(4, "i")
    kernel = device.load(compiled(bug.source, fixed)).kernel(bug.name)
    kernel[2, 128](rc.ptr(x), rc.ptr(y), rc.ptr(flags), np.int32(128), rc.tensor_map(x, 128))
    device.synchronize()
