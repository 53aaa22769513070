"""The kernel for a layer, chosen so that a model seldom waits for a compiler at a new image size.

Compiling a kernel, or only loading one that ships as PTX, takes as long as thousands of launches. So a layer gets the
planner's choice at the first size that it meets, and at others a kernel that is already loaded, if one comes close.
"""

import dataclasses
import functools
from collections.abc import Hashable

from rawconv.kernels.family import Source
from rawconv.ops import choices
from rawconv.ops.choices import Choice
from rawconv.ops.executable import Executable
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device

_SLOWER = 1.15  # than the planner's choice, by estimate
_UNNOTICED_US = 8.0  # a launch costs the host as much
_REMEMBERED = 1 << 17  # problems, each of which keeps its kernel and so its bits
_LAYER_FIELDS = [
    field.name for field in dataclasses.fields(ConvProblem) if field.name not in ("n", "size", "pad_right")
]

_first_met: dict[Hashable, ConvProblem] = {}
_loaded: dict[Device, set[Source]] = {}


def executable(problem: ConvProblem, device: Device) -> Executable:
    found = Executable(problem, device, _ranked(problem, device), None)
    _loaded.setdefault(device, set()).update(found.choice.candidate.sources)
    return found


@functools.lru_cache(_REMEMBERED)
def _ranked(problem: ConvProblem, device: Device) -> list[Choice]:
    """The one to run, and one that ships in case it does not compile."""
    found = choices.offered(problem, device.info)
    planned = choices.preferred(found, device.info)[:2]
    layer = (device, problem.n.bit_length(), *(getattr(problem, name) for name in _LAYER_FIELDS))
    if _first_met.setdefault(layer, problem) == problem:
        return planned
    loaded, slowest = _loaded.get(device, set()), _SLOWER * planned[0].estimate_us + _UNNOTICED_US
    warm = next((choice for choice in found if loaded.issuperset(choice.candidate.sources)), None)
    return [warm] if warm is not None and warm.estimate_us <= slowest else planned
