import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rawconv as rc
from rawconv import storage
from rawconv.tuning import search, trials
from rawconv.tuning.timing import Timing
from tests.verify import kernels
from tests.verify.kernels import N, integers

SOURCE = r"""
extern "C" __global__ void twice(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < WAIT_MS * 1000000ull);
  if (i < n) y[i] = RESULT;
}
"""
RIGHT, WRONG, FAULTING, BROKEN = "2*x[i]", "3*x[i]", "x[i+(1ll<<40)]", "oops"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAWCONV_CACHE", str(tmp_path))
    return tmp_path / trials.CACHE_SECTION


@pytest.fixture
def tune(device):
    """Tunes `twice`, and lists the configurations that it builds in `tune.built`."""

    def build(config):
        run.built.append(config)
        defines = {"WAIT_MS": config.get("wait", 0), "RESULT": config.get("result", RIGHT)}
        kernel = device.load(rc.compile(SOURCE, target=device, defines=defines)).kernel(
            None, "const float* x, float* y, int n"
        )
        block = config.get("block", 128)
        return kernel.launcher(config.get("grid", -(-N // block)), block)

    def run(space, build=build, y=None, **options):
        args = device.array(integers()), device.zeros(N, "f") if y is None else y, N
        return rc.tune(build, space, args, **{"expected": 2 * integers(), "isolate": False, "seconds": 0} | options)

    run.built, run.build = [], build
    return run


def statuses(tuning):
    return [trial.status for trial in tuning.trials]


def test_the_fastest_right_candidate_wins_and_every_other_has_a_reason(device, tune):
    space = [
        {"result": WRONG},
        {"wait": 40},
        {"result": FAULTING},
        {"result": BROKEN},
        {"grid": 2},
        {"block": 4096},
        {},
    ]
    tuning = tune(space, isolate=True)
    assert statuses(tuning) == ["wrong", "ok", "faulted", "skipped", "wrong", "skipped", "ok"]
    assert tuning.config == {}
    for trial, words in zip(
        tuning.trials, ["factor of 1.5", "", "twice", "CompileError", "last-tile", "4096", ""], strict=True
    ):
        assert words in trial.reason
    y = device.zeros(N, "f")
    tuning.launcher(device.array(integers()), y, N)
    assert np.array_equal(y.numpy(), 2 * integers())


def test_the_closest_finishers_are_timed_again_and_the_outcome_is_kept(tune, monkeypatch):
    times = iter([(100.0,), (102.0,), (150.0,), (110.0,) * 3, (101.0,) * 3])
    monkeypatch.setattr(trials, "bench", lambda *args, **options: Timing(next(times), "events", 1, False, "any"))
    for _ in range(2):
        tuning = tune({"block": [32, 64, 128]})
        assert [trial.median_us for trial in tuning.trials] == [110, 101, 150]
        assert tuning.config == {"block": 64}


def test_a_cached_winner_takes_todays_flop(tune):
    tune([{}])
    assert tune([{}], flop=600).timing.flop == 600


def test_a_reference_that_any_candidate_could_meet_warns(tune):
    with pytest.warns(UserWarning, match="a wrong candidate may win"):
        tune([{}], atol=1000)


@pytest.mark.parametrize("options", [{"seconds": -1}, {"flop": "many"}, {"key": 3}, {"build": None}])
def test_bad_options_are_refused_before_any_build(tune, options):
    with pytest.raises(rc.ArgumentError, match=next(iter(options))):
        tune([{}], **options)
    assert not tune.built


def test_a_hang_ends_one_trial(tune):
    tuning = tune({"wait": [3000, 0]}, timeout=1, isolate=None)
    assert statuses(tuning) == ["faulted", "ok"]
    assert "hung" in tuning.trials[0].reason


def test_nothing_passing_is_an_error_with_the_reasons(tune):
    with pytest.raises(rc.VerificationError, match=r"no configuration passed:\n1 wrong\n.*constant-factor"):
        tune([{"result": WRONG}])


def test_an_answer_left_in_the_output_does_not_pass_an_idle_kernel(device, tune):
    y = device.array(2 * integers())
    assert statuses(tune({"grid": [1, 3]}, y=y)) == ["wrong", "ok"]


def test_the_callers_arrays_are_untouched(tune):
    y = np.zeros(N, "f")
    tune({"block": [64, 128]}, y=y)
    assert not y.any()


def test_builds_run_in_parallel(tune, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    meeting = threading.Barrier(2, timeout=20)
    assert statuses(tune({"block": [64, 128]}, prepare=lambda config: meeting.wait())) == ["ok", "ok"]


def test_builds_that_share_a_module_keep_their_own_variables(device):
    module = device.load(kernels.code())

    def build(config):
        module.variable("factors", "float32").copy_from([config["factor"], 0])
        return kernels.launcher(module, "affine")

    args = integers(), np.zeros(N, "f"), np.int32(N)
    tuning = rc.tune(build, {"factor": [1, 2, 3]}, args, expected=2 * integers(), isolate=True, seconds=0)
    assert statuses(tuning) == ["wrong", "ok", "wrong"]
    assert module.variable("factors", "float32").numpy()[0] == 2


def test_arguments_may_depend_on_the_configuration(device, tune):
    def args(config):
        return integers(seed=config["seed"]), np.zeros(N, "f"), N

    tuning = rc.tune(tune.build, {"seed": [1, 0]}, args, expected=2 * integers(), isolate=False, seconds=0)
    assert statuses(tuning) == ["wrong", "ok"]


def test_an_interrupted_search_resumes(tune):
    def interrupted(config):
        if config["block"] == 96:
            raise KeyboardInterrupt
        return tune.build(config)

    space = {"block": [32, 64, 96, 128]}
    with pytest.raises(KeyboardInterrupt):
        tune(space, build=interrupted)
    assert [trial.cached for trial in tune(space).trials] == [True, True, False, False]


def test_a_key_saves_the_builds(device, tune):
    space = {"block": [32, 64], "result": [RIGHT, WRONG]}
    assert search.remembered(device, "v1", space) is None
    first = tune(space, key="v1")
    tune.built.clear()
    assert all(trial.cached for trial in tune(space, key="v1").trials)
    assert [config for config in tune.built if config["result"] == RIGHT] == [first.config]
    assert search.remembered(device, "v1", space) == first.config
    assert not any(trial.cached for trial in tune(space, key="v2").trials)


def test_other_code_or_another_problem_is_tried_afresh(device, tune):
    tune([{}])
    assert tune([{}]).trials[0].cached
    assert not tune([{}], build=lambda config: tune.build({"result": "x[i]+x[i]+0*n+1-1"})).trials[0].cached
    assert not tune([{}], cold=True).trials[0].cached
    assert not tune([{}], y=device.zeros((3, 100), "f"), expected=2 * integers().reshape(3, 100)).trials[0].cached


def test_cached_verdicts_yield_to_a_new_reference(tune):
    space = {"result": [RIGHT, WRONG]}
    assert tune(space).config == {"result": RIGHT}
    assert tune(space, expected=3 * integers()).config == {"result": WRONG}


@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"status": "ok", "timing": {"samples": []}}'])
def test_a_corrupt_entry_is_tried_again(tune, cache, content):
    tune([{}])
    (entry,) = cache.iterdir()
    if content is None:
        entry.write_bytes(entry.read_bytes()[:-5])
    else:
        storage.cache_write(trials.CACHE_SECTION, entry.name, content)
    assert not tune([{}]).trials[0].cached
    assert tune([{}]).trials[0].cached


def test_version_1_entries_stay_readable():
    entry = Path(__file__).parents[1] / "fixtures" / "formats" / "tuning-trial-v1.json"
    storage.cache_write(trials.CACHE_SECTION, "entry", entry.read_bytes())
    assert trials.recall("entry", {}, None).median_us == 2


def test_concurrent_writers_never_show_a_reader_half_an_entry():
    def write_and_read(number):
        trials.store("shared", trials.Trial({}, "wrong", str(number % 10) * 5000), lambda: "check")
        return trials.recall("shared", {}, lambda: "check").reason

    with ThreadPoolExecutor(8) as pool:
        assert all(reason == reason[0] * 5000 for reason in pool.map(write_and_read, range(64)))


def test_progress_goes_to_standard_error(tune, capsys):
    tune({"block": [64, 128], "label": ["\x1b[2J"]}, progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert "tuning 2/2" in err
    assert "\x1b" not in err


@pytest.mark.parametrize(
    "space", [{"block": 64}, {"block": []}, [], [64], [{1: 2}], 7, dict.fromkeys("abcdefghij", range(10))]
)
def test_bad_spaces_are_refused(tune, space):
    with pytest.raises(rc.ArgumentError):
        tune(space)


def test_the_callers_own_mistakes_are_not_swallowed(tune):
    with pytest.raises(KeyError):
        tune([{}], build=lambda config: config["missing"])
    with pytest.raises(rc.ArgumentError, match="no buffer 'z'"):
        tune([{}], outputs=["z"])
