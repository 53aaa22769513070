"""Measures the shipped kernels' main loops and occupancy. `python -m tests.amd.figures` writes them to docs/amd.md."""

import collections
import re
from pathlib import Path
from typing import NamedTuple

import rawconv as rc
from rawconv.ops import sources
from rawconv.ops.family import Buffers
from rawconv.storage import write_atomically
from tests.amd import shipped
from tests.amd.rig.backend import CARDS, emulated_device
from tests.amd.rig.toolchain import TARGETS
from tests.ops.checking import family_named, prebuilt_candidates

PAGE = Path(__file__).parents[2] / "docs/amd.md"
TABLE = re.compile(r"(?<=<!-- figures -->\n).*?(?=<!-- end of figures -->)", re.DOTALL)
TILED_FAMILIES = ("portable_igemm", "portable_tables", "portable_shift")
_SIMDS = 4  # of a compute unit, or of an RDNA workgroup processor


class Chip(NamedTuple):
    registers: int  # that the waves of a SIMD share, for each lane
    granule: int
    most_waves: int  # on a SIMD
    lds: int


CHIPS = {
    "gfx908": Chip(256, 4, 10, CARDS["gfx908"][1]),
    "gfx90a": Chip(512, 8, 8, CARDS["gfx90a"][1]),
    "gfx942": Chip(512, 8, 8, CARDS["gfx942"][1]),
    "gfx950": Chip(512, 8, 8, CARDS["gfx950"][1]),
    "gfx1100": Chip(1536, 24, 16, 128 << 10),
}


def signature_of(path):
    (signature,) = rc.read(path).images[0].kernels.values()
    return signature


def occupancy(path):
    """Waves a SIMD, as registers and LDS allow. The count of registers in an object includes the accumulators."""
    chip, signature = CHIPS[path.parent.name], signature_of(path)
    resources = signature.resources
    waves_a_group = signature.max_threads // resources.warp_size
    waves = min(chip.most_waves, chip.registers // (-(-resources.registers // chip.granule) * chip.granule))
    groups = min(waves * _SIMDS // waves_a_group, chip.lds // max(resources.shared, 1))
    return groups * waves_a_group // _SIMDS


def _aligned_problem(family, dtype, channels):
    """One workgroup's worth of outputs."""
    if family == "portable_shift":
        return rc.ShiftProblem(8, channels, 64, (4, 4), [1] * channels, [-1] * channels, "zero", dtype)
    return rc.ConvProblem(1, channels, 64, (16, 8), (1, 3), pad_left=(0, 1), dtype=dtype, layout="nhwc")


def _profile(device, family, problem):
    """The object that runs the problem, and how often each instruction is executed by all its waves."""
    _, candidate = prebuilt_candidates(problem, device.info, [family])[0]
    program, machine = family.build(problem, device, candidate.config), device.backend.machine
    memory = device.zeros(1 << 20, "uint8")
    machine.profile = profile = collections.Counter()
    try:
        for step in program.bind(Buffers(memory.address, memory.address, memory.address)):
            step.launcher(*step.args)
    finally:
        machine.profile = None
    return sources.object_path(candidate.sources[0]), profile


class MainLoop(NamedTuple):
    path: Path
    counts: dict[str, float]  # of each instruction, for one wave and one turn

    def total(self, *prefixes):
        return sum(count for name, count in self.counts.items() if name.startswith(prefixes))


def main_loop(target, family, dtype):
    """What a deeper problem executes beyond a shallower one is the main loop alone, which has one barrier a turn."""
    device = emulated_device(target)
    (path, shallow), (_, deep) = (
        _profile(device, family_named(family), _aligned_problem(family, dtype, channels)) for channels in (64, 128)
    )
    extra = deep - shallow
    return MainLoop(path, {name: count / extra["s_barrier"] for name, count in extra.items()})


def main_loops(target):
    kernels = [(family, dtype) for family in TILED_FAMILIES for dtype in shipped.TYPES]
    return [main_loop(target, *kernel) for kernel in kernels if kernel != ("portable_shift", "int8")]


def row(loop):
    matrix = loop.total("v_mfma", "v_wmma")
    names = sorted(name for name in loop.counts if name.startswith(("v_mfma", "v_wmma")))
    loads, lds = loop.total("global_load", "buffer_load"), loop.total("ds_")
    ratios = [f"{matrix / loads:.1f}", f"{matrix / (loads + lds):.2f}"] if matrix else ["", ""]
    kernel = " ".join(loop.path.stem.split("_")[1:3])
    instruction = " ".join(f"`{name}`" for name in names) or "none"
    counts = [f"{count:.0f}" for count in (matrix, loads, lds)]
    return (
        f"| {' | '.join([loop.path.parent.name, kernel, instruction, *counts, *ratios, str(occupancy(loop.path))])} |"
    )


def table():
    titles = (
        "Target",
        "Kernel",
        "Instruction",
        "Matrix",
        "Global",
        "LDS",
        "Matrix / global",
        "Matrix / memory",
        "Waves",
    )
    rows = [row(loop) for target in TARGETS for loop in main_loops(target)]
    return "\n".join([f"| {' | '.join(titles)} |", "|---" * 3 + "|--:" * (len(titles) - 3) + "|", *rows, ""])


if __name__ == "__main__":
    write_atomically(PAGE, TABLE.sub(table(), PAGE.read_text()).encode())
