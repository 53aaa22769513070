import re
import subprocess

import pytest

import rawconv as rc
from rawconv.abi.spelling import spell
from rawconv.abi.types import Opaque, Pointer
from rawconv.objects.amd_targets import PROCESSORS
from rawconv.objects.lookup import find_kernel
from tests.objects import building, signatures
from tools.check_packages import disagreements

GENERATED = signatures.generate(12, seed=3, vectors=False, large=False)
SOURCE = signatures.source(GENERATED)


@pytest.mark.parametrize(
    ("version", "target", "linked"),
    [
        (3, "gfx908:sramecc+:xnack-", True),
        (4, "gfx90a:xnack+", False),
        (5, "gfx942:sramecc-", True),
        (5, "gfx1100", False),
        (6, "gfx950", True),
        (6, "gfx11-generic", True),
    ],
)
def test_generated_signatures_agree_with_llvm_readelf(version, target, linked):
    building.tool("llvm-readelf")
    (image,) = rc.read(building.hsaco(SOURCE, target, version=version, linked=linked)).images
    assert (image.format, image.target, image.version) == ("hsaco", target, str(version))
    assert disagreements(image) == []
    for generated in GENERATED:
        explicit = find_kernel(image.kernels, generated.name).explicit
        assert [param.size for param in explicit] == [ctype.size for ctype in generated.types]
        if not generated.is_extern_c:
            assert [spell(param.type) for param in explicit] == [ctype.spelled for ctype in generated.types]


def test_v2_offsets_are_those_that_the_same_compiler_states_in_v3():
    old, new = (rc.read(building.hsaco(SOURCE, "gfx900:xnack-", version=version)).images[0] for version in (2, 3))
    assert (old.version, old.target) == ("2", "gfx900:xnack-")
    assert old.kernels.keys() == new.kernels.keys()
    for name, kernel in old.kernels.items():
        assert kernel.params == new.kernels[name].params
        assert (kernel.max_threads, kernel.resources.shared) == (1024, new.kernels[name].resources.shared)


def test_hidden_arguments_follow_the_explicit_ones():
    kernel = rc.read(building.hsaco()).images[0].kernels["saxpy"]
    assert (kernel.size, kernel.segment_size, kernel.max_threads, kernel.resources.shared) == (28, 288, 256, 400)
    assert (kernel.params[4].offset, kernel.params[4].hidden, kernel.params[4].kind) == (
        32,
        True,
        "hidden_block_count_x",
    )


def test_handwritten_metadata_is_believed_only_about_pointers():
    image = rc.read(building.padded_hsaco()).images[0]
    kernel = image.kernels["kernel"]
    called = [param for param in kernel.params if not param.is_pad]
    assert [(p.name, p.type) for p in called] == [("out", Pointer()), ("alpha", Opaque(4)), ("count", Opaque(4))]
    assert (image.target, kernel.size, kernel.segment_size, kernel.required_block) == ("gfx942", 36, 64, (256, 1, 1))


def test_processor_numbers_are_those_of_llvm(tmp_path):
    data = bytearray(building.padded_hsaco())
    for number in PROCESSORS:
        data[0x30] = number
        (tmp_path / str(number)).write_bytes(data)
    command = [building.tool("llvm-readelf"), "--file-header", *map(str, PROCESSORS)]
    listing = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    theirs = [re.search(r"gfx[\w-]+|$", flags).group() for flags in re.findall(r"Flags:.*", listing)]
    dropped_by_llvm = ("gfx940", "gfx941")
    assert theirs == ["" if name in dropped_by_llvm else name for name in PROCESSORS.values()]


def test_overlapping_arguments_are_refused():
    arguments = [".offset: 0, .size: 8, .value_kind: by_value", ".offset: 4, .size: 4, .value_kind: by_value"]
    with pytest.raises(rc.FormatError, match="HSACO: kernel kernel: argument 2 at offset 4 overlaps"):
        rc.read(building.handwritten_hsaco("kernel", arguments, 8))
