"""Measures the shipped kernels' main loops and occupancy. `python -m tests.amd.figures` writes them to docs/amd.md."""

import collections
import re
from pathlib import Path
from typing import NamedTuple

import rawconv as rc
from rawconv.kernels import sources
from rawconv.kernels.family import Buffers
from rawconv.storage import write_atomically
from tests.amd import shipped
from tests.amd.rig.toolchain import emulated_device
from tests.kernels.checking import family_named, prebuilt_candidates

PAGE = Path(__file__).parents[2] / "docs/amd.md"
TABLE = re.compile(r"(?<=<!-- figures -->\n).*?(?=<!-- end of figures -->)", re.DOTALL)
LOOPS = [
    *(("igemm", dtype, layout) for layout in ("nhwc", "nchw") for dtype in shipped.TYPES),
    *(("tables", dtype, "nhwc") for dtype in shipped.TYPES),
    *(("shift", dtype, "") for dtype in shipped.TYPES if dtype != "int8"),
]
_SIMDS = 4  # of a compute unit, or of an RDNA workgroup processor


class Chip(NamedTuple):
    registers: int  # that the waves of a SIMD share, for each lane
    granule: int
    most_waves: int  # on a SIMD
    lds: int


CHIPS = {
    "gfx908": Chip(256, 4, 10, 64 << 10),
    "gfx90a": Chip(512, 8, 8, 64 << 10),
    "gfx942": Chip(512, 8, 8, 64 << 10),
    "gfx950": Chip(512, 8, 8, 160 << 10),
    "gfx1100": Chip(1536, 24, 16, 128 << 10),
    "gfx1201": Chip(1536, 24, 16, 128 << 10),
}
TARGETS = tuple(CHIPS)
CHIPS["gfx11-generic"] = Chip(1024, 16, 16, 128 << 10)  # its smaller chips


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


def _aligned_problem(kernel, dtype, layout, channels):
    """One workgroup's worth of outputs."""
    if kernel == "shift":
        return rc.ShiftProblem(8, channels, 64, (4, 4), [1] * channels, [-1] * channels, "zero", dtype)
    return rc.ConvProblem(1, channels, 64, (16, 8), (1, 3), pad_left=(0, 1), dtype=dtype, layout=layout)


def _profile(device, family, problem, config=None):
    """The object that runs the problem, and how often each instruction is executed by all its waves."""
    offered = prebuilt_candidates(problem, device.info, [family])
    candidate = next(candidate for _, candidate in offered if candidate.config.get("splits", 1) == 1)
    candidate = family.configured(problem, device.info, config) if config else candidate
    program, memory = family.build(problem, device, candidate.config), device.zeros(1 << 20, "uint8")
    before, profile = shipped.executed(device), collections.Counter()
    for step in program.bind(Buffers(memory.address, memory.address, memory.address + (1 << 19))):
        step.launcher(*step.args)
    for (kernel, address), waves in shipped.instructions_since(device, before).items():
        profile[kernel.reached.instructions[address].name] += waves
    return sources.object_path(candidate.sources[0]), profile


class MainLoop(NamedTuple):
    path: Path
    counts: dict[str, float]  # of each instruction, for one wave and one turn

    def total(self, *prefixes):
        return sum(count for name, count in self.counts.items() if name.startswith(prefixes))


def main_loop(target, kernel, dtype, layout):
    """What a deeper problem executes beyond a shallower one is the main loop alone, which has one barrier a turn."""
    device, family = emulated_device(target), family_named(f"portable_{kernel}")
    path, shallow = _profile(device, family, _aligned_problem(kernel, dtype, layout, 64))
    _, deep = _profile(device, family, _aligned_problem(kernel, dtype, layout, 128))
    extra = deep - shallow
    return MainLoop(
        path, {name: count / (extra["s_barrier"] + extra["s_barrier_wait"]) for name, count in extra.items()}
    )


def large_loop(target, dtype, tile):
    """The same for one of CDNA's large tiles."""
    device, family, config = emulated_device(target), family_named("amd_igemm"), {"tile": tile, "splits": 1}
    (path, shallow), (_, deep) = (
        _profile(
            device, family, rc.ConvProblem(1, c, 4, (2, 2), (2, 2), pad_left=1, dtype=dtype, layout="nhwc"), config
        )
        for c in (16, 32)
    )
    extra = deep - shallow
    return MainLoop(path, {name: count / extra["s_barrier"] for name, count in extra.items()})


def work_ratios(loop):
    """Instructions, and kilobytes from global memory, for each 524 kFLOP of a wave: 32 MFMA of 32 x 32 x 8."""
    turns = 32 / (loop.total("v_mfma_f32_32x32x8") + loop.total("v_mfma_f32_16x16x16") / 2)
    return turns * loop.total(""), turns * loop.total("buffer_load_dwordx4", "global_load_dwordx4")


def cell(loop):
    matrix, loads, lds = loop.total("v_mfma", "v_wmma"), loop.total("global_load", "buffer_load"), loop.total("ds_")
    return f"**{matrix / (loads + lds):.2f}** ({matrix:.0f} : {loads:.0f} + {lds:.0f}), {occupancy(loop.path)}"


def table():
    rows = [["Loop", *TARGETS], ["---"] * (1 + len(TARGETS))]
    for kernel, dtype, layout in LOOPS:
        cells = [cell(main_loop(target, kernel, dtype, layout)) for target in TARGETS]
        rows.append([f"{kernel} {dtype} {layout.upper()}".strip(), *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def documented(target):
    """The target's column of the table in the docs."""
    titles, _, *rows = (line.strip("| ").split(" | ") for line in TABLE.search(PAGE.read_text())[0].splitlines())
    return [row[titles.index(target)] for row in rows]


if __name__ == "__main__":
    write_atomically(PAGE, TABLE.sub(table(), PAGE.read_text()).encode())
