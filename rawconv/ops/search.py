"""Tuning a plan: verify and time the candidates that the cost model ranks highest."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rawconv import storage
from rawconv.kernels import sources
from rawconv.kernels.hopper.common import SECTOR
from rawconv.ops.choices import Choice
from rawconv.ops.executable import Executable
from rawconv.ops.plan import Plan
from rawconv.problems.base import Problem
from rawconv.reference import data
from rawconv.reference.api import expect_all
from rawconv.runtime.device import Device
from rawconv.tuning import search

_MOST_CANDIDATES = 10
_MOST_WHEN_EMULATED = 3
_SLOWEST_WORTH_TRYING = 1.7  # times the best estimate


def shortlist(found: Sequence[Choice], limit: int = _MOST_CANDIDATES) -> list[Choice]:
    """Each family's best and the best prebuilt one, as the models may be wrong, then others by estimate."""
    near = [choice for choice in found if choice.estimate_us <= _SLOWEST_WORTH_TRYING * found[0].estimate_us]
    leaders = {choice.family.name: choice for choice in reversed(near)}
    first = [*reversed(leaders.values()), *[choice for choice in found if choice.prebuilt][:1]]
    unique: dict[str, Choice] = {}
    for choice in (found[0], *first, *near):
        # Narrower stores are offered only so that prebuilt objects apply, and are never faster.
        by_sectors = choice.config.get("store_bytes") == SECTOR
        unique.setdefault(_name(choice.config | {"store_bytes": int(by_sectors)}), choice)
    return list(unique.values())[:limit]


@functools.cache
def _code_version() -> str:
    """Changes with any kernel's source, or with the code that launches it."""
    files = [path for module in (__file__, sources.__file__) for path in Path(module).parent.rglob("*.py")]
    files += [path for folder in ("ptx", "hsaco") for path in (sources.ROOT / folder / "src").rglob("*.*")]
    return storage.cache_key(*(path.read_bytes() for path in sorted(files) if path.is_file()))


def _name(config: Mapping[str, Any]) -> str:
    return json.dumps(config, sort_keys=True)


def fastest(problem: Problem, device: Device, found: Sequence[Choice]) -> Choice:
    limit = _MOST_WHEN_EMULATED if device.info.emulated else _MOST_CANDIDATES
    by_name = {_name(choice.config): choice for choice in shortlist(found, limit)}
    space = [choice.config for choice in by_name.values()]
    key = storage.cache_key(problem.op, _name(problem.to_dict()), _code_version())
    if (known := search.remembered(device, key, space)) is not None:
        return by_name[_name(known)]

    def prepare(config: Mapping[str, Any]) -> None:
        for source in by_name[_name(config)].candidate.sources:
            sources.prepare(source, device.info)

    def build(config: Mapping[str, Any]) -> Plan:
        return Plan(Executable(problem, device, [by_name[_name(config)]], None))

    host = data.operands(problem)
    expected = expect_all(problem, host, data.affordable_sample(problem), device)
    args = [
        device.empty(operand.shape, operand.dtype) if operand.role == "output" else device.array(host[operand.name])
        for operand in problem.operands
    ]
    tuning = search.tune(
        build,
        space,
        args,
        expected=expected,
        outputs=[operand.name for operand in problem.outputs],
        key=key,
        prepare=prepare,
        isolate=False,
        cold=not device.info.emulated,
        flop=problem.flop,
    )
    return by_name[_name(tuning.config)]
