"""`python -m tools.networks`: its workers with a stand-in for the cases, and the whole command on a tiny network."""

import math
import shlex
import time

import pytest

from tests.torch.pretend_cases import prepare
from tools import benchmark
from tools.benchmarking.cases import cases
from tools.networks import command
from tools.networks.catalogue import LAYER_GROUPS
from tools.networks.workers import Workers


def test_nothing_else_runs_while_a_case_is_timed_and_a_failure_is_tried_alone(tmp_path):
    workers = Workers(prepare, 2, math.inf, 0)
    names = ["slow", "quick", "fails once", "other", "exits"]
    found = {case[0]: row for case, row in workers.results(list(enumerate((name, tmp_path) for name in names)))}
    workers.close()
    assert found.pop("exits") == "its process ended with status 3"
    assert set(found) == set(names[:-1])
    assert found["slow"]["process"] != found["quick"]["process"] == found["other"]["process"]
    for row in found.values():
        spans = [each[part] for each in found.values() if each is not row for part in ("prepared", "timed")]
        assert all(end <= row["timed"][0] or row["timed"][1] <= start for start, end in spans)


def test_what_is_ready_is_timed_before_the_time_is_up(tmp_path):
    workers = Workers(prepare, 2, time.monotonic() + 600, 600)
    found = list(workers.results(list(enumerate((name, tmp_path) for name in ("hangs", "quick", "later")))))
    workers.close()
    assert [case[0] for case, _ in found] == ["quick"]


def test_the_command_measures_resumes_and_prints_the_whole_table(place, tmp_path, monkeypatch, capsys):
    def run_benchmark(patterns, path, tune):
        for group in (group for group in LAYER_GROUPS if f"{group}/" in patterns):
            for case in cases(group):
                times = {"cudnn": 12 if group.endswith("nhwc") else 24, "untuned": 6, "prebuilt": 8}
                row = {side: {"us": us} for side, us in times.items()}
                benchmark.append_row(path, row | {"group": group, "name": case.name, "machine": "Planted"})

    monkeypatch.setattr(benchmark, "run", run_benchmark)
    monkeypatch.setattr(command, "has_gpu", lambda: True)
    results = tmp_path / "networks.jsonl"
    kept = {"mode": "train", "network": "tiny", "layout": "nchw", "stock_ms": 3, "ours_ms": 2, "machine": "Planted"}
    benchmark.append_row(results, kept | {"handed_back": {}})
    results.write_text(results.read_text() + '\n{"mode": "fold", "net')
    words = shlex.split("--networks tiny --layouts nchw --modes train fold first layers --seconds 0.001")
    words += ["--results", str(results), "--layer-results", str(tmp_path / "layers.jsonl")]
    assert command.main([*words, "--report-only"]) == 1
    assert command.main(words) == 0
    printed = capsys.readouterr()
    assert "2/2" in printed.err
    assert "| A training step, bf16 autocast | 1 of 1 | 1.50 | 1.2 |" in printed.out
    assert "NHWC / NCHW | 84 of 84 | 2.00 / 4.00 | 1.42 / 2.25 |" in printed.out
    assert " | 1.50 / 3.00 | 1.45 / 2.1 | 1.50 (" in printed.out
    _, fold, first = benchmark.read_rows(results)
    assert (fold["mode"], first["mode"], fold["handed_back"]) == ("fold", "first", {})
    assert 0 < fold["errors"][1] < 2e-3
    benchmark.append_row(results, fold | {"errors": [1e-3, math.nan]})
    assert command.main([*words, "--report-only"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_real_networks_need_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(command, "has_gpu", lambda: False)
    with pytest.raises(SystemExit):
        command.main([])
    assert "there is no GPU" in capsys.readouterr().err
