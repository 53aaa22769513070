"""What a long launch shows."""

import sys
import time

_SECONDS_BEFORE_PROGRESS = 3.0


class Progress:
    """One line on a terminal, once a launch has taken a while."""

    def __init__(self, name: str, total: int) -> None:
        self._name = name
        self._total = total
        self._due = time.monotonic() + _SECONDS_BEFORE_PROGRESS
        self._width = 0

    def __enter__(self) -> "Progress":
        return self

    def show(self, done: int) -> None:
        if done < self._total and time.monotonic() > self._due and sys.stderr and sys.stderr.isatty():
            line = f"emulating {self._name[:40]}: {done} of {self._total} blocks"
            self._width = len(line)
            print(line, end="\r", file=sys.stderr, flush=True)

    def __exit__(self, *exception: object) -> None:
        if self._width:
            print(" " * self._width, end="\r", file=sys.stderr, flush=True)
