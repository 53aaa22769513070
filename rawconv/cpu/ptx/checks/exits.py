"""What must be over by the time that a block exits."""

import numpy as np

from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.ptx.batch import Batch


def check_finished(batch: Batch) -> None:
    report = batch.memory.report
    for barrier in batch.mbarriers.values():
        if barrier.last_transfer and barrier.bytes_completed != barrier.bytes_expected:
            where, site = barrier.last_transfer
            what = f"{barrier} has a wrong byte count when the block exits: {barrier.describe_phase()}"
            report(Fault(what, where, kind="byte-count", site=site))
    for where, groups in batch.bulk_groups.items():
        if groups.latest and groups.latest[0] >= groups.read_before:
            what = "the block exits while a bulk copy may still be reading its shared memory"
            advice = "Commit the copy and wait for it (cp.async.bulk.wait_group.read) first."
            report(Fault(what, where, kind="async-race", site=groups.latest[1], advice=advice))
    order = batch.memory.order
    everyone = np.arange(batch.threads)
    for (host, guest), (time, thread, site) in batch.memory.checker.visits.items():
        # Blocks exit in no particular order here, so ask whether anything made the host wait.
        known = order.view_of(host, everyone).get(order.numbers[guest])
        if known is None or known[thread] <= time:
            rank = host % batch.memory.cluster
            what = f"this thread accesses the shared memory of the block of rank {rank}, which may have exited"
            advice = "End the kernel with a barrier of the cluster."
            report(Fault(what, (guest, thread), kind="exited-block", site=site, advice=advice))
