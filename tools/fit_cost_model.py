"""Fit the rates of a Hopper cost model to the trials that tools/benchmark.py recorded, and print them.

    python -m tools.fit_cost_model [--weights] [--rate NAME] [RESULTS.jsonl ...]

The model is rawconv/kernels/hopper/cost.py, or with --weights that of the weight gradient. It needs SciPy, and no GPU.
"""

import argparse
import dataclasses
from pathlib import Path
from statistics import geometric_mean
from types import ModuleType
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.hopper import cost
from rawconv.kernels.hopper.weight_gradient import cost as weights_cost
from rawconv.ops import choices
from tools.benchmark import RESULTS, read_rows
from tools.benchmarking.cases import GROUPS, REPORTED_GROUPS, cases

Trials = list[tuple[tuple[Any, ...], float]]  # one problem's: what each estimate comes from, and the measured time

_SHARED_ERROR_FORGIVEN = 0.7  # an error that all of a problem's candidates share does not change the choice
_SLOW_TRIALS_FADE = 2.5
_PULL_TO_OLD_RATES = 0.03


def trials_of(rows: list[dict[str, Any]], model: ModuleType) -> list[Trials]:
    problems = {(case.group, case.name): case.problem for group in GROUPS for case in cases(group)}
    found = []
    for row in (row for row in rows if "trials" in row):
        info = DeviceInfo(**row["device"] | {name: tuple(row["device"][name]) for name in ("max_block", "max_grid")})
        problem = problems[row["group"], row["name"]]
        timed = [(choices.configured(problem, info, None, config), us) for config, us in row["trials"]]
        found.append(
            [(each.candidate.basis, us) for each, us in timed if each and isinstance(each.candidate, model.Estimated)]
        )
    return [trials for trials in found if trials]


def residuals(trials: Trials, model: ModuleType, rates: Any) -> np.ndarray:
    measured = np.log([us for _, us in trials])
    errors = np.log([model.estimate_us(*basis, rates) for basis, _ in trials]) - measured
    weights = np.exp(_SLOW_TRIALS_FADE * (measured.min() - measured))
    return np.sqrt(weights) * (errors - _SHARED_ERROR_FORGIVEN * np.average(errors, weights=weights))


def regret(problems: list[Trials], model: ModuleType, rates: Any) -> float:
    """The time of the model's choice over that of the best trial."""
    chosen = [min(trials, key=lambda trial: model.estimate_us(*trial[0], rates))[1] for trials in problems]
    return geometric_mean(us / min(us for _, us in trials) for us, trials in zip(chosen, problems, strict=True))


def fit(problems: list[Trials], model: ModuleType, names: list[str]) -> Any:
    old = np.log([getattr(model.RATES, name) for name in names])

    def rates_of(logs: np.ndarray) -> Any:
        return dataclasses.replace(model.RATES, **dict(zip(names, np.exp(logs).tolist(), strict=True)))

    def all_residuals(logs: np.ndarray) -> np.ndarray:
        rates = rates_of(logs)
        return np.concatenate(
            [*(residuals(each, model, rates) for each in problems), _PULL_TO_OLD_RATES * (logs - old)]
        )

    return rates_of(least_squares(all_residuals, old, loss="soft_l1", f_scale=0.05, max_nfev=12).x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="*", type=Path, default=[RESULTS])
    parser.add_argument("--weights", action="store_true", help="fit the model of the weight gradient")
    parser.add_argument("--rate", action="append", metavar="NAME", help="fit only these, and keep the others")
    parser.add_argument("--reported", action="store_true", help="also use the layers that the benchmark reports on")
    options = parser.parse_args()
    model = weights_cost if options.weights else cost
    rows = [row for path in options.results for row in read_rows(path)]
    problems = trials_of([row for row in rows if row["group"] not in REPORTED_GROUPS or options.reported], model)
    if not problems:
        parser.error("the results hold no trials of this model's kernels")
    fitted = fit(problems, model, options.rate or list(dataclasses.asdict(model.RATES)))
    for name, value in dataclasses.asdict(fitted).items():
        print(f"    {name}: float = {value:.3g}")
    before, after = (regret(problems, model, rates) for rates in (model.RATES, fitted))
    print(f"chosen over best: {before:.3f} now, {after:.3f} with these")


if __name__ == "__main__":
    main()
