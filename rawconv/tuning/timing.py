"""Time a launch on the device."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rawconv.errors import ArgumentError, DeviceError, KernelError
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device
from rawconv.runtime.streams import Stream
from rawconv.tuning import clocks
from rawconv.verify import capture, options
from rawconv.verify.case import arguments
from rawconv.verify.case.arguments import Launchable
from rawconv.verify.worker import on_the_clock

Method = Literal["auto", "graph", "events"]

BATCH_US = 1000.0  # a sample is about this long, which hides the events' own cost
MAX_BATCH = 100
MIN_SAMPLES = 7
MAX_SAMPLES = 1000
EMULATED_SAMPLES = 3
SAMPLES_IN_FLIGHT = 32
WARM_UP_SHARE = 0.25
FLUSH_L2_MULTIPLE = 4  # also keeps the device busy for long enough that the host stays ahead
MIN_FLUSH_BYTES = 64 << 20
FLUSH_US = 100.0
NOISY_SPREAD = 0.1
EVENT_JITTER_US = 1.0
SLOW_CLOCK = 0.95
HOST_BOUND = 0.8
ZERO_PROBE = 1 << 16  # elements


@dataclass(frozen=True, repr=False)
class Timing:
    """The device time of one call. Each sample is the mean of `batch` calls, in microseconds."""

    samples: tuple[float, ...]
    method: str
    batch: int
    cold: bool
    device: str
    flop: float | None = None
    nbytes: float | None = None
    clock_mhz: int | None = None
    top_clock_mhz: int | None = None
    throttled: bool = False
    scaled: bool = False  # the samples are as they would be at the top clock
    warnings: tuple[str, ...] = ()

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples)

    @property
    def min_us(self) -> float:
        return min(self.samples)

    @property
    def max_us(self) -> float:
        return max(self.samples)

    @property
    def spread(self) -> float:
        return _spread(self.samples)

    @property
    def tflops(self) -> float | None:
        return self.flop / self.median_us / 1e6 if self.flop and self.median_us else None

    @property
    def gbps(self) -> float | None:
        return self.nbytes / self.median_us / 1e3 if self.nbytes and self.median_us else None

    def __str__(self) -> str:
        parts = [f"median {self.median_us:,.2f} us", f"minimum {self.min_us:,.2f} us", f"spread {self.spread:.1%}"]
        parts += [f"{rate:.4g} {unit}" for rate, unit in ((self.tflops, "TFLOP/s"), (self.gbps, "GB/s")) if rate]
        how = [f"{len(self.samples)} samples of {self.batch}", self.method, "cold L2" if self.cold else "warm L2"]
        if self.clock_mhz:
            how.append(f"{self.clock_mhz} MHz" + (f" scaled to {self.top_clock_mhz}" if self.scaled else ""))
        head = f"{', '.join(parts)} ({', '.join([*how, self.device])})"
        return "\n".join([head, *(f"  warning: {warning}" for warning in self.warnings)])

    __repr__ = __str__

    def to_json(self) -> dict[str, Any]:
        derived = ("median_us", "min_us", "max_us", "spread", "tflops", "gbps")
        return {name: getattr(self, name) for name in derived} | vars(self) | {"samples": len(self.samples)}


def bench(
    launch: Launchable | str | os.PathLike[str],
    *args: Any,
    flop: float | None = None,
    nbytes: float | None = None,
    cold: bool = False,
    method: Method = "auto",
    repeats: int | None = None,
    seconds: float = 0.1,
    top_clock: bool = False,
    kwargs: Mapping[str, Any] | None = None,
) -> Timing:
    """Time `launch(*args, **kwargs)` after a warm-up. It runs many times on the same buffers.

    `launch` may be a capture's path, with no arguments.

    `repeats` is the number of samples; by default as many as fit in `seconds`. `nbytes` defaults to the arrays' sizes,
    and a plan knows its `flop`. `cold` empties the L2 cache before each call. `top_clock` scales the times from the
    SM clock that was seen to the highest, which is fair only for a kernel bound by arithmetic.
    """
    if method not in ("auto", "graph", "events"):
        raise ArgumentError(f"method must be 'auto', 'graph' or 'events'; got {method!r}")
    options.check_amounts(flop=flop, nbytes=nbytes, seconds=seconds)
    if repeats is not None:
        options.check_count("repeats", repeats)
    if isinstance(launch, str | os.PathLike):
        launch = capture.staged(capture.read_alone(launch, args, kwargs))
    call = arguments.prepare(launch, args, kwargs)
    device = call.device
    stream = device.stream()
    device.synchronize()
    warnings = ["the inputs are all zero, which draws less power and flatters the time"] if _all_zero(call) else []
    once = functools.partial(launch.on(stream), *call.args, **call.kwargs)
    try:
        sampler = _Sampler(device, stream, once, cold=cold, method=method)
        samples = sampler.collect(repeats, seconds)
    except KernelError as error:
        raise arguments.naming(arguments.name_of(launch), error) from None

    readings = sampler.readings
    clock = round(statistics.median(reading.mhz for reading in readings)) if readings else None
    top = readings[0].top_mhz if readings else None
    reasons = sorted({reason for reading in readings for reason in reading.throttled_by})
    if clock and top and (reasons or clock < SLOW_CLOCK * top):
        why = f", throttled by {' and '.join(reasons)}" if reasons else ""
        warnings.append(f"the SM clock was {clock} of {top} MHz{why}")
    if top_clock and clock and top:
        samples = [sample * clock / top for sample in samples]
    elif top_clock:
        warnings.append("the SM clock is unknown without NVML, so the times are not scaled")
    if device.info.emulated:
        warnings.append("the device is emulated, so this says nothing of a GPU")
    elif _spread(samples) > NOISY_SPREAD + EVENT_JITTER_US / max(statistics.median(samples) * sampler.batch, 1.0):
        warnings.append("the samples scatter widely: is something else using the device?")

    problem = getattr(launch, "problem", None)
    array_bytes = sum({(found.array.address, found.array.nbytes): found.array.nbytes for found in call.arrays}.values())
    return Timing(
        samples=tuple(samples),
        method=sampler.method,
        batch=sampler.batch,
        cold=cold,
        device=device.info.name,
        flop=getattr(problem, "flop", None) if flop is None else float(flop),
        nbytes=(getattr(problem, "min_bytes", array_bytes) or None) if nbytes is None else float(nbytes),
        clock_mhz=clock,
        top_clock_mhz=top,
        throttled=bool(reasons),
        scaled=bool(top_clock and clock),
        warnings=(*warnings, *sampler.warnings),
    )


class _Sampler:
    """Batches of calls between pairs of events."""

    def __init__(self, device: Device, stream: Stream, once: Callable[[], Any], *, cold: bool, method: Method) -> None:
        self.readings: list[clocks.Reading] = []
        self.warnings: list[str] = []
        self.method, self.batch = "events", 1
        self._device, self._stream, self._once = device, stream, once
        self._submit: Callable[[], Any] = self._call_batch
        self._flush: DeviceArray | None = None
        self._host_us = 0.0

        self._take(1)  # the first call loads and compiles
        if cold and not device.info.emulated:
            self._flush = device.empty(max(FLUSH_L2_MULTIPLE * device.info.l2_size, MIN_FLUSH_BYTES), "uint8")
        elif not device.info.emulated:
            for _ in range(2):  # a lone call's time is mostly overhead, so ask again with a batch
                self.batch = max(1, min(MAX_BATCH, int(BATCH_US / max(min(self._take(2)), 1.0))))
        if method == "graph" or (method == "auto" and self.batch > 1):
            self._use_graph(required=method == "graph")

    def collect(self, repeats: int | None, seconds: float) -> list[float]:
        if self._device.info.emulated:
            return self._take(repeats or EMULATED_SAMPLES)
        sample_us = self._take(2)[-1] * self.batch + (0.0 if self._flush is None else FLUSH_US)
        fitting = min(MAX_SAMPLES, int(seconds * 1e6 / max(sample_us, 1.0)))
        self._take(int(WARM_UP_SHARE * fitting))
        self.readings.clear()
        samples = self._take(repeats or max(MIN_SAMPLES, fitting))
        if self.method == "events" and self._flush is None and self._host_us > HOST_BOUND * statistics.median(samples):
            self.warnings.append("launching takes about as long as this, so it is the host's time: use method='graph'")
        return samples

    def _use_graph(self, *, required: bool) -> None:
        try:
            with self._stream.capture() as graph:
                self._call_batch()
        except DeviceError as error:
            if required or isinstance(error, KernelError):
                raise
            self.warnings.append(f"timed with events, because a graph could not be captured: {error}")
        else:
            self.method, self._submit = "graph", graph.launch

    def _call_batch(self) -> None:
        began = time.perf_counter()
        for _ in range(self.batch):
            self._once()
        self._host_us = (time.perf_counter() - began) * 1e6 / self.batch

    def _take(self, count: int) -> list[float]:
        samples: list[float] = []
        events = [(self._device.event(), self._device.event()) for _ in range(min(count, SAMPLES_IN_FLIGHT))]
        while pairs := events[: count - len(samples)]:
            with on_the_clock(len(pairs)):
                for start, stop in pairs:
                    if self._flush is not None:
                        self._flush.fill_bytes(0, stream=self._stream)
                    start.record(self._stream)
                    self._submit()
                    stop.record(self._stream)
                pairs[len(pairs) // 2][0].synchronize()  # an idle device would report its idle clock
                if reading := clocks.read(self._device.info):
                    self.readings.append(reading)
                self._stream.synchronize()
            samples += [start.elapsed_ms(stop) * 1e3 / self.batch for start, stop in pairs]
        return samples


def _spread(samples: Sequence[float]) -> float:
    """The distance between the quartiles, as a share of the median."""
    low, middle, high = np.percentile(samples, (25, 50, 75))
    return float((high - low) / middle) if middle else 0.0


def _all_zero(call: arguments.Call) -> bool:
    """Whether the start of every const array is zero, or of every array if none is const."""
    inputs = [found.array for found in call.arrays if found.const] or [found.array for found in call.arrays]
    starts = [array.reshape(-1)[:ZERO_PROBE] for array in inputs if array.contiguous and array.size]
    return bool(starts) and not any(start.numpy().view(np.uint8).any() for start in starts)
