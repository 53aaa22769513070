"""The accesses of one launch. Each instruction that makes some has a time of its own: its place in this list.

A cell of memory remembers an access as a stamp. From the low bits: the actor, which is the thread's flat number in its
batch; the time; and whether the access may still be going on.
"""

import bisect
from typing import NamedTuple

from rawconv.cpu.machine.access import Agent
from rawconv.cpu.machine.values import Value

CALLS_SHIFT = 32  # above an instruction's number, a site may say by which calls it was reached
TIME_SHIFT = 24
ACTOR_MASK = (1 << TIME_SHIFT) - 1
ASYNCHRONOUS = 1 << 62


class Event(NamedTuple):
    site: int
    agent: Agent | None = None


def time_of(stamp: Value) -> Value:
    return (stamp & ~ASYNCHRONOUS) >> TIME_SHIFT


class History:
    def __init__(self) -> None:
        self.events = [Event(0)]  # a stamp of zero is no access
        self.starts: list[int] = []  # the time at which each batch began
        self._numbers: list[Value] = []
        self._kept: dict[Event, Event] = {}
        self.calls = 0  # of the threads that are running, shifted

    @property
    def now(self) -> int:
        """Later than every access so far."""
        return len(self.events)

    def with_calls(self, site: int) -> int:
        return site if site >> CALLS_SHIFT else site | self.calls

    def record(self, site: int, agent: Agent | None = None) -> int:
        event = Event(site | self.calls, agent)
        self.events.append(self._kept.setdefault(event, event))
        return len(self.events) - 1

    def begin_batch(self, numbers: Value) -> None:
        self.starts.append(self.record(0))
        self._numbers.append(numbers)

    def block_number(self, time: int, block: int) -> int:
        """In the grid, of a block of the batch that ran at that time."""
        return int(self._numbers[bisect.bisect_right(self.starts, time) - 1][block])
