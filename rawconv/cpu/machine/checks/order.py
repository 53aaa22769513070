"""Happens-before among the threads of one batch.

Barriers are common, so what they teach is kept as small arrays of times that serve all blocks at once. Only a thorough
run also follows locks, flags and mbarriers, by views; any other takes what came before a fence to be handed over.
"""

import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rawconv.cpu.machine.checks.history import ACTOR_MASK, ASYNCHRONOUS, History, time_of
from rawconv.cpu.machine.checks.views import Channels, PerThread, View, join
from rawconv.cpu.machine.values import S64, Mask, Shape, Value, any_set, by_warp, group_rows, spread


class _Knowledge(NamedTuple):
    """What every thread knew at one moment."""

    now: int
    floor: int  # all that is earlier lies behind a barrier of the whole block
    warps: Value  # [block or 1, a, b]: warp a is behind b's accesses before this time
    lanes: Value  # the same for [block or 1, thread, lane of its warp]; None until part of a warp synchronises
    converged: Value  # [block or 1, warp]: the time of its last warp-wide instruction
    views: PerThread[View] | None


class Order:
    def __init__(
        self, history: History, numbers: Value, threads: int, warp: int, lockstep: bool, thorough: bool
    ) -> None:
        self._history, self.numbers = history, numbers.tolist()
        self.shape: Shape = (len(numbers), threads)
        self._warp, self._lockstep, self._thorough = warp, lockstep, thorough
        self._start = self._floor = history.starts[-1]
        self._warps = np.zeros((1, threads // warp, threads // warp), S64)
        self._lanes: Value = None
        self._converged = np.zeros((1, threads // warp), S64)
        self._last_converged: tuple[int, Mask] = (0, None)
        self._views: PerThread[View] | None = None
        self._own_blocks: tuple[int, Value, Value] = (0, None, None)
        self._fences: dict[
            bool, PerThread[_Knowledge | None]
        ] = {}  # each thread's last; by whether it leaves the block
        self.proxy_fenced = np.zeros(self.shape if thorough else 0, S64)  # the async proxy sees writes before this time

    @property
    def blocks_agree(self) -> bool:
        """Whether all blocks have synchronised alike."""
        return (
            len(self._warps) == len(self._converged) == 1
            and self._views is None
            and (self._lanes is None or len(self._lanes) == 1)
        )

    def join_all(self) -> None:
        self._floor = self._history.now
        self._share_views(np.True_, np.True_)

    def join_warps(self, waited: Value, arrived: Value) -> None:
        """Put the warps that waited behind those that arrived. Both have shape (blocks or 1, warps)."""
        inherited = np.where(arrived[:, :, None], self._warps, 0).max(axis=1)
        learned = np.where(arrived, self._history.now, inherited)
        self._warps = np.where(waited[:, :, None], np.maximum(self._warps, learned[:, None, :]), self._warps)
        if self._views:
            self._share_views(*(np.repeat(warps, self._warp, axis=1) for warps in (waited, arrived)))

    def join_lanes(self, mask: Mask, members: Value = None) -> None:
        """__syncwarp. `members` has each thread's lanes as bits; by default, and in a quick run, all."""
        active = by_warp(np.True_ if mask is None else mask, self.shape[1], self._warp)
        if self._thorough and members is not None and any_set(~members):
            self._join_some_lanes(active, by_warp(members, self.shape[1]))
        else:
            own = np.eye(active.shape[1], dtype=bool)
            self._warps = np.where(active.any(axis=2)[:, :, None] & own, self._history.now, self._warps)
        self._share_within_warps(active)

    def converge(self, mask: Mask) -> None:
        """A shuffle or another warp-wide instruction.

        PTX promises no order of memory for it, but cooperative groups and CUTLASS rely on this much: the warp's reads
        are over, and one lane may acquire or release for all. Its writes still need __syncwarp within the warp.
        """
        now, (last, last_mask) = self._history.now, self._last_converged
        if now == last and mask is last_mask:
            return
        self._last_converged = now, mask
        active = by_warp(np.True_ if mask is None else mask, self.shape[1], self._warp)
        self._converged = np.where(active.any(axis=2), now, self._converged)
        self._share_within_warps(active)

    def _share_within_warps(self, active: Value) -> None:
        if self._views:
            ids = self._views.ids.reshape(self.shape[0], -1, self._warp)
            active = np.broadcast_to(active, ids.shape)
            highest = np.where(active, ids, 0).max(axis=2, keepdims=True)
            for block, warp in np.argwhere((active & (ids != highest)).any(axis=2)).tolist():
                threads = warp * self._warp + np.flatnonzero(active[block, warp])
                self._views.assign((block, threads), join(self._views.held_by(block, threads).values()))

    def _join_some_lanes(self, active: Value, members: Value) -> None:
        lanes = np.zeros((1, self.shape[1], self._warp), S64) if self._lanes is None else self._lanes
        lanes = lanes.reshape(len(lanes), -1, self._warp, self._warp)
        for bits in np.unique(np.where(active, members, 0)).tolist():
            together = active & (members == bits)
            learned = np.where(together, self._history.now, np.where(together[..., None], lanes, 0).max(axis=2))
            lanes = np.where(together[..., None], learned[:, :, None], lanes)
        self._lanes = lanes.reshape(len(lanes), -1, self._warp)

    def _share_views(self, waited: Value, arrived: Value) -> None:
        if not (views := self._views):
            return
        waited, arrived = spread(waited, self.shape), spread(waited | arrived, self.shape)
        highest = np.where(arrived, views.ids, 0).max(axis=1, keepdims=True)
        mixed = (arrived & (views.ids != highest)).any(axis=1)
        simple = mixed & ~(arrived & (views.ids != highest) & (views.ids != 0)).any(axis=1)  # one view, or none
        views.share(simple[:, None] & waited, highest)
        for block in np.flatnonzero(mixed & ~simple).tolist():
            views.assign((block, waited[block]), join(views.held_by(block, arrived[block]).values()))

    def fence(self, mask: Mask, beyond_block: bool) -> None:
        if not self._thorough:
            self.publish(mask)
            return
        known = self._knowledge()._replace(views=self._views.copy() if self._views else None)
        if beyond_block not in self._fences:
            self._fences[beyond_block] = PerThread(self.shape, None)
        self._fences[beyond_block].assign(Ellipsis if mask is None else spread(mask, self.shape), known)

    def publish(self, mask: Mask) -> None:
        """A quick run's stand-in for any release: the whole block is behind what these warps have done."""
        if not self._thorough:
            warps = by_warp(np.True_ if mask is None else mask, self.shape[1], self._warp).any(axis=2)
            self._warps = np.where(warps[:, None, :], self._history.now, self._warps)

    def fence_proxy(self, mask: Mask) -> None:
        """The async proxy sees every write that one of these threads is behind."""
        active = spread(np.True_ if mask is None else mask, self.shape)
        places = {number: block for block, number in enumerate(self.numbers)}
        for block in np.flatnonzero(active.any(axis=1)).tolist():
            for key, times in self.view_of(block, np.flatnonzero(active[block])).items():
                if isinstance(key, int) and key in places:
                    self.proxy_fenced[places[key]] = np.maximum(self.proxy_fenced[places[key]], times)

    def _knowledge(self) -> _Knowledge:
        return _Knowledge(self._history.now, self._floor, self._warps, self._lanes, self._converged, self._views)

    def view_of(self, blocks: Value, threads: Value, known: _Knowledge | None = None) -> View:
        """All that these threads have done and learned, for a release. `blocks` has the block of each, or of all."""
        known = known or self._knowledge()
        present, rows = np.unique(blocks, return_inverse=True) if np.ndim(blocks) else (np.array([blocks]), 0)
        warps = threads // self._warp
        own = np.zeros((len(present), known.warps.shape[1]), bool)
        own[rows, warps] = True
        by_warps = np.maximum((known.warps[present % len(known.warps)] * own[:, :, None]).max(axis=1), known.floor)
        behind = known.now if self._lockstep else known.converged[present % len(known.converged)]
        times = np.repeat(np.maximum(by_warps, behind * own), self._warp, axis=1)
        if known.lanes is not None:
            by_lane = times.reshape(len(present), -1, self._warp)
            places: Value = rows, warps
            np.maximum.at(by_lane, places, known.lanes[blocks % len(known.lanes), threads])
        times[rows, threads] = known.now
        done: View = {self.numbers[block]: row for block, row in zip(present.tolist(), times, strict=True)}
        return join([done, *known.views.held_by(blocks, threads).values()]) if known.views else done

    def acquire(self, blocks: Value, threads: Value, view: View) -> None:
        if not view:
            return
        self._last_converged = (0, None)
        self._views = views = self._views or PerThread(self.shape, {})
        for number, held in views.held_by(blocks, threads).items():
            if (joined := join([held, view])) is not held:
                chosen = views.ids[blocks, threads] == number
                views.assign((blocks[chosen] if np.ndim(blocks) else blocks, threads[chosen]), joined)

    @property
    def has_fences(self) -> bool:
        return bool(self._fences)

    def release_to(self, channels: Channels, actors: Value, addresses: Value) -> None:
        """A synchronizing write hands over what its thread knew at its last fence."""
        for beyond_block, fences in self._fences.items():
            ids = fences.ids.ravel()[actors]
            if len(fenced := np.flatnonzero(ids)):
                writes = actors[fenced], addresses[fenced], ids[fenced]
                channels.release(functools.partial(self._released, fences.items, beyond_block, *writes))

    def _released(
        self, known: dict[int, Any], beyond_block: bool, actors: Value, addresses: Value, fences: Value
    ) -> Iterator[tuple[int, int | None, View]]:
        blocks, threads = np.divmod(actors, self.shape[1])
        for (address, fence, block), rows in group_rows(addresses, fences, blocks * (not beyond_block)):
            view = self.view_of(blocks[rows], threads[rows], known[fence])
            yield address, None if beyond_block else self.numbers[block], view

    def acquire_from(self, channels: Channels, actors: Value, addresses: Value) -> None:
        released = channels.by_address()
        used = np.isin(addresses, [address for address in np.unique(addresses).tolist() if address in released])
        blocks, threads = np.divmod(actors[used], self.shape[1])
        for (address,), rows in group_rows(addresses[used]):
            channel = released[address]
            self.acquire(blocks[rows], threads[rows], channel.get(None, {}))
            for (block,), own in group_rows(blocks[rows]) if channel.keys() != {None} else ():
                self.acquire(block, threads[rows[own]], channel.get(self.numbers[block], {}))

    def unordered(self, actors: Value, stamps: Value, are_reads: bool) -> Value:
        """For flat pairs, whether the stamp's access may come at the same time as what the actor does now."""
        block, thread = np.divmod(actors, self.shape[1])
        other_block, other = np.divmod(stamps & ACTOR_MASK, self.shape[1])
        time, asynchronous = time_of(stamps), stamps >= ASYNCHRONOUS
        mine, theirs = thread // self._warp, other // self._warp
        known = np.maximum(self._warps[block % len(self._warps), mine, theirs], self._floor)
        if self._lanes is not None:
            by_lane = self._lanes[block % len(self._lanes), thread, other % self._warp]
            known = np.maximum(known, np.where(mine == theirs, by_lane, 0))
        if are_reads:
            known = np.maximum(known, np.where(mine == theirs, self._converged[block % len(self._converged), mine], 0))
        itself = mine == theirs if self._lockstep else thread == other
        racing = asynchronous | (time < self._start) | (block != other_block) | ((time >= known) & ~itself)
        if self._views and any_set(racing):
            ids = self._views.ids.ravel()[actors]
            is_near = ~asynchronous & (time >= self._start) & (block == other_block)
            if any_set(near := racing & is_near):
                rows_by_actor, times = self._views_of_own_blocks(self._views)
                racing &= ~near | (time >= times[rows_by_actor[actors], other])
            rest = np.flatnonzero(racing & ~is_near & (ids != 0))
            # An agent's accesses differ by time; a thread's only by its batch.
            epochs = np.where(
                asynchronous[rest], -time[rest], np.searchsorted(self._history.starts, time[rest], "right")
            )
            for (number, _, their_block), rows in group_rows(ids[rest], epochs, other_block[rest]):
                pairs = rest[rows]
                known = self._views.items[number].get(self._key(int(stamps[pairs[0]]), their_block), 0)
                racing[pairs] = time[pairs] >= (known[other[pairs]] if np.ndim(known) else known)
        return racing

    def _views_of_own_blocks(self, views: PerThread[View]) -> tuple[Value, Value]:
        """What each actor's view says of its own block's threads: a row for each actor, and those rows."""
        if self._own_blocks[0] != views.version:
            keys = (views.ids * self.shape[0] + np.arange(self.shape[0])[:, None]).ravel()
            starts = np.flatnonzero(np.diff(keys, prepend=-1))
            distinct, rows = np.unique(keys[starts], return_inverse=True)
            times = np.zeros((len(distinct), self.shape[1]), S64)
            for row, key in enumerate(distinct.tolist()):
                times[row] = views.items[key // self.shape[0]].get(self.numbers[key % self.shape[0]], 0)
            self._own_blocks = views.version, np.repeat(rows, np.diff(starts, append=len(keys))), times
        return self._own_blocks[1:]

    def _key(self, stamp: int, block: int) -> Hashable:
        agent = self._history.events[time_of(stamp)].agent
        if agent and stamp >= ASYNCHRONOUS:
            return agent.completion
        return self._history.block_number(time_of(stamp), block)
