"""Choosing the kernel for a problem."""

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.family import Config
from rawconv.ops.choices import Choice, narrowed, offered, runnable
from rawconv.ops.executable import Executable, matching_executable
from rawconv.ops.plan import Plan, restore
from rawconv.problems.base import Problem
from rawconv.runtime.device import Device

__all__ = ["algorithms", "choices", "load", "plan", "restore"]  # the first release's pickles name `restore` here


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
    if not tune:
        return matching_executable(problem, device, algorithm, config)
    from rawconv.ops.search import fastest

    found = runnable(narrowed(problem, device.info, algorithm, config), device.info)
    return Executable(problem, device, [fastest(problem, device, found)], algorithm)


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
