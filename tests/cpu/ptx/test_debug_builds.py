"""With -G, right code is still quiet, and a mistake is still named by the user's own lines."""

import re

import pytest

import rawconv as rc
from tests.cpu.ptx.kernel_cases import FOLDER

SOURCE = FOLDER / "debug.cu"
MARKS = {str(number): line.rpartition("// ")[2] for number, line in enumerate(SOURCE.read_text().splitlines(), 1)}


@pytest.fixture(scope="module")
def run(cpu):
    module = cpu.load(rc.compile(SOURCE, target="sm_80", options=["-G"]))

    def run(name):
        y = cpu.zeros(64, "i")
        module.kernel(name, "int* y")[1, 64](y)
        return y.numpy().tolist()

    return run


def marked_lines(message):
    """For each instruction that it names, the comments of its source lines."""
    places = re.findall(r"PTX line \d+ \((.*?)\): ", message)
    return [[MARKS[line] for line in re.findall(r"debug\.cu:(\d+)", place)] for place in places]


def test_right_code_is_quiet(run):
    with rc.sanitize():
        assert run("copies_a_struct") == list(range(0, 128, 2))
        assert run("swaps_in_a_loop")[0] == 64


def test_a_fault_in_the_toolkit_names_the_calls_that_led_to_it(run):
    with pytest.raises(rc.KernelError, match=r"out-of-bounds(?s:.*), called at .*atom") as caught:
        run("counts_too_far")
    assert marked_lines(str(caught.value)) == [["counts", "overruns"]]


@pytest.mark.parametrize(
    ("name", "kind", "lines"),
    [
        ("stores_what_was_never_set", "uninitialised", [["stores"]]),
        ("zeroes_while_counting", "global-race", [["zeroes"], ["counts", "races"]]),
    ],
)
def test_a_finding_names_its_lines(run, name, kind, lines):
    with rc.sanitize(check=False) as findings:
        run(name)
    assert [(finding.kind, marked_lines(finding.message)) for finding in findings] == [(kind, lines)]
