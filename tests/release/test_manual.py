"""The manual's code runs, its links lead somewhere, and the examples work."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_ELSEWHERE = {"gallery.py"}  # by tests/verify/test_gallery.py, a fault at a time
EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if path.name not in RUN_ELSEWHERE]

_PYTHON_BLOCK = re.compile(r"(?ms)^(<!-- needs: gpu -->\n)?```python\n(.*?)^```$")
_ANY_BLOCK = re.compile(r"(?ms)^```.*?^```$")


class Block(NamedTuple):
    line: int
    code: str
    needs_gpu: bool


def blocks(page):
    text = page.read_text(encoding="utf-8")
    found = [Block(text.count("\n", 0, at.start(2)), at[2], bool(at[1])) for at in _PYTHON_BLOCK.finditer(text)]
    assert len(found) == text.count("```python"), f"{page.name} has a block that is indented or not closed"
    return found


def as_script(chosen, folder):
    """The blocks on their own lines, so that a traceback's line numbers are the page's."""
    code = ""
    for block in chosen:
        code += "\n" * (block.line - code.count("\n")) + block.code
    script = folder / "page.py"
    script.write_text(code, encoding="utf-8")
    return script


def run(script, folder, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, sys.path)])} | variables
    done = subprocess.run([sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def name_of(path):
    return path.name


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
def test_the_code_runs_on_the_cpu_device(page, tmp_path):
    chosen = [block for block in blocks(page) if not block.needs_gpu]
    if any("import torch" in block.code for block in chosen):
        pytest.importorskip("torch")
    run(as_script(chosen, tmp_path), tmp_path, RAWCONV_DEVICE="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("page", [page for page in PAGES if any(b.needs_gpu for b in blocks(page))], ids=name_of)
def test_the_code_that_needs_a_gpu_runs_after_the_first_block(page, device, tmp_path):
    if device.info.kind != "cuda" or int(device.info.target.removeprefix("sm_")) < 90:
        pytest.skip("needs an NVIDIA GPU of sm_90 or later")
    first, *others = blocks(page)
    chosen = [first, *(block for block in others if block.needs_gpu)]
    if any("torchvision" in block.code for block in chosen):
        pytest.importorskip("torchvision")
    run(as_script(chosen, tmp_path), tmp_path, RAWCONV_NO_COMPILE="1")


@pytest.mark.parametrize("example", EXAMPLES, ids=name_of)
def test_the_example_runs(example, tmp_path):
    run(example, tmp_path)


def prose(page):
    return _ANY_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ +(.+)$", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_files_that_it_names_exist(page):
    text = page.read_text(encoding="utf-8")
    named = re.findall(r"(?<![\w/.-])((?:rawconv|tools|tests|examples|ptx|hsaco)/[\w/.-]*\w)(?![\w*<])", text)
    assert sorted({name for name in named if not (ROOT / name).exists()}) == []


def test_the_readme_lists_every_page():
    readme, *manual = PAGES
    assert {f"docs/{page.name}" for page in manual} <= set(links(readme))


def test_every_environment_variable_is_listed():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "rawconv").rglob("*.py"))
    listed = re.findall(r"(?m)^\| `(RAWCONV_\w+)", (ROOT / "docs" / "formats.md").read_text(encoding="utf-8"))
    assert set(re.findall(r'"(RAWCONV_\w+)"', source)) == set(listed)
