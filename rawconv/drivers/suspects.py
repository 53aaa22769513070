"""Hints for a kernel's fault, which a GPU reports later and without saying whose it was."""

import collections
from collections.abc import Callable

_MOST_REMEMBERED = 16

# Each is asked only after a fault, and told whether it was a trap. It gives a sentence if it may be the cause.
recent: collections.deque[Callable[[bool], str | None]] = collections.deque(maxlen=_MOST_REMEMBERED)


def hints(*, trapped: bool) -> list[str]:
    return list(dict.fromkeys(filter(None, (suspect(trapped) for suspect in reversed(list(recent))))))
