"""One line on a terminal, once a launch has taken a while."""

import sys
import time

from rawconv.text import shortened

_SECONDS_BEFORE_PROGRESS = 3.0
_SECONDS_BETWEEN_LINES = 0.5


class Progress:
    def __init__(self, name: str, total: int) -> None:
        self._name, self._total = shortened(name, 40), total
        self._start = time.monotonic()
        self._due = self._start + _SECONDS_BEFORE_PROGRESS
        self._done = self._width = 0
        self._end: float | None = None  # when it should finish, at the rate of the batches so far

    def __enter__(self) -> "Progress":
        return self

    def show(self, done: int) -> None:
        self._done, self._end = done, self._start + (time.monotonic() - self._start) * self._total / done
        if done < self._total:
            self.tick()

    def tick(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _SECONDS_BETWEEN_LINES
        if sys.stderr and sys.stderr.isatty():
            line = f"emulating {self._name}: {self._done} of {self._total} blocks in {now - self._start:.0f} s"
            line += f", about {self._end - now:.0f} s left" if self._end and self._end > now else ""
            print(line.ljust(self._width), end="\r", file=sys.stderr, flush=True)
            self._width = max(self._width, len(line))

    def __exit__(self, *exception: object) -> None:
        if self._width:
            print(" " * self._width, end="\r", file=sys.stderr, flush=True)
