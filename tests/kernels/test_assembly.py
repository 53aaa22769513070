"""NVIDIA's own assembler on every PTX file that ships: no errors, no spills and no serialised wgmma."""

import functools
import os
import re
import subprocess
from importlib import metadata

import pytest

from rawconv.kernels import sources
from tools import build_objects

ASSEMBLERS = {"12.4": "nvidia-cuda-nvcc-cu12", "13.0": "nvidia-cuda-nvcc"}
LATER_CHIPS = ("sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
SERIALISED_WGMMA = r"C75(10|15)|serializ"


@functools.cache
def ptxas(release):
    try:
        package = metadata.distribution(ASSEMBLERS[release])
    except metadata.PackageNotFoundError:
        return None
    programs = [file for file in package.files if file.name == "ptxas"] if package.version.startswith(release) else []
    return str(package.locate_file(programs[0])) if programs else None


def faults(path, release, chip):
    if not ptxas(release):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {ASSEMBLERS[release]} {release}")
    command = [ptxas(release), f"-arch={chip}", "-v", "-o", os.devnull, path]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    assert result.returncode == 0, result.stdout
    assert "bytes spill stores" in result.stdout
    wrong = re.compile(rf"\b[1-9]\d* bytes spill|{SERIALISED_WGMMA}|warning")
    return [line for line in result.stdout.splitlines() if wrong.search(line)]


def assemblies():
    """Both releases for the chip that a file names. bf16 differs from fp16 in no register, so it skips later chips."""
    for source in build_objects.shipped():
        if sources.is_amd(source):
            continue
        runs = [(release, source.target) for release in ASSEMBLERS]
        if source.name.startswith("portable") and "bf16" not in source.name:
            runs += [("13.0", chip) for chip in LATER_CHIPS]
        for release, chip in runs:
            yield pytest.param(source, release, chip, id=f"{source.name}-{release}-{chip}")


@pytest.mark.parametrize(("source", "release", "chip"), list(assemblies()))
def test_assembles_cleanly(source, release, chip):
    assert faults(sources.object_path(source), release, chip) == []


def test_a_spill_is_noticed(tmp_path):
    text = (sources.ROOT / "ptx/sm_80/portable_igemm_fp16_128x64.ptx").read_text()
    (tmp_path / "tight.ptx").write_text(text.replace(".minnctapersm 2", ".minnctapersm 5"))
    assert "spill" in "".join(faults(tmp_path / "tight.ptx", "13.0", "sm_80"))


def test_a_serialised_wgmma_is_noticed(tmp_path):
    """A sum is changed while a wgmma that writes it is still in flight."""
    text = (sources.ROOT / "ptx/sm_90a/hopper_shift_fp16_k256_c2.ptx").read_text()
    product = re.search(r"(?m)^.*wgmma\.mma_async\S* \{(%f\d+).*$", text)
    meddling = f"{product[0]}\nadd.f32 {product[1]}, {product[1]}, {product[1]};"
    (tmp_path / "serial.ptx").write_text(text.replace(product[0], meddling))
    assert re.search(SERIALISED_WGMMA, "".join(faults(tmp_path / "serial.ptx", "12.4", "sm_90a")))
