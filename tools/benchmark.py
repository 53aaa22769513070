"""Time the convolutions beside cuDNN on an NVIDIA GPU, and write docs/performance.md and its charts.

    python -m tools.benchmark                        every group; stop it at any time, and it resumes
    python -m tools.benchmark core42/fp16/nhwc       the groups whose names hold this text
    python -m tools.benchmark --report-only          the page, from the results so far; needs no GPU

It needs PyTorch, matplotlib and the `cuda` extra.
"""

import argparse
import functools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import rawconv as rc
from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import sources
from rawconv.kernels.family import Source
from tools.benchmarking import report
from tools.benchmarking.cases import GROUPS, REPORTED_GROUPS, Case, Lineup, cases, lineup

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "build" / "benchmark.jsonl"


def load(source: Source) -> None:
    """This leaves it in our disk cache, or in the driver's."""
    sources.load(rc.Device("cuda"), source)


def prepare(todo: list[Case], info: DeviceInfo, tune: bool) -> list[Lineup]:
    """Plan and compile on every core, before anything is timed."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        problems = [case.problem for case in todo]
        lineups = list(pool.map(functools.partial(lineup, info=info, tune=tune), problems, chunksize=4))
        needed = set().union(*(each.sources for each in lineups))
        print(f"preparing {len(needed)} kernels", file=sys.stderr)
        list(pool.map(load, needed))
    return lineups


def read_rows(path: Path) -> list[dict[str, Any]]:
    """A line that an interrupt cut short is left out, and so measured again."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    rows = []
    for line in lines:
        try:
            rows.append(json.loads(line))
        except json.JSONDecodeError:
            continue
    return rows


def append_row(path: Path, row: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(f"\n{json.dumps(row)}")


def run(patterns: list[str], path: Path, tune: bool, with_cudnn: bool = True) -> int:
    """Returns how many cases failed."""
    from tools.benchmarking import measure, shift

    done = {(row["group"], row["name"]) for row in read_rows(path)}
    chosen = [
        case for group in GROUPS for case in cases(group) if any(text in f"{group}/{case.name}" for text in patterns)
    ]
    todo = [case for case in chosen if (case.group, case.name) not in done]
    lineups = prepare(todo, rc.Device("cuda").info, tune)
    path.parent.mkdir(parents=True, exist_ok=True)
    failures = 0
    for number, (case, own) in enumerate(zip(todo, lineups, strict=True), 1):
        try:
            row = measure.measure(case, own, with_cudnn)
        except rc.VerificationError as error:
            failures += 1
            print(f"{case.group} {case.name}: {error}", file=sys.stderr)
            continue
        append_row(path, row)
        times = " ".join(f"{side} {row[side]['us']:.1f}" for side in report.SIDES if side in row)
        print(f"{number}/{len(todo)} {case.group} {case.name}: {times}", file=sys.stderr)
    if ("shift", "shift") not in done and any(text in "shift" for text in patterns):
        append_row(path, shift.measure())
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=[""], help="parts of suite/type/layout/direction/problem")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--report-only", action="store_true")
    parser.add_argument("--untuned", action="store_true", help="time only the defaults, which compiles far less")
    parser.add_argument("--kept-cudnn", action="store_true", help="take cuDNN's times from docs/performance.csv")
    options = parser.parse_args()
    failures = 0
    if not options.report_only:
        failures = run(options.patterns, options.results, not options.untuned, not options.kept_cudnn)
    rows = report.with_kept_cudnn(read_rows(options.results), ROOT / "docs")
    print(report.table(rows, REPORTED_GROUPS))
    measured = {(row["group"], row["name"]) for row in rows}
    whole = [group for group in REPORTED_GROUPS if all((group, case.name) in measured for case in cases(group))]
    if whole:
        report.write([row for row in rows if row["group"] in (*whole, "shift")], ROOT / "docs")
    print(f"The page has the new figures of {len(whole)} groups: those that are wholly measured.", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
