"""A diagnosis agrees with the report beside it."""

import numpy as np
import pytest

import rawconv as rc

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((256, 1024)), RNG.standard_normal((1024, 64))
EXACT = X @ W


@pytest.mark.parametrize(
    ("rows", "kind"),
    [(np.arange(201, 256), "one-range"), (np.sort(RNG.permutation(256)[:150]), "some-slices")],
)
def test_a_term_that_some_rows_lack_is_not_blamed_on_precision(rows, kind):
    got = EXACT.copy()
    got[rows] -= X[rows, :1] @ W[:1]
    assert rc.compare(got.astype("f2"), EXACT, rtol=2e-3, atol=2e-3).kinds == (kind,)


def test_scattered_faults_among_right_elements_are_not_either():
    got = EXACT + (np.random.default_rng(1).random(EXACT.shape) < 0.2) * X[:, :64]
    assert rc.compare(got.astype("f2"), EXACT, rtol=2e-3, atol=2e-3).kinds == ()


def test_a_tolerance_below_half_a_unit_is_named():
    got = EXACT.astype("f2")
    report = rc.compare(got, EXACT, atol=1e-3)
    assert "tight-tolerance" in report.kinds and "below half a unit of float16, which is 0.0" in str(report)
    assert "tight-tolerance" not in rc.compare(got + 1, EXACT, atol=0.1).kinds


def test_a_failure_is_not_called_inconclusive():
    report = rc.compare(EXACT + 100, EXACT, atol=30)
    assert "loose-bound" in report.kinds and "inconclusive" not in str(report)
