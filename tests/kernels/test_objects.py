"""The objects that ship, the tool that builds them, and how they are found."""

import dataclasses
import os
import shutil

import pytest

import rawconv as rc
from rawconv.kernels import sources
from rawconv.kernels.portable import copy, targets
from tools import build_objects

SHIPPED = build_objects.shipped()


def needs(package, release):
    try:
        build_objects.require(package, release)
    except rc.CompileError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


def test_no_object_is_stale_missing_or_left_over(capsys):
    assert build_objects.main(["--check"]) == 0, f"run tools/build_objects.py:\n{capsys.readouterr().out}"


def test_the_objects_stay_small():
    assert sum(sources.object_path(source).stat().st_size for source in SHIPPED) < 35e6


def one_of_each_file():
    """A different AMD target for each file."""
    first = {}
    for source in SHIPPED:
        first.setdefault(source.file, []).append(source)
    return [group[7 * index % len(group)] for index, group in enumerate(first.values())]


@pytest.mark.parametrize("source", one_of_each_file(), ids=build_objects.label)
def test_a_rebuild_in_another_folder_gives_the_same_bytes(source, request):
    needs(*(build_objects.ZIG if sources.is_amd(source) else build_objects.NVRTC))
    shipped = sources.object_path(source).read_bytes()
    request.getfixturevalue("tree")
    same = build_objects.build(source) == shipped
    assert same, "the compiler or its flags differ, or a path has found its way into the object"


def test_each_object_holds_one_kernel_for_its_target():
    for source in SHIPPED:
        (image,) = rc.read(sources.object_path(source)).images
        assert (len(image.kernels), image.target.partition(":")[0]) == (1, source.target), source.name
        of_amd = "6" if source.target.endswith("-generic") else "4"
        assert image.version == (of_amd if sources.is_amd(source) else sources.PTX_VERSION), source.name


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A copy of the sources, with one object."""
    for folder in ("ptx/src", "hsaco/src"):
        shutil.copytree(sources.ROOT / folder, tmp_path / folder)
    (tmp_path / "ptx/sm_80").mkdir()
    shutil.copy(sources.ROOT / "ptx/sm_80/portable_copy.ptx", tmp_path / "ptx/sm_80")
    monkeypatch.setattr(sources, "ROOT", tmp_path)
    return tmp_path


def test_an_edit_to_an_included_header_makes_an_object_stale_but_a_comment_does_not(tree, capsys):
    needs(*build_objects.NVRTC)
    header, pattern = tree / "ptx/src/common/platform.h", "ptx/sm_80/portable_copy"
    header.write_text(header.read_text() + "\n// A remark.\n")
    assert build_objects.main(["--check", pattern]) == 0
    header.write_text(header.read_text() + "\nconstexpr int kMore = 1;\n")
    assert build_objects.main(["--check", pattern]) == 1
    assert "stale: ptx/sm_80/portable_copy.ptx" in capsys.readouterr().out
    assert build_objects.main([pattern]) == 0
    assert build_objects.main(["--check", pattern]) == 0


def test_a_left_over_object_is_reported_then_removed(tree, capsys):
    (tree / "ptx/sm_80/forgotten.ptx").write_text("")
    assert build_objects.main(["--check", "forgotten"]) == 1
    assert "left over: ptx/sm_80/forgotten.ptx" in capsys.readouterr().out
    assert build_objects.main(["forgotten"]) == 0
    assert not (tree / "ptx/sm_80/forgotten.ptx").exists()


def test_a_failed_build_keeps_the_old_object(tree, capsys):
    needs(*build_objects.NVRTC)
    before = (tree / "ptx/sm_80/portable_copy.ptx").read_bytes()
    (tree / "ptx/src/portable/copy.cu").write_text("no_such_type x;")
    assert build_objects.main(["ptx/sm_80/portable_copy"]) == 1
    assert "no_such_type" in capsys.readouterr().err
    assert (tree / "ptx/sm_80/portable_copy.ptx").read_bytes() == before


def test_a_kernel_is_loaded_once(device):
    source = copy.source_for(targets.target_of(device.info))
    assert sources.load(device, source) is sources.load(device, source)


def test_without_a_compiler_only_prebuilt_objects_load(device, monkeypatch):
    monkeypatch.setenv("RAWCONV_NO_COMPILE", "1")
    source = copy.source_for(targets.target_of(device.info))
    assert not sources.can_compile(device.info)
    assert sources.prepare(source, device.info).images
    with pytest.raises(rc.CompileError, match="variant is not prebuilt"):
        sources.prepare(dataclasses.replace(source, name="variant"), device.info)


@pytest.mark.parametrize(("driver", "built"), [("12.4", ("ptx", "sm_80")), ("13.0", ("cubin", "sm_89"))])
def test_a_variant_is_compiled_to_what_the_driver_can_load(driver, built):
    needs(*build_objects.NVRTC)
    info = dataclasses.replace(rc.Device("cpu").info, kind="cuda", target="sm_89", driver=driver)
    (image,) = sources.prepare(dataclasses.replace(copy.source_for("sm_80"), name="variant"), info).images
    assert (image.format, image.target) == built
    assert image.format == "cubin" or image.version == "8.4"


def test_a_compiled_variant_is_found_again_without_a_compiler(tree, monkeypatch):
    needs(*build_objects.NVRTC)
    monkeypatch.setenv("RAWCONV_CACHE", str(tree / "cache"))
    info, variant = rc.Device("cpu").info, dataclasses.replace(copy.source_for("sm_80"), name="variant")
    assert not sources.is_cached(variant, info)
    first = sources.prepare(variant, info)
    monkeypatch.setattr(sources, "compiler", None)
    assert sources.is_cached(variant, info)
    assert sources.prepare(variant, info).images[0].data == first.images[0].data
    assert not sources.is_cached(variant, dataclasses.replace(info, target="sm_90"))
    header = tree / "ptx/src/common/platform.h"
    header.write_text(header.read_text() + "constexpr int kMore = 1;")
    assert not sources.is_cached(variant, info)
