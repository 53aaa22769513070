import json
from types import SimpleNamespace

import numpy as np
import pytest

import rawconv as rc
from rawconv.tuning import clocks
from rawconv.tuning.timing import Timing
from tests.verify import kernels
from tests.verify.kernels import N, integers


@pytest.fixture(scope="module")
def saxpy(device):
    return kernels.launcher(device.load(kernels.code()), "saxpy", kernels.SAXPY)


def test_figures_follow_from_the_samples():
    timing = Timing((4.0, 1.0, 2.0, 3.0, 100.0), "graph", 10, False, "card", flop=6e6, nbytes=9e3)
    assert (timing.median_us, timing.min_us, timing.tflops, timing.gbps) == (3, 1, 2, 3)
    assert timing.spread == pytest.approx(2 / 3)
    assert "median 3.00 us, minimum 1.00 us, spread 66.7%, 2 TFLOP/s, 3 GB/s" in str(timing)


@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize("method", ["graph", "events"])
def test_the_kernel_really_runs_after_a_warm_up(device, saxpy, method, cold):
    x, y = device.array(np.ones(N, "f")), device.zeros(N, "f")
    timing = rc.bench(saxpy, 1.0, x, y, N, flop=2 * N, method=method, cold=cold, repeats=4, seconds=0.01)
    assert (timing.method, timing.cold, len(timing.samples), timing.nbytes) == (method, cold, 4, 8 * N)
    assert 0 < timing.min_us <= timing.median_us
    assert y.numpy()[0] > 4 * timing.batch
    assert json.loads(json.dumps(timing.to_json()))["tflops"] == timing.tflops


def test_zero_inputs_are_called_out(saxpy):
    for x, flagged in ((np.zeros(N, "f"), True), (integers(), False)):
        assert ("all zero" in str(rc.bench(saxpy, 1.0, x, np.zeros(N, "f"), N, seconds=0))) == flagged


def test_throttling_is_reported_and_times_scale_to_the_top_clock(saxpy, monkeypatch):
    monkeypatch.setattr(clocks, "read", lambda info: clocks.Reading(1500, 2000, frozenset({"heat"})))
    monkeypatch.setattr(rc.Event, "elapsed_ms", lambda start, stop: 8.0)
    plain, scaled = (rc.bench(saxpy, 1.0, integers(), integers(), N, top_clock=top) for top in (False, True))
    assert (plain.median_us, scaled.median_us, scaled.clock_mhz, scaled.throttled) == (8000, 6000, 1500, True)
    assert "the SM clock was 1500 of 2000 MHz, throttled by heat" in plain.warnings


def test_without_nvml_nothing_is_scaled(saxpy, monkeypatch):
    monkeypatch.setattr(clocks, "_library", lambda: None)
    assert clocks.read(SimpleNamespace(kind="cuda")) is None
    timing = rc.bench(saxpy, 1.0, integers(), integers(), N, top_clock=True, seconds=0)
    assert (timing.clock_mhz, timing.scaled) == (None, False)
    assert "not scaled" in str(timing)


@pytest.mark.gpu
def test_the_clock_agrees_with_the_vendors_bindings(device):
    nvml = pytest.importorskip("pynvml")
    nvml.nvmlInit()
    handle = nvml.nvmlDeviceGetHandleByIndex(device.info.index)
    assert clocks.read(device.info).top_mhz == nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM)
    assert clocks._THROTTLE_REASONS[nvml.nvmlClocksThrottleReasonSwPowerCap] == "the power cap"


@pytest.mark.parametrize("options", [{"method": "wall"}, {"repeats": 0}, {"flop": -1}, {"seconds": float("inf")}])
def test_bad_options_are_refused(saxpy, options):
    with pytest.raises(rc.ArgumentError):
        rc.bench(saxpy, 1.0, integers(), integers(), N, **options)
