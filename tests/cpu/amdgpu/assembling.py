"""Hand-written instructions: on the registers of two waves, or as a whole kernel."""

import functools
import tempfile
import types
from pathlib import Path

import numpy as np

from rawconv.cpu.amdgpu import mode as modes
from rawconv.cpu.amdgpu.chips import CHIPS
from rawconv.cpu.amdgpu.decoding.decoder import decode
from rawconv.cpu.amdgpu.decoding.instruction import EXEC
from rawconv.cpu.amdgpu.instructions import steps
from rawconv.cpu.amdgpu.waves import Waves, pack_mask
from tests.amd.rig import toolchain

USUAL_MODE = modes.DENORMAL_BITS | modes.DX10_CLAMP | modes.IEEE


def _assembler(chip, *options):
    program = toolchain.objdump().replace("objdump", "mc")
    processor, *features = chip.split(":")
    settings = (f"-mattr={feature[-1]}{feature[:-1]}" for feature in features)
    return program, "-triple=amdgcn-amd-amdhsa", f"-mcpu={processor}", *settings, *options


@functools.cache
def assemble(chip, text, width=None):
    """The decoded instructions."""
    is_wide = width == 64 and CHIPS[chip].is_rdna
    listing = toolchain.run(*_assembler(chip, "-show-encoding", *["-mattr=+wavefrontsize64"] * is_wide), input=text)
    encodings = (line.partition("encoding: [")[2].rstrip("]") for line in listing.splitlines())
    return [decode(CHIPS[chip], bytes(int(byte, 16) for byte in each.split(",")), 0) for each in encodings if each]


class Registers:
    """`v[n]` and `s[n]` are those of the second wave. The first is elsewhere, and must stay as it is."""

    def __init__(self, chip, width=None, mode=USUAL_MODE, enabled=True):
        self.chip, self.width, self.mode = CHIPS[chip], width or CHIPS[chip].wave_size, mode
        self.waves = Waves(types.SimpleNamespace(shape=(2, self.width)), self.width, 0, [range(512)])
        self.waves.scalar[EXEC : EXEC + self.width // 32] = pack_mask(np.broadcast_to(enabled, self.waves.shape))
        self.waves.activate(np.array([[False], [True]]))
        self.v, self.s = self.waves.vector[:, 1], self.waves.scalar[:, 1, 0]

    def run(self, *instructions):
        """Text, or decoded instructions."""
        if isinstance(instructions[0], str):
            instructions = assemble(self.chip.name, "\n".join(instructions), self.width)
        other = self.waves.vector[:512, 0].copy(), self.waves.scalar[:, 0].copy()
        with np.errstate(all="ignore"):
            for instruction in instructions:
                steps.build(instruction, self.chip, self.mode, self.width)(self.waves)
        assert np.array_equal(other[0], self.waves.vector[:512, 0]) and np.array_equal(
            other[1], self.waves.scalar[:, 0]
        )
        return self


_KERNEL = """
.text
.globl k
.p2align 8
.type k,@function
k:
{prologue}
{body}
s_endpgm
.rodata
.p2align 6
.amdhsa_kernel k
{directives}
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
- {{.name: k, .symbol: k.kd, .kernarg_segment_size: 16, .kernarg_segment_align: 8, .group_segment_fixed_size: 4096,
   .private_segment_fixed_size: 0, .wavefront_size: 64, .sgpr_count: 32, .vgpr_count: 16,
   .max_flat_workgroup_size: 256, .args: [
     {{.name: x, .offset: 0, .size: 8, .value_kind: global_buffer, .address_space: global}},
     {{.name: y, .offset: 8, .size: 8, .value_kind: global_buffer, .address_space: global}}]}}
.end_amdgpu_metadata
"""
PROLOGUE = "s_load_dwordx4 s[8:11], s[0:1], 0\nv_lshlrev_b32 v1, 2, v0\ns_waitcnt lgkmcnt(0)"
_DIRECTIVES = {
    **{"user_sgpr_kernarg_segment_ptr": 1, "group_segment_fixed_size": 4096},
    **{"next_free_vgpr": 16, "next_free_sgpr": 32},
}


def kernel_image(body, chip="gfx942", prologue=PROLOGUE, **directives):
    """k(x, y), for CDNA. After the prologue s[8:9] is x, s[10:11] is y, and v1 is 4 * the thread's number."""
    given = _DIRECTIVES | ({} if chip == "gfx908" else {"accum_offset": 16}) | directives
    lines = "\n".join(f".amdhsa_{name} {value}" for name, value in given.items())
    text = _KERNEL.format(prologue=prologue, body=body, directives=lines)
    with tempfile.TemporaryDirectory() as folder:
        unlinked, linked = Path(folder, "k.o"), Path(folder, "k.hsaco")
        toolchain.run(*_assembler(chip, "-filetype=obj", "-o", unlinked), input=text)
        toolchain.zig("ld.lld", "-shared", unlinked, "-o", linked)
        return linked.read_bytes()
