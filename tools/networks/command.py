"""Time whole networks before and after `rawconv.torch.switch`, and single layers beside cuDNN.

    python -m tools.networks                          everything; stop it at any time, and it resumes
    python -m tools.networks --jobs 18 --minutes 7    a process for each network and layout, until the time is up
    python -m tools.networks --networks tiny          try the tool itself, which needs no GPU
    python -m tools.networks --report-only            the table, from the results so far

It needs a GPU, torchvision and the `cuda` extra. It exits 1 if a case failed, was wrong or is still to do.
"""

import argparse
import contextlib
import functools
import itertools
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import rawconv as rc
from tools import benchmark
from tools.benchmarking.cases import cases as layer_cases
from tools.networks import report
from tools.networks.catalogue import LAYER_GROUPS, LAYERS, LAYOUTS, MODES, NETWORKS, REPORTED, TINY, Case
from tools.networks.workers import Row, Workers


def prepare(seconds: float, case: Case) -> contextlib.AbstractContextManager[Callable[[], Row]]:
    """In a worker, which alone imports PyTorch."""
    from tools.networks import cases

    return cases.prepared(case, seconds)


def measure_networks(todo: Sequence[Case], options: argparse.Namespace, deadline: float) -> None:
    pairs, start, count = list(dict.fromkeys(case[1:] for case in todo)), time.monotonic(), itertools.count(1)
    workers = Workers(functools.partial(prepare, options.seconds), options.jobs, deadline, options.seconds + 1)
    with contextlib.closing(workers):
        for _, cases in itertools.groupby(todo, lambda case: case.mode):
            for case, row in workers.results([(pairs.index(case[1:]), case) for case in cases]):
                if not isinstance(row, str):
                    benchmark.append_row(options.results, row | {"jobs": options.jobs})
                text = f"{case} failed: {row}" if isinstance(row, str) else report.describe(row)
                print(f"{next(count):3}/{len(todo)} {time.monotonic() - start:4.0f} s  {text}", file=sys.stderr)


def measure_layers(path: Path, deadline: float) -> None:
    if (left := deadline - time.monotonic()) > 0:
        before = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(0 if math.isinf(left) else math.ceil(left))
        try:
            benchmark.run([f"{group}/" for group in LAYER_GROUPS], path, False)
        finally:
            signal.alarm(0)
            signal.signal(signal.SIGALRM, before)


def measure(todo: Sequence[Case], options: argparse.Namespace) -> None:
    deadline, threads = time.monotonic() + 60 * options.minutes, str(max(1, (os.cpu_count() or 1) // options.jobs))
    options.results.parent.mkdir(parents=True, exist_ok=True)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        # A new cache, so that no earlier run has compiled for a new size.
        shares = {name: os.environ.get(name, threads) for name in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")}
        with mock.patch.dict(os.environ, RAWCONV_CACHE=cache, **shares):
            measure_networks(todo, options, deadline)
        if LAYERS in options.modes:
            measure_layers(options.layer_results, deadline)
    signal.signal(signal.SIGTERM, before)


def has_gpu() -> bool:
    try:
        return not rc.Device().info.emulated
    except rc.NoDeviceError:
        return False


def positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return value

    return number


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--modes", nargs="+", choices=(*MODES, LAYERS))
    add("--networks", nargs="+", choices=NETWORKS, default=list(REPORTED))
    add("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    add("--jobs", type=positive(int), default=1, help="processes that prepare cases at once; one is timed at a time")
    add("--seconds", type=positive(float), default=0.5, help="of timing for each case")
    add("--minutes", type=positive(float), default=math.inf, help="stop by then, and print what there is")
    add("--results", type=Path, default=benchmark.RESULTS.with_name("networks.jsonl"), help="delete it to start anew")
    add("--layer-results", type=Path, default=benchmark.RESULTS, help="those of tools.benchmark")
    add("--report-only", action="store_true")
    options, every = parser.parse_args(arguments), [*MODES, LAYERS]
    is_trial = options.networks == [TINY]
    if not options.report_only and not has_gpu():
        every.remove("graph")
        if not is_trial or {"graph", LAYERS}.intersection(options.modes or ()):
            parser.error(f"there is no GPU, so only --networks {TINY} can run, and neither as a graph nor the layers")
    options.modes = options.modes or [mode for mode in every if not (is_trial and mode == LAYERS)]
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    modes = [mode for mode in options.modes if mode != LAYERS]
    cases = list(dict.fromkeys(itertools.starmap(Case, itertools.product(modes, options.networks, options.layouts))))

    def measured() -> dict[Case, Row]:
        return {case: row for row in benchmark.read_rows(options.results) if (case := report.case_of(row)) in cases}

    if not options.report_only:
        done = measured()
        print(f"{len(done)} of {len(cases)} cases are already in {options.results}", file=sys.stderr)
        measure([case for case in cases if case not in done], options)
    rows, groups = list(measured().values()), LAYER_GROUPS if LAYERS in options.modes else ()
    names = {(group, case.name) for group in groups for case in layer_cases(group) if case.has_peer}
    layers = {
        key: row for row in benchmark.read_rows(options.layer_results) if (key := (row["group"], row["name"])) in names
    }
    problems = {group: sum(group == each for each, _ in names) for group in groups}
    print(*sorted({row["machine"] for row in (*rows, *layers.values())}), "", sep="\n")
    print(*report.table(rows, cases, list(layers.values()), problems), sep="\n")
    if cases:
        print("", *report.by_network(rows, cases), sep="\n")
    for row in rows:
        if row["handed_back"] or report.is_wrong(row):
            print(report.describe(row))
    if missing := len(cases) - len(rows) + len(names) - len(layers):
        print(f"{missing} still to measure: run it again.", file=sys.stderr)
    return int(bool(missing) or any(map(report.is_wrong, rows)))
