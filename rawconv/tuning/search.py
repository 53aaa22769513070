"""Search a space of configurations for the fastest one that is right."""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rawconv import storage
from rawconv.errors import ArgumentError, DeviceError, Error, KernelError, OutOfMemoryError, VerificationError
from rawconv.runtime.device import Device
from rawconv.text import printable
from rawconv.tuning import trials
from rawconv.tuning.progress import Progress
from rawconv.tuning.timing import Timing
from rawconv.tuning.trials import Audition, Config, Trial
from rawconv.verify import options, worker
from rawconv.verify.case import arguments, recording, roles
from rawconv.verify.case.arguments import Launchable
from rawconv.verify.case.recording import Recording
from rawconv.verify.case.roles import Selection
from rawconv.verify.compare import is_expected, weakness
from rawconv.verify.guard import expectations

Space = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]
Arguments = Sequence[Any] | Callable[[Config], Sequence[Any]]

MAX_CONFIGS = 100_000
MAX_THREADS = 16
BUILDS_A_THREAD = 4  # in each round; all compiling ends before the round's timing starts
FINALISTS = 3
CLOSE_FINISH = 1.05  # times the best
FINAL_SECONDS_MULTIPLE = 3
TRIALS_SHOWN = 10
REASON_WIDTH = 300


@dataclass(frozen=True, repr=False)
class Tuning:
    """The winner, ready to launch, and every trial in the order of the space."""

    config: Config
    launcher: Any
    timing: Timing
    trials: tuple[Trial, ...]

    def __str__(self) -> str:
        return f"best: {_spell(self.config)}: {self.timing}\n{_table(self.trials)}"

    __repr__ = __str__


def tune(
    build: Callable[[Config], Launchable | None],
    space: Space,
    args: Arguments,
    *,
    expected: Any,
    outputs: Selection = None,
    inout: Selection = None,
    scratch: Selection = None,
    ulps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    key: str | None = None,
    prepare: Callable[[Config], object] | None = None,
    isolate: bool | None = None,
    timeout: float | None = None,
    cold: bool = False,
    flop: float | None = None,
    seconds: float = 0.02,
    progress: bool | None = None,
    cache: bool = True,
    kwargs: Mapping[str, Any] | None = None,
) -> Tuning:
    """Build, verify and time each configuration, on copies of `args`, and return the fastest right one.

    `space` is a dict of each name's values, or a list of configurations. `build(config)` returns a launcher or a plan,
    or None to skip; it runs in threads, unless `prepare(config)` is given to do the compiling there instead.
    `args` may be a function of the configuration, for tensor maps whose box is being tuned.
    Candidates run in a worker on a real GPU, or wherever there is a `timeout`. Each trial is cached as it ends, under
    its device, driver, code and shapes. `key` vouches for the code and the problem, and saves building to learn them.
    """
    configs = _enumerate(space)
    if not callable(build) or hasattr(build, "params"):
        raise ArgumentError(f"build must be a function from a configuration to a launcher; got {type(build).__name__}")
    if key is not None and not isinstance(key, str):
        raise ArgumentError(f"key must be a string; got {key!r}")
    if expectations.is_absent(expected):
        raise ArgumentError("tune needs `expected`: a wrong kernel is often the fastest")
    if not (isinstance(args, list | tuple) or callable(args)):
        raise ArgumentError(f"args must be a tuple of the launch's arguments; got {type(args).__name__}")
    tolerances = {"ulps": ulps, "rtol": rtol, "atol": atol}
    options.check_amounts(**tolerances, flop=flop, seconds=seconds)
    search = _Search(
        build=build,
        prepare=prepare,
        args=args,
        kwargs=kwargs,
        expected=expectations.on_host(expected),
        listed=(outputs, inout, scratch),
        tolerances=tolerances,
        timing={"cold": cold, "flop": flop, "seconds": seconds},
        key=key,
        cache=cache,
        isolate=True if timeout is not None and isolate is None else isolate,
        timeout=worker.deadline(timeout),
    )
    for reference in search.references:
        if doubt := weakness(reference, **tolerances):
            warnings.warn(f"a wrong candidate may win: {doubt.message}", stacklevel=2)
    with search.process, contextlib.closing(Progress(len(configs), progress)) as shown:
        result = search.crown(search.run_off(search.run(configs, shown), shown))
    if cache and key is not None:
        number = str([config is result.config for config in configs].index(True)).encode()
        storage.cache_write(trials.CACHE_SECTION, _winner_key(result.launcher.device, key, configs), number)
    return result


def remembered(device: Device, key: str, space: Space) -> Config | None:
    """The winner of a finished search with this key and space, if there was one."""
    configs = _enumerate(space)
    stored = storage.cache_read(trials.CACHE_SECTION, _winner_key(device, key, configs))
    return configs[int(stored)] if stored and stored.isdigit() and int(stored) < len(configs) else None


@dataclass
class _Search:
    build: Callable[[Config], Launchable | None]
    prepare: Callable[[Config], object] | None
    args: Arguments
    kwargs: Mapping[str, Any] | None
    expected: Any
    listed: tuple[Selection, Selection, Selection]
    tolerances: Mapping[str, Any]
    timing: Mapping[str, Any]
    key: str | None
    cache: bool
    isolate: bool | None
    timeout: float

    def __post_init__(self) -> None:
        self.process = worker.Worker()
        self._snapshots: recording.Snapshots = {}
        self._uploads: arguments.Uploads = {}
        self._device = None if callable(self.args) else arguments.device_of(self.args)
        self.references = list(self.expected.values()) if isinstance(self.expected, Mapping) else [self.expected]
        digest = hashlib.sha256(repr((self.tolerances, self.timeout, _names_only(self.listed))).encode())
        for reference in self.references:
            self.process.share(reference)
            digest.update(np.ascontiguousarray(reference.values if is_expected(reference) else reference).tobytes())
        self._check = digest.hexdigest()

    def run(self, configs: Sequence[Config], progress: Progress) -> list[Trial]:
        threads = min(MAX_THREADS, os.cpu_count() or 1)
        done: list[Trial] = []
        pool = ThreadPoolExecutor(threads)
        try:
            while batch := configs[len(done) : len(done) + threads * BUILDS_A_THREAD]:
                known = [self._recall_by_key(config) for config in batch]
                builds = {
                    number: pool.submit(self.prepare or self.build, dict(config))
                    for number, config in enumerate(batch)
                    if known[number] is None
                }
                while waiting := wait(builds.values(), timeout=1.0).not_done:
                    progress.update(len(done), f"compiling, {len(waiting)} to go")
                for number, config in enumerate(batch):
                    done.append(known[number] or self._try(config, builds.pop(number)))
                    best = min(trial.median_us for trial in done)
                    lead = f"best {best:,.1f} us; " if math.isfinite(best) else ""
                    progress.update(len(done), f"{lead}{done[-1].status}: {_spell(config)}")
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return done

    def run_off(self, done: list[Trial], progress: Progress) -> list[Trial]:
        """Time the closest finishers again, for longer and in turn: the least of many short timings is partly luck."""
        ranked = sorted(range(len(done)), key=lambda number: done[number].median_us)[:FINALISTS]
        limit = CLOSE_FINISH * done[ranked[0]].median_us
        finalists = [number for number in ranked if done[number].timing and done[number].median_us <= limit]
        if len(finalists) < 2 or all(done[number].cached for number in finalists):
            return done
        for number in finalists:
            config, first = done[number].config, done[number].timing
            progress.update(len(done), f"timing again: {_spell(config)}")
            if first is None or (launch := self.build(dict(config))) is None:
                continue
            recorded = self._record(config, launch)
            again = self._audition(config, launch, recorded, seconds=FINAL_SECONDS_MULTIPLE * self.timing["seconds"])
            if again.timing is not None:
                pooled = replace(again.timing, samples=first.samples + again.timing.samples)
                again = replace(again, timing=pooled, cached=done[number].cached)
            done[number] = again
            self._store(again, launch, recorded)
        return done

    def crown(self, done: list[Trial]) -> Tuning:
        """The fastest, built afresh so that its variables are its own. A cached one must pass today's check too."""
        for number, trial in sorted(enumerate(done), key=lambda pair: pair[1].median_us):
            if trial.timing is None or (launch := self.build(dict(trial.config))) is None:
                continue
            if trial.cached:
                again = self._audition(trial.config, launch, self._record(trial.config, launch), seconds=None)
                if again.reason:
                    done[number] = again
                    continue
            timing = replace(trial.timing, flop=self.timing["flop"] or trial.timing.flop)
            return Tuning(trial.config, launch, timing, tuple(done))
        raise VerificationError(f"no configuration passed:\n{_table(done)}")

    def _try(self, config: Config, built: Future[Any]) -> Trial:
        try:
            launch = built.result()
            if self.prepare is not None:
                launch = self.build(dict(config))
            if launch is None:
                return Trial(config, "skipped", "build returned None")
            recorded = self._record(config, launch)
            if self.prepare is None and any(region.variable for region in recorded.case.regions):
                launch = self.build(dict(config)) or launch  # another build may have refilled a shared module
                recorded = self._record(config, launch)
        except Error as error:
            if isinstance(error, DeviceError) and not isinstance(error, OutOfMemoryError):
                raise
            return Trial(config, "skipped", f"{type(error).__name__}: {error}")

        self._device = Device(launch.device)
        key, check = self._place(config, launch, recorded)
        if self.cache and (known := trials.recall(key, config, check)):
            return known
        trial = self._audition(config, launch, recorded, seconds=self.timing["seconds"])
        self._store(trial, launch, recorded)
        return trial

    def _place(self, config: Config, launch: Launchable, recorded: Recording) -> tuple[str, Callable[[], str]]:
        """A trial's key in the cache, and what identifies the check that it is held to."""
        identity = trials.fingerprint(recorded.case) if self.key is None else []
        check = functools.partial(trials.data_digest, recorded.case, self._check)
        return self._entry(Device(launch.device), _text(config), *identity), check

    def _store(self, trial: Trial, launch: Launchable, recorded: Recording) -> None:
        if self.cache and trial.status != "skipped":
            key, check = self._place(trial.config, launch, recorded)
            trials.store(key, trial, check)

    def _record(self, config: Config, launch: Launchable) -> Recording:
        if callable(self.args):  # its arrays may be new each time, so nothing is kept
            return recording.record(launch, arguments.prepare(launch, self.args(dict(config)), self.kwargs))
        call = arguments.prepare(launch, self.args, self.kwargs, self._uploads)
        return recording.record(launch, call, self._snapshots)

    def _audition(self, config: Config, launch: Launchable, recorded: Recording, *, seconds: float | None) -> Trial:
        """Verify a candidate, and time it for `seconds` unless that is None."""
        case, device = recorded.case, Device(launch.device)
        cast = roles.assign(case, recorded.sources, *self.listed)
        wanted = expectations.bind(case, recorded.sources, cast, self.expected)
        if all(selection is None for selection in self.listed):
            cast = expectations.poison_stale_answers(case, cast, wanted, self.tolerances)
        cast, _ = roles.spare_aliased_outputs(case, cast)
        problem = getattr(launch, "problem", None)
        passed = {buffer.view.region for buffer in case.buffers if buffer.position is not None}
        nbytes = getattr(problem, "min_bytes", sum(len(case.regions[region].data) for region in passed))
        timing = dict(self.timing) | {"nbytes": nbytes, "seconds": seconds}
        timing["flop"] = timing["flop"] or getattr(problem, "flop", None)
        audition = Audition(device, case, cast, wanted, self.tolerances, None if seconds is None else timing)
        isolated = not device.info.emulated if self.isolate is None else self.isolate
        try:
            if isolated:
                for snapshot in self._snapshots.values():
                    self.process.share(snapshot)
                reason, result = self.process.call(audition.run, name=case.name, timeout=self.timeout)
            else:
                reason, result = audition.run(recorded.kernels)
        except Error as error:
            if isinstance(error, DeviceError) and not isolated:
                device.synchronize()  # raises if the fault ruined this context, and then no other trial can run
            status: trials.Status = "faulted" if isinstance(error, KernelError) else "skipped"
            return Trial(config, status, f"{type(error).__name__}: {error}")
        return Trial(config, "wrong" if reason else "ok", reason, result)

    def _entry(self, device: Device, *identity: str | bytes) -> str:
        return trials.key_for(device, "trial", self.key or "", f"cold={self.timing['cold']}", *identity)

    def _recall_by_key(self, config: Config) -> Trial | None:
        if not self.cache or self.key is None or self._device is None:
            return None
        return trials.recall(self._entry(self._device, _text(config)), config, None)


def _enumerate(space: Space) -> list[Config]:
    if isinstance(space, Mapping):
        for name, values in space.items():
            if isinstance(values, str | bytes) or not isinstance(values, Iterable):
                raise ArgumentError(f"space[{name!r}] must be a list of values; got {values!r}")
        names = list(space)
        axes = [list(itertools.islice(values, MAX_CONFIGS + 1)) for values in space.values()]
        space = (dict(zip(names, values, strict=True)) for values in itertools.product(*axes))
    configs = list(itertools.islice(space, MAX_CONFIGS + 1)) if isinstance(space, Iterable) else [space]
    if not all(isinstance(config, Mapping) for config in configs):
        raise ArgumentError("space must be a dict of each name's values, or a list of configurations as dicts")
    if not all(isinstance(name, str) for config in configs for name in config):
        raise ArgumentError("a configuration's names must be strings")
    if not 0 < len(configs) <= MAX_CONFIGS:
        raise ArgumentError(f"the space must hold from 1 to {MAX_CONFIGS:,} configurations")
    return [dict(config) for config in configs]


def _names_only(listed: Sequence[Selection]) -> list[Any]:
    """Selections without their arrays, whose spelling holds addresses."""
    return [[item for item in roles.as_list(selection) if isinstance(item, str | int)] for selection in listed]


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=repr)


def _winner_key(device: Device, key: str, configs: Sequence[Config]) -> str:
    return trials.key_for(device, "winner", key, _text(configs))


def _spell(config: Config) -> str:
    return printable(" ".join(f"{name}={value}" for name, value in config.items()))


def _table(done: Sequence[Trial]) -> str:
    counts = collections.Counter(trial.status for trial in done)
    lines = [", ".join(f"{count} {status}" for status, count in counts.items())]
    for status in counts:
        group = sorted((trial for trial in done if trial.status == status), key=lambda trial: trial.median_us)
        for trial in group[:TRIALS_SHOWN]:
            outcome = f"{trial.median_us:,.2f} us" if trial.timing else f"{status}: {' '.join(trial.reason.split())}"
            lines.append(f"  {_spell(trial.config)}: {printable(outcome[:REASON_WIDTH])}")
        if len(group) > TRIALS_SHOWN:
            lines.append(f"  and {len(group) - TRIALS_SHOWN} more {status}")
    return "\n".join(lines)
