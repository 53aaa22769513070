"""A launch that leaves out `shared=` or `cooperative=`: a warning if the object shows the need, else a hint later."""

import functools
import warnings

from rawconv.abi.signature import Signature
from rawconv.drivers import suspects
from rawconv.objects import needs
from rawconv.objects.image import Image

_SHARED = "{} {} dynamic shared memory, and was given none: pass shared=BYTES, or shared=0 if that is meant"
_COOPERATIVE = "{} {} its whole grid, and the launch is not cooperative: pass cooperative=True"


class Omissions:
    """For one kernel. Each option is looked into once."""

    def __init__(self, image: Image, signature: Signature, name: str) -> None:
        self._image, self._signature, self._name = image, signature, name
        self._seen: set[str] = set()

    def check(self, *, has_shared: bool, is_cooperative: bool) -> None:
        if not has_shared and "shared" not in self._seen:
            self._seen.add("shared")
            need = needs.dynamic_shared(self._image, self._signature)
            if need != "no":
                suspects.recent.append(functools.partial(self._shared_hint, need))
            if need == "yes":
                warnings.warn(_SHARED.format(self._name, "uses"), stacklevel=3)
        if not is_cooperative and "cooperative" not in self._seen:
            self._seen.add("cooperative")
            need = needs.cooperative(self._image, self._signature, quickly=True)
            if need != "no" or self._image.format == "cubin":
                suspects.recent.append(self._cooperative_hint)
            if need == "yes":
                warnings.warn(_COOPERATIVE.format(self._name, "synchronises"), stacklevel=3)

    def _shared_hint(self, need: needs.Need, trapped: bool) -> str | None:
        return None if trapped else _SHARED.format(self._name, "uses" if need == "yes" else "may use")

    def _cooperative_hint(self, trapped: bool) -> str | None:
        need = needs.cooperative(self._image, self._signature) if trapped else "no"
        return (
            None
            if need == "no"
            else _COOPERATIVE.format(self._name, "synchronises" if need == "yes" else "may synchronise")
        )
