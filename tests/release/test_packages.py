"""The wheel and the sdist hold what they should, and the wheel works once installed."""

import importlib.util
import os
import tarfile
import zipfile
from pathlib import Path

import pytest

from tools import check_install

ROOT = Path(__file__).parents[2]
IN_CI = os.environ.get("CI") == "true"
LARGEST_WHEEL = 10_000_000


def files_under(*folders):
    found = (path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file())
    return {path.relative_to(ROOT).as_posix() for path in found if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not all(importlib.util.find_spec(name) for name in ("build", "hatchling")):
        (pytest.fail if IN_CI else pytest.skip)("needs build and hatchling")
    return check_install.build(tmp_path_factory.mktemp("dist"))


def test_the_sdist_is_the_source_tree_and_no_more(built):
    with tarfile.open(built[0]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    folders = files_under("rawconv", "ptx", "hsaco", "docs", "examples", "tests", "tools")
    assert names == folders | {".clang-format", ".gitignore", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}


def test_the_wheel_is_small_typed_and_holds_the_objects_and_their_sources(built):
    with zipfile.ZipFile(built[1]) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert names == files_under("rawconv") | {f"rawconv/{name}" for name in files_under("ptx", "hsaco")}
    assert "rawconv/py.typed" in names
    assert built[1].stat().st_size < LARGEST_WHEEL


def test_the_wheel_works_in_a_fresh_environment(built):
    """CI also fetches the dependencies afresh, which shows that the wheel declares all that it needs."""
    device = os.environ["RAWCONV_DEVICE"] if os.environ["RAWCONV_DEVICE"].startswith("cuda") else "cpu"
    assert check_install.main([str(built[1]), "--device", device, *([] if IN_CI else ["--offline"])]) == 0
