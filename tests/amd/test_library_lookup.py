"""Which libamdhip64 is chosen, and what is said when there is none."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rawconv.drivers.hip import library as hip_library
from tests.amd.rig import installation

ROOT = Path(__file__).parents[2]


@pytest.fixture
def nothing_installed(monkeypatch, tmp_path):
    for variable in hip_library.ROOT_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(hip_library, "already_loaded", lambda stem: [])
    monkeypatch.setattr(hip_library, "_USUAL_ROOT", tmp_path / "opt")
    monkeypatch.setattr(hip_library, "_package_folders", lambda: [tmp_path / "torch"])


def touch(folder, *names):
    folder.mkdir(parents=True)
    for name in names:
        (folder / name).write_bytes(b"")
    return [str(folder / name) for name in names]


def test_the_order_on_linux(nothing_installed, monkeypatch, tmp_path):
    chosen = touch(tmp_path / "rocm/lib", "libamdhip64.so.7", "libamdhip64.so.5")
    usual, torch = touch(tmp_path / "opt/lib", "libamdhip64.so.6"), touch(tmp_path / "torch", "libamdhip64.so")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    by_loader = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"]
    assert list(hip_library.candidates("amdhip64", "linux")) == [*chosen, *by_loader, *usual, *torch]


def test_the_order_on_windows(nothing_installed, monkeypatch, tmp_path):
    runtime, *compilers, _ = touch(
        tmp_path / "sdk/bin", "amdhip64_6.dll", "hiprtc0604.dll", "hiprtc0602.dll", "hiprtc-builtins0604.dll"
    )
    monkeypatch.setenv("HIP_PATH", str(tmp_path / "sdk"))
    by_loader = ["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64_5.dll", "amdhip64.dll"]
    assert list(hip_library.candidates("amdhip64", "win32")) == [runtime, *by_loader]
    assert list(hip_library.candidates("hiprtc", "win32")) == [*compilers, "hiprtc.dll"]


def test_rocm_from_pip_is_searched(monkeypatch, tmp_path):
    (library,) = touch(tmp_path / "_rocm_sdk_core/lib", "libamdhip64.so.7")
    monkeypatch.syspath_prepend(tmp_path)
    assert library in hip_library.candidates("amdhip64", "linux")


def test_a_translated_message_still_means_absent(nothing_installed, monkeypatch):
    def in_german(name):
        raise OSError(f"{name}: Kann die Shared-Object-Datei nicht öffnen: Datei oder Verzeichnis nicht gefunden")

    monkeypatch.setattr(hip_library.ctypes, "CDLL", in_german)
    with pytest.raises(FileNotFoundError):
        hip_library.load("amdhip64")


def test_a_missing_library_and_a_damaged_one_are_told_apart(nothing_installed, monkeypatch, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"libabsent.* was not found .* ROCM_PATH"):
        hip_library.load("absent")
    touch(tmp_path / "rocm/lib", "libabsent.so.6")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    with pytest.raises(OSError, match=r"libabsent\.so\.6 did not load") as raised:
        hip_library.load("absent")
    assert not isinstance(raised.value, FileNotFoundError)


def python(code, **variables):
    environment = installation.environment() | variables
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_a_copy_that_is_already_loaded_wins_and_brings_its_compiler(tmp_path):
    """That is how PyTorch's copy is found: it lies on no search path."""
    libraries = installation.runtime_prefix() / "lib"
    touch(tmp_path / "lib", "libamdhip64.so.7", "libhiprtc.so.7")
    code = f"""
import ctypes
from rawconv.drivers.hip import library as hip_library
ctypes.CDLL({str(libraries / "libamdhip64.so")!r})
print(next(hip_library.candidates("amdhip64")), next(hip_library.candidates("hiprtc")))"""
    assert [Path(path).parent for path in python(code, ROCM_PATH=str(tmp_path)).split()] == [libraries.resolve()] * 2


@pytest.mark.skipif(os.path.exists("/dev/kfd"), reason="this machine has an AMD GPU")
def test_the_real_runtime_with_no_gpu():
    assert "NoDeviceError: HIP 6.3 found no AMD GPU" in python("import rawconv; rawconv.Device('hip')")
