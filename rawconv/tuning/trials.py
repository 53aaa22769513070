"""One candidate's trial, and the cache of trials."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rawconv import storage
from rawconv.runtime.device import Device
from rawconv.runtime.kernel import Kernel
from rawconv.tuning.timing import Timing, bench
from rawconv.verify.case import Case
from rawconv.verify.case.roles import Role
from rawconv.verify.case.stage import Stage
from rawconv.verify.guard import checks, expectations
from rawconv.verify.guard.expectations import Expectation, Tolerances

Config = dict[str, Any]
Status = Literal["ok", "wrong", "faulted", "skipped"]

CACHE_SECTION = "tuning"
CACHE_VERSION = "1"


@dataclass(frozen=True)
class Trial:
    """What became of one configuration. Only an "ok" one has a timing; the others have a reason."""

    config: Config
    status: Status
    reason: str = ""
    timing: Timing | None = None
    cached: bool = False

    @property
    def median_us(self) -> float:
        return math.inf if self.timing is None else self.timing.median_us


@dataclass(frozen=True)
class Audition:
    """Verify a recorded candidate, then time it. It can be sent to a worker."""

    device: Device
    case: Case
    cast: Sequence[Role]
    wanted: Sequence[Expectation]
    tolerances: Tolerances
    timing: Mapping[str, Any] | None  # the options of `bench`, or None only to verify

    def run(self, kernels: Sequence[Kernel] | None = None) -> tuple[str, Timing | None]:
        """Why it is wrong, or else its timing."""
        with Stage(self.device, self.case, kernels) as stage:
            outcome = checks.examine(stage, self.cast, runs=1, deterministic=False)
            if outcome.findings:
                return "; ".join(map(str, outcome.findings)), None
            for name, result in expectations.judge(self.case, outcome.results, self.wanted, self.tolerances).items():
                if not result:
                    return "; ".join([f"{name}: {result.summary}", *map(str, result.findings)]), None
            return "", None if self.timing is None else bench(stage.launches, **self.timing)


def key_for(device: Device, *parts: str | bytes) -> str:
    info = device.info
    identity = f"{info.kind} {info.name} {info.target} {info.multiprocessors} {info.driver}"
    return storage.cache_key(CACHE_VERSION, identity, *parts)


def fingerprint(case: Case) -> list[str | bytes]:
    """A candidate's code, launches, scalars, variables and buffer shapes, but not its buffers' contents."""
    parts: list[str | bytes] = [image for code in case.codes for image in code.images]
    parts += [repr(case.steps), repr(case.buffers), repr([region.misalignment for region in case.regions])]
    return parts + [region.data.tobytes() for region in case.regions if region.variable]


def data_digest(case: Case, reference: str) -> str:
    """Identifies a check: the reference's digest, and the contents of the arguments."""
    digest = hashlib.sha256(reference.encode())
    for region in sorted({buffer.view.region for buffer in case.buffers if buffer.position is not None}):
        digest.update(hashlib.sha256(case.regions[region].data.data).digest())
    return digest.hexdigest()


def store(key: str, trial: Trial, check: Callable[[], str]) -> None:
    """`check` identifies what the trial was held to. It reads all the data, so only failures ask for it."""
    timing = None if trial.timing is None else vars(trial.timing)
    entry = {"status": trial.status, "reason": trial.reason, "timing": timing, "check": "" if timing else check()}
    storage.cache_write(CACHE_SECTION, key, json.dumps(entry).encode())


def recall(key: str, config: Config, check: Callable[[], str] | None) -> Trial | None:
    """The stored trial. A failure counts only under the same check, since the check may have been at fault."""
    try:
        entry = json.loads(storage.cache_read(CACHE_SECTION, key) or b"")
        if entry["status"] != "ok":
            stands = entry["status"] in ("wrong", "faulted") and check and entry["check"] == check()
            return Trial(config, entry["status"], str(entry["reason"]), cached=True) if stands else None
        fields = entry["timing"]
        timing = Timing(
            **fields | {"samples": tuple(map(float, fields["samples"])), "warnings": tuple(fields["warnings"])}
        )
        return Trial(config, "ok", timing=timing, cached=True) if timing.median_us >= 0 else None
    except (ValueError, LookupError, TypeError):
        return None
