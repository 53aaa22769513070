"""Fit the rates of rawconv/kernels/hopper/cost.py to the trials that tools/benchmark.py recorded, and print them.

    python -m tools.fit_cost_model [RESULTS.jsonl]

It needs SciPy, and no GPU.
"""

import dataclasses
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.hopper import cost
from rawconv.ops import choices
from tools.benchmark import RESULTS, read_rows
from tools.benchmarking.cases import GROUPS, cases

Trials = list[tuple[cost.Estimated, float]]  # one problem's, with their measured times

_SHARED_ERROR_FORGIVEN = 0.7  # an error that all of a problem's candidates share does not change the choice
_SLOW_TRIALS_FADE = 2.5
_PULL_TO_OLD_RATES = 0.03


def trials_of(rows: list[dict[str, Any]]) -> list[Trials]:
    problems = {(case.group, case.name): case.problem for group in GROUPS for case in cases(group)}
    found = []
    for row in (row for row in rows if "trials" in row):
        info = DeviceInfo(**row["device"] | {name: tuple(row["device"][name]) for name in ("max_block", "max_grid")})
        offered = choices.offered(problems[row["group"], row["name"]], info)
        timed = [(each.candidate, us) for config, us in row["trials"] for each in offered if each.config == config]
        found.append([(candidate, us) for candidate, us in timed if isinstance(candidate, cost.Estimated)])
    return [trials for trials in found if trials]


def residuals(trials: Trials, rates: cost.Rates) -> np.ndarray:
    measured = np.log([us for _, us in trials])
    errors = np.log([cost.estimate_us(*candidate.basis, rates) for candidate, _ in trials]) - measured
    weights = np.exp(_SLOW_TRIALS_FADE * (measured.min() - measured))
    return np.sqrt(weights) * (errors - _SHARED_ERROR_FORGIVEN * np.average(errors, weights=weights))


def regret(problems: list[Trials], rates: cost.Rates) -> float:
    """The time of the model's choice over that of the best trial."""
    chosen = [min(trials, key=lambda trial: cost.estimate_us(*trial[0].basis, rates))[1] for trials in problems]
    return geometric_mean(us / min(us for _, us in trials) for us, trials in zip(chosen, problems, strict=True))


def main() -> None:
    problems = trials_of(read_rows(Path(sys.argv[1]) if sys.argv[1:] else RESULTS))
    old = np.log(dataclasses.astuple(cost.RATES))

    def all_residuals(logs: np.ndarray) -> np.ndarray:
        rates = cost.Rates(*np.exp(logs).tolist())
        return np.concatenate([*(residuals(trials, rates) for trials in problems), _PULL_TO_OLD_RATES * (logs - old)])

    fitted = cost.Rates(
        *np.exp(least_squares(all_residuals, old, loss="soft_l1", f_scale=0.05, max_nfev=12, verbose=2).x).tolist()
    )
    for name, value in dataclasses.asdict(fitted).items():
        print(f"    {name}: float = {value:.3g}")
    print(f"chosen over best: {regret(problems, cost.RATES):.3f} now, {regret(problems, fitted):.3f} with these")


if __name__ == "__main__":
    main()
