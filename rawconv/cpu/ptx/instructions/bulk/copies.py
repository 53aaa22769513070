"""cp.async.bulk and cp.reduce.async.bulk on plain runs of bytes, st.async, red.async, and the bulk async-groups."""

import numpy as np

from rawconv.cpu.machine.access import Agent
from rawconv.cpu.machine.checks.views import View
from rawconv.cpu.machine.values import U32, UNSIGNED, Value, value_at
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.instructions.bulk.boxes import CHUNK
from rawconv.cpu.ptx.instructions.bulk.issue import (
    MODIFIERS,
    REDUCTIONS,
    Delivery,
    Issue,
    for_each_thread,
    group_completion,
    spaces_of,
)
from rawconv.cpu.ptx.instructions.table import Opcode, Semantics, instruction
from rawconv.cpu.ptx.site import Site

_NAME = "a bulk copy"
_TYPES = "f16 bf16 b32 u32 s32 b64 u64 s64 f32 f64"


@instruction("cp", modifiers="async bulk commit_group wait_group read")
def _manage(opcode: Opcode) -> Semantics:
    commits = opcode.choice("commit_group wait_group") == "commit_group"
    parts = ("read",) if opcode.has("read") else ("read", "write")

    def bind(site: Site) -> Step:
        site.expect(0 if commits else 1)
        left_open = 0 if commits else site.integer(site.operands[0])

        def step(registers: Registers, threads: Threads) -> None:
            batch = threads.batch
            for where, groups in batch.bulk_groups.items():  # a thread that has made no copy has only empty groups
                if not value_at(threads.active, where):
                    continue
                if commits:
                    groups.commits.append(batch.memory.checker.history.now)
                elif len(groups.commits) > left_open:
                    groups.read_before = max(groups.read_before, time := groups.commits[-1 - left_open])
                    view: View = {group_completion(batch, where, part): time for part in parts}
                    batch.memory.order.acquire(where[0], np.array(where[1:]), view)

        return step

    return Semantics(bind, writes=False)


@instruction("cp", modifiers="async bulk prefetch tensor 1d 2d 3d 4d 5d tile im2col L2 global L2::cache_hint")
def _prefetch(opcode: Opcode) -> Semantics:
    opcode.choice("prefetch")
    return Semantics(None, writes=False)


@instruction("cp", _TYPES, f"{MODIFIERS} {REDUCTIONS} noftz", type_counts=(0, 1))
def _copy(opcode: Opcode) -> Semantics:
    opcode.choice("bulk")
    to_space, from_space = spaces_of(opcode)
    reduction = opcode if opcode.has("reduce") else None

    def bind(site: Site) -> Step:
        site.expect(*((3, 4) if to_space == "global" else (4, 5, 6)))
        to, source = site.address(site.operands[0]), site.address(site.operands[1])
        length = site.source(site.operands[2], U32)
        delivery = None if to_space == "global" else Delivery(opcode, site, site.operands[3], site.operands[4:])

        def copy(issue: Issue) -> None:
            issue.require_aligned("its size", issue.number(length), CHUNK)
            offsets = np.arange(0, issue.number(length), CHUNK)

            def fetch(agent: Agent) -> Value:
                access = issue.access(from_space, CHUNK, "read")
                return issue.memory.gather(access, issue.where, issue.address(source) + offsets, agent)

            if len(offsets) and delivery:
                delivery.deliver(issue, _NAME, issue.address(to) + offsets, fetch, reduction)
            elif len(offsets):
                cells = fetch(issue.group_agent(_NAME, "read"))
                issue.write("global", issue.address(to) + offsets, cells, issue.group_agent(_NAME, "write"), reduction)

        return for_each_thread(site, copy)

    return Semantics(bind, writes=False)


@instruction(
    "st red", _TYPES, f"async weak relaxed cluster shared::cluster mbarrier::complete_tx::bytes v2 v4 {REDUCTIONS}"
)
def _store_asynchronously(opcode: Opcode) -> Semantics:
    opcode.choice("mbarrier::complete_tx::bytes")
    reduction, word = opcode if opcode.name == "red" else None, UNSIGNED[opcode.dtype.itemsize]

    def bind(site: Site) -> Step:
        site.expect(3)
        to, slots = site.address(site.operands[0]), site.sources(site.operands[1], opcode.dtype)
        delivery = Delivery(opcode, site, site.operands[2], [])

        def store(issue: Issue) -> None:
            cells = np.array([issue.number(slot) for slot in slots], word)
            addresses = issue.shared_address(to) + np.arange(len(slots)) * word.itemsize
            delivery.deliver(issue, f"{opcode.name}.async", addresses, lambda agent: cells, reduction)

        return for_each_thread(site, store)

    return Semantics(bind, writes=False)
