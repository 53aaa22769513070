"""The masks of warp-wide instructions."""

import numpy as np

from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import WARP, Value, any_set, ballot, both, first_set, lane_bits, value_at
from rawconv.cpu.ptx.batch import Threads


def check_members(threads: Threads, members: Value, site: int) -> None:
    if any_set(~members) and any_set(outside := both(threads.mask, members & lane_bits(threads.batch.threads) == 0)):
        where = first_set(outside)
        what = f"lane {where[1] % WARP} takes part, but is not in its own mask, {int(value_at(members, where)):#010x}"
        threads.batch.memory.report(Fault(what, where, kind="warp-mask", site=site))


def check_sources(threads: Threads, members: Value, sources: Value, site: int) -> None:
    """`sources` has the thread that each reads from in a shuffle."""
    if threads.mask is None and not any_set(~members):
        return
    present = ballot(threads.active, threads.batch.threads) & members
    if any_set(undefined := both(threads.mask, present >> (sources % WARP).astype(np.uint32) & 1 == 0)):
        where = first_set(undefined)
        lane, mask = int(value_at(sources, where)) % WARP, int(value_at(members, where))
        why = "has exited or does not exist" if mask >> lane & 1 else f"is not in the mask {mask:#010x}"
        what = f"a shuffle reads lane {lane}, which {why}, so its value is undefined"
        threads.batch.memory.report(Fault(what, where, kind="warp-mask", site=site))
