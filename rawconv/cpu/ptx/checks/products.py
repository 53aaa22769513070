"""The wgmma.fence that must lie between a thread's own writes to registers and a wgmma that takes them."""

from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import any_set, both, first_set
from rawconv.cpu.ptx.batch import Threads

_ADVICE = "Put wgmma.fence before the first wgmma, and after any other instruction writes its accumulators or its A."


def check_fenced(threads: Threads, site: int, writer: int | None) -> None:
    """`writer` is an instruction that can write one of its registers after the last fence.

    Compilers move such writes past a fence, so that is a mistake only if no fence has followed the last wait.
    """
    products = threads.batch.products
    unfenced = both(threads.mask, ~(products.fenced if writer is None else products.fenced_since_wait))
    if any_set(unfenced):
        where = first_set(unfenced)
        what = "a wgmma takes registers with no wgmma.fence since they were written"
        fault = Fault(what, where, kind="wgmma-fence", site=site, advice=_ADVICE)
        fault.other = None if writer is None else (where[1], writer)
        threads.batch.memory.report(fault)
        products.fenced = products.fenced | unfenced  # or each later wgmma would be named too
