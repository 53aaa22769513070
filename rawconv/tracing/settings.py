"""What a tracer is asked to do."""

import fnmatch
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
        """A pattern with no wildcard may stand anywhere in the name."""
        patterns = [pattern if set(pattern) & set("*?[") else f"*{pattern}*" for pattern in self.kernels or ("*",)]
        return any(fnmatch.fnmatchcase(spelling, pattern) for spelling in spellings for pattern in patterns)
