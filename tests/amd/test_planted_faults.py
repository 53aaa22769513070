"""The tests of the shipped kernels can fail: faults put into those kernels are caught."""

import dataclasses
import itertools
import re

import pytest

import rawconv as rc
from rawconv.cpu.amdgpu.backend import AmdgpuBackend
from rawconv.kernels import sources
from rawconv.runtime.device import Device
from tests.amd import shipped
from tests.kernels.checking import family_named, prebuilt_candidates
from tools import build_objects

S_BARRIER = {"gfx942": bytes.fromhex("00008abf"), "gfx1100": bytes.fromhex("0000bdbf")}
S_NOP = bytes.fromhex("000080bf")
S_SETKILL_OF_GFX9 = bytes.fromhex("00008bbf")


class Substituting(AmdgpuBackend):
    """Loads `image` in the place of whatever it is asked to load."""

    image = None

    def load(self, image):
        return super().load(dataclasses.replace(image, data=self.image))


class Igemm:
    """The fp16 implicit GEMM of one target."""

    def __init__(self, target):
        self.target, self.family = target, family_named("portable_igemm")
        forward = filter(self.family.takes, shipped.ragged_problems("fp16"))
        self.problems = list(itertools.islice(forward, 3))  # one for each main loop
        _, self.candidate = prebuilt_candidates(self.problems[0], Substituting(target).info, [self.family])[0]
        self.image = sources.object_path(self.candidate.sources[0]).read_bytes()

    def check(self, image):
        backend = Substituting(self.target)
        backend.image = image
        device = Device.from_backend(backend)
        for problem in self.problems:
            shipped.check_exactly(shipped.case(problem), device, self.family, self.candidate.config)

    def rebuilt(self, folder, header, right, wrong):
        text = (sources.ROOT / "ptx/src" / header).read_text()
        assert right in text, "the source has changed, so this fault needs another place"
        (folder / header).parent.mkdir()
        (folder / header).write_text(text.replace(right, wrong))
        return build_objects.build_hsaco(self.candidate.sources[0], [folder])


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_each_barrier_when_removed_leaves_a_race(target):
    kernel = Igemm(target)
    kernel.check(kernel.image)
    barriers = list(re.finditer(re.escape(S_BARRIER[target]), kernel.image))
    assert barriers
    for barrier in barriers:
        with pytest.raises(rc.KernelError, match="race in shared memory"):
            kernel.check(kernel.image[: barrier.start()] + S_NOP + kernel.image[barrier.end() :])


def test_a_wrong_stride_gives_wrong_bits(tmp_path):
    kernel = Igemm("gfx942")
    image = kernel.rebuilt(tmp_path, "portable/indexing.h", "at.w * image.w.stride", "at.w * image.h.stride")
    with pytest.raises(AssertionError, match="differs from the reference"):
        kernel.check(image)


def test_an_output_one_element_too_far_is_out_of_bounds(tmp_path):
    kernel = Igemm("gfx1100")
    image = kernel.rebuilt(
        tmp_path, "portable/indexing.h", "output.outer_pitch + inner", "output.outer_pitch + inner + 1"
    )
    with pytest.raises(rc.KernelError, match="out-of-bounds write"):
        kernel.check(image)


def test_an_unknown_instruction_is_not_taken_for_the_kernels_fault():
    kernel = Igemm("gfx942")
    with pytest.raises(rc.LoadError, match="s_setkill"):
        kernel.check(kernel.image.replace(S_BARRIER["gfx942"], S_SETKILL_OF_GFX9))
