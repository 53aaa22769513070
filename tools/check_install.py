"""Install rawconv as a stranger would, and use it: a verified convolution, `inspect` and a custom launch.

    python tools/check_install.py                          # builds the wheel first
    python tools/check_install.py dist/rawconv-0.1.0.tar.gz --python python3.13
    python tools/check_install.py git+file://$PWD --lowest
    python tools/check_install.py dist/rawconv-0.1.0-py3-none-any.whl --offline --device cuda

The environment is fresh and lies outside the checkout. It gets no compiler, so only the prebuilt kernels can run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent

PTX = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry scale(.param .f32 by, .param .u64 values) {
  .reg .f32 %by, %value;
  .reg .u32 %thread;
  .reg .u64 %address;
  ld.param.f32 %by, [by];
  ld.param.u64 %address, [values];
  mov.u32 %thread, %tid.x;
  mad.wide.u32 %address, %thread, 4, %address;
  ld.f32 %value, [%address];
  mul.f32 %value, %value, %by;
  st.f32 [%address], %value;
  ret;
}
"""
LAUNCH = """
import numpy as np, rawconv as rc
dev = rc.Device()
values = dev.array(np.arange(64, dtype="f"))
dev.load("scale.ptx").kernel("scale", "float by, float* values")[1, 64](3.0, values)
rc.assert_close(values, 3 * np.arange(64, dtype="f"))
print(dev.info.name)
"""
WHEREABOUTS = (
    "import sys, numpy, rawconv; print(rawconv.__path__[0], sys.version.split()[0], numpy.__version__, sep='|')"
)
CONVOLUTION = "-n 2 -c 64 -k 64 --size 8x8 --filter 3 --padding 1 --dtype fp16 --layout nhwc --verify-all --repeats 1"


class CheckError(Exception):
    """A step that failed."""


def run(*command: str | Path, cwd: Path, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CheckError(f"{' '.join(map(str, command))} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


@dataclass(frozen=True)
class Environment:
    """A virtual environment in `folder`/env, whose programs run in `folder`."""

    folder: Path
    device: str

    def program(self, name: str) -> Path:
        return self.folder / "env" / ("Scripts" if sys.platform == "win32" else "bin") / name

    def run(self, name: str, *args: str | Path) -> str:
        kept = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHONPATH", "RAWCONV_"))}
        ours = {"RAWCONV_DEVICE": self.device, "RAWCONV_CACHE": str(self.folder / "cache"), "RAWCONV_NO_COMPILE": "1"}
        return run(self.program(name), *args, cwd=self.folder, env=kept | ours)


def build(folder: Path) -> tuple[Path, Path]:
    """The sdist, and the wheel built from it."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, CHECKOUT, cwd=folder)
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return sdist, wheel


def lowest_dependencies() -> list[str]:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [requirement.replace(">=", "==") for requirement in project["dependencies"]]


def install(environment: Environment, source: str, python: str, pins: list[str]) -> None:
    run(python, "-m", "venv", "env", cwd=environment.folder)
    environment.run("python", "-m", "pip", "install", "--no-compile", source, *pins)


def install_offline(environment: Environment, wheel: str) -> None:
    """Install the wheel alone, and borrow its dependencies from this Python's path."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=environment.folder)
    pip = (sys.executable, "-m", "pip", "--python", environment.program("python"))
    run(*pip, "install", "--no-index", "--no-deps", "--no-compile", "--ignore-installed", wheel, cwd=environment.folder)
    packages = Path(environment.run("python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    folders = [Path(entry).resolve() for entry in sys.path]
    borrowed = [str(folder) for folder in folders if folder not in (CHECKOUT, CHECKOUT / "tools")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed), encoding="utf-8")


def use(environment: Environment) -> None:
    home, python, numpy = environment.run("python", "-c", WHEREABOUTS).split("|")
    if not Path(home).resolve().is_relative_to(environment.folder):
        raise CheckError(f"rawconv was imported from {home}, not from the fresh environment")
    print(f"installed: Python {python}, NumPy {numpy}")

    (result,) = json.loads(environment.run("rawconv", "conv", *CONVOLUTION.split(), "--json"))
    if result["passed"] is not True:
        raise CheckError(f"the convolution was not verified: {result}")
    print(f"convolution verified: {result['kernel']}")

    (environment.folder / "scale.ptx").write_text(PTX, encoding="utf-8")
    (image,) = json.loads(environment.run("rawconv", "inspect", "scale.ptx", "--json"))["images"]
    layout = [(param["offset"], param["size"]) for param in image["kernels"][0]["params"]]
    if layout != [(0, 4), (8, 8)]:
        raise CheckError(f"inspect read a float and a pointer as {layout}")
    shipped = Path(home, "hsaco", "gfx942", "portable_copy.hsaco")
    if "gfx942" not in environment.run("rawconv", "inspect", shipped):
        raise CheckError(f"inspect did not name the target of {shipped}")
    print("inspect read PTX and a shipped HSACO")

    print(f"custom launch verified on {environment.run('python', '-c', LAUNCH)}")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", help="a wheel, an sdist or a git+ URL")
    parser.add_argument("--device", default="cpu", help="cpu (the default), or a CUDA device")
    parser.add_argument("--python", help="the interpreter to install for; by default this one")
    parser.add_argument("--lowest", action="store_true", help="take the oldest dependencies that are allowed")
    parser.add_argument("--offline", action="store_true", help="use this Python's dependencies, and no index")
    args = parser.parse_args(argv)
    if args.offline and (args.python or args.lowest or not (args.source or ".whl").endswith(".whl")):
        parser.error("--offline takes a wheel, and neither --python nor --lowest")

    with tempfile.TemporaryDirectory(prefix="rawconv-install-") as folder:
        environment = Environment(Path(folder).resolve(), args.device)
        try:
            source = args.source or str(build(environment.folder)[1])
            source = source if source.startswith("git+") else os.path.abspath(source)
            if args.offline:
                install_offline(environment, source)
            else:
                python = args.python or sys.executable
                python = os.path.abspath(python) if os.sep in python else python
                install(environment, source, python, lowest_dependencies() if args.lowest else [])
            use(environment)
        except (CheckError, OSError) as error:
            print(f"FAILED: {error}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
