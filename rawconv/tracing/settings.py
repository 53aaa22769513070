"""What a tracer is asked to do."""

import fnmatch
import itertools
from dataclasses import dataclass, field

DEFAULT_CAPTURE_LIMIT = 1 << 30


@dataclass(frozen=True)
class Settings:
    kernels: tuple[str, ...] = ()  # patterns; with none, every kernel
    check: bool = False
    capture: str | None = None  # a folder
    capture_limit: int = DEFAULT_CAPTURE_LIMIT  # bytes of device memory in one capture
    headers: tuple[str, ...] = ()
    include_dirs: tuple[str, ...] = ()
    defines: dict[str, str | None] = field(default_factory=dict)

    def wants(self, *spellings: str) -> bool:
        """A pattern may stand anywhere in the name as it is, since a pasted C++ name can have `*` and `[` in it."""
        pairs = itertools.product(spellings, self.kernels or ("",))
        return any(pattern in spelling or fnmatch.fnmatchcase(spelling, pattern) for spelling, pattern in pairs)
