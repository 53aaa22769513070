"""A search's progress, on standard error."""

import sys
import time

from rawconv.text import printable

QUIET_SECONDS = 1.0  # a search that ends sooner says nothing, unless asked
SECONDS_BETWEEN_LOG_LINES = 5.0
_CLEAR_LINE = "\r\x1b[K"
_LINE_WIDTH = 79


class Progress:
    """One line, rewritten on a terminal and repeated now and then in a log. `wanted` None leaves it to the clock."""

    def __init__(self, total: int, wanted: bool | None) -> None:
        self._total, self._wanted = total, wanted
        self._due = time.monotonic() + (0.0 if wanted else QUIET_SECONDS)
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._shown = False

    def update(self, done: int, status: str) -> None:
        if self._wanted is False or time.monotonic() < self._due:
            return
        self._shown = True
        line = printable(f"tuning {done}/{self._total}: {status}")
        if self._on_terminal:
            print(_CLEAR_LINE + line[:_LINE_WIDTH], end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)
            self._due = time.monotonic() + (0.0 if self._wanted else SECONDS_BETWEEN_LOG_LINES)

    def close(self) -> None:
        if self._shown and self._on_terminal:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
