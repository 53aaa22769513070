"""Choosing the kernel for a problem."""

from collections.abc import Mapping
from typing import Any

from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import ProblemError
from rawconv.kernels.family import Config
from rawconv.ops.choices import Choice, matching, offered, preferred, runnable
from rawconv.ops.executable import Executable
from rawconv.ops.plan import Plan
from rawconv.problems.base import Problem
from rawconv.problems.fields import quote
from rawconv.runtime.device import Device


def choices(
    problem: Problem, device: Device | DeviceInfo | str | None = None, algorithm: str | None = None
) -> list[Choice]:
    """Every way to run a problem here, fastest first by estimate. Each has a `.config` that `plan` takes."""
    info = device if isinstance(device, DeviceInfo) else Device(device).info
    return runnable(offered(problem, info, algorithm), info)


def algorithms(problem: Problem, device: Device | str | None = None) -> list[str]:
    """The algorithms that can run a problem here, fastest first by estimate."""
    return list(dict.fromkeys(choice.algorithm for choice in choices(problem, device)))


def load(
    problem: Problem,
    device: Device,
    algorithm: str | None = None,
    config: Config | None = None,
    tune: bool = False,
) -> Executable:
    if config is not None and not isinstance(config, Mapping):
        raise ProblemError(f"config must be a dict such as a plan's .config, got {quote(config)}")
    family: Any = config.get("family") if config else None
    found = offered(problem, device.info, algorithm, family)
    if config:
        found = matching(found, config)
    if not tune:
        return Executable(problem, device, preferred(found, device.info), algorithm)
    from rawconv.ops.search import fastest

    return Executable(problem, device, [fastest(problem, device, runnable(found, device.info))], algorithm)


def plan(
    problem: Problem,
    device: Device | str | None = None,
    tune: bool = False,
    *,
    algorithm: str | None = None,
    config: Config | None = None,
) -> Plan:
    """Choose and load the kernels for a problem.

    A cost model chooses, unless `tune` verifies and times the likeliest candidates; their results are kept on disk.
    `algorithm` and `config`, which is a plan's `.config` or a part of one, narrow the choice.
    """
    return Plan(load(problem, Device(device), algorithm, config, tune))


def restore(problem: Problem, device: Device, config: Config) -> Plan:
    """A pickled plan, in another process."""
    return plan(problem, device, config=config)
