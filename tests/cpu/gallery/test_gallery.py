"""Each planted bug is named, at a line of its own kernel, and its repaired twin is quiet."""

import json
import re

import pytest

import rawconv as rc
from tests.cpu.gallery.bugs import BUGS, FOLDER, SOURCES, launch
from tools.compare_sanitizer import table

# These end the launch.
FATAL = {
    "past_the_end": "out-of-bounds read",
    "misaligned_vector": "misaligned read",
    "parity_not_flipped": "phase 2 .* cannot complete",
    "too_many_bytes_expected": "512 bytes where 1024 are expected",
}

each_bug = pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)


def test_no_kernel_is_left_out():
    assert len(BUGS) == sum((FOLDER / source).read_text().count("BUG(") for source in SOURCES) >= 40


@each_bug
def test_the_mistake_is_named(hopper_cpu, bug):
    with pytest.raises(rc.KernelError) as caught, rc.sanitize():
        launch(hopper_cpu, bug, fixed=False)
    findings = re.split(r"\n(?! )", str(caught.value))
    opening = f"{bug.name}: .*{FATAL[bug.name]}" if bug.name in FATAL else f"{bug.kind}: "
    named = [text for text in findings if re.match(opening, text)]
    assert named, findings
    assert set(map(int, re.findall(rf"{bug.source}:(\d+)", named[0]))) & set(bug.lines), named[0]


@each_bug
def test_its_twin_is_quiet(hopper_cpu, bug):
    with rc.sanitize():
        launch(hopper_cpu, bug, fixed=True)
    launch(hopper_cpu, bug, fixed=True)


def test_the_manuals_table_is_current():
    verdicts = json.loads((FOLDER / "sanitizer.json").read_text())
    assert table(verdicts) in (FOLDER.parents[2] / "docs" / "cpu.md").read_text()


def test_an_overrun_names_the_array_as_its_source_does(hopper_cpu):
    with rc.sanitize(check=False) as findings:
        launch(hopper_cpu, next(bug for bug in BUGS if bug.name == "passed_pointer"), fixed=False)
    assert [finding.message.partition("\n")[0] for finding in findings] == [
        "passed_pointer: out-of-bounds access to byte 512 of the 512-byte shared array a"
    ]
