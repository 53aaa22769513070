"""Every instruction against a GPU's recorded results. On a GPU, this checks that the recording still holds."""

import re

import numpy as np
import pytest

from rawconv.cpu.ptx.instructions.families import names
from tests.cpu.ptx import recordings
from tests.cpu.ptx.edge_values import columns
from tests.cpu.ptx.hopper_runs import RUNS
from tests.cpu.ptx.instructions import cases as ampere_cases
from tests.cpu.ptx.instructions import hopper_cases
from tests.cpu.ptx.instructions.runner import BLOCK, by_inputs, describe_mismatch, launch, module_text, run_cases

FAMILIES = ampere_cases.FAMILIES | hopper_cases.FAMILIES
# These give no value to record. test_control_flow.py, test_faults.py and the whole kernels run them.
WITHOUT_A_VALUE = {"bra", "brx", "call", "exit", "trap", "brkpt", "griddepcontrol", "discard"}
IN_WHOLE_KERNELS = {"wmma", "wgmma", "setmaxnreg", "mapa", "getctarank", "tensormap"}


def assert_agree(mismatches):
    found = [mismatch for mismatch in mismatches if mismatch]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("family", FAMILIES)
def test_results_are_the_gpus(h100, family):
    cases = list(FAMILIES[family]())
    recorded, results = recordings.load(family), run_cases(h100, cases)
    assert set(recorded) == set(results), "the cases changed: run tools/record_cpu_golden.py"
    assert_agree(
        describe_mismatch(case, columns(case.inputs), results[case.name], recorded[case.name]) for case in cases
    )


@pytest.mark.parametrize("sharing", [("uniform",), ("thread", "uniform"), ("uniform", "block", "thread")], ids=" ".join)
@pytest.mark.parametrize("family", FAMILIES)
def test_values_that_threads_share_give_the_same_results(cpu, family, sharing):
    """They are held as scalars or single columns, which take other paths through NumPy."""
    groups = by_inputs(FAMILIES[family]())
    plain, shared = (cpu.load(module_text(groups, how).encode()) for how in (("thread",), sharing))
    rows = np.arange(2 * BLOCK)
    sources = {"thread": rows, "uniform": rows * 0, "block": rows // BLOCK}
    for number, cases in enumerate(groups):
        for start in (0, 4, 37, -1):
            inputs = [
                np.roll(column, -start * (1 + place))[rows] for place, column in enumerate(columns(cases[0].inputs))
            ]
            seen = [column[sources[sharing[place % len(sharing)]]] for place, column in enumerate(inputs)]
            expected, got = launch(cpu, plain, number, cases, seen), launch(cpu, shared, number, cases, inputs)
            assert_agree(describe_mismatch(case, seen, got[case.name], expected[case.name]) for case in cases)


@pytest.mark.parametrize("name", RUNS)
def test_copies_and_warpgroup_products_are_the_gpus(h100, name):
    np.testing.assert_array_equal(RUNS[name](h100), recordings.load("hopper_runs")[name])


def test_every_instruction_in_the_table_has_a_case():
    text = "".join(module_text(by_inputs(family())) for family in FAMILIES.values())
    tried = set(re.findall(r"(?:^|[;{])\s*([a-z]\w*)", text, re.MULTILINE))
    assert set(names()) - tried == WITHOUT_A_VALUE | IN_WHOLE_KERNELS


def test_a_wrong_last_bit_is_noticed():
    case = next(case for case in FAMILIES["single"]() if case.name == "fma.rn.f32")
    recorded = recordings.load("single")[case.name]
    wrong = recorded.copy()
    wrong[0, -1] ^= 1
    assert "1 wrong" in describe_mismatch(case, columns(case.inputs), wrong, recorded)
