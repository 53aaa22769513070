"""Atomic updates. Threads that meet at an address take their turns in the order of their numbers."""

from collections.abc import Callable

import numpy as np

from rawconv.cpu.machine.access import Access
from rawconv.cpu.machine.memory import Memory
from rawconv.cpu.machine.values import U64, Mask, Value, spread

Update = Callable[[Value, Value], Value]  # from the old value and the operand to the new value


def exchange(old: Value, new: Value) -> Value:
    return new


class _Queues:
    """The threads, sorted so that those with one address are neighbours."""

    def __init__(self, index: Value) -> None:
        self.order = np.argsort(index, kind="stable")
        self.index = index[self.order]
        self.starts = np.flatnonzero(np.diff(self.index, prepend=-1))
        self.lengths = np.diff(self.starts, append=len(index))

    def unsorted(self, in_order: Value) -> Value:
        values = np.empty_like(in_order)
        values[self.order] = in_order
        return values


def _in_rounds(memory: Value, queues: _Queues, update: Update, operand: Value) -> Value:
    old = np.empty(len(operand), memory.dtype)
    starts, lengths = queues.starts, queues.lengths
    for turn in range(int(lengths.max())):
        starts, lengths = starts[lengths > turn], lengths[lengths > turn]
        now, cells = starts + turn, queues.index[starts]
        old[now] = memory[cells]
        memory[cells] = update(old[now], operand[now])
    return old


def _by_address(memory: Value, queues: _Queues, update: np.ufunc, operand: Value) -> Value:
    old = np.empty(len(operand), memory.dtype)
    for start, length in zip(queues.starts.tolist(), queues.lengths.tolist(), strict=True):
        cell = queues.index[start]
        running = update.accumulate(np.append(memory[cell], operand[start : start + length]), dtype=memory.dtype)
        old[start : start + length], memory[cell] = running[:-1], running[-1]
    return old


def _exchange(memory: Value, queues: _Queues, new: Value) -> Value:
    old = np.roll(new, 1)
    cells = queues.index[queues.starts]
    old[queues.starts], memory[cells] = memory[cells], new[queues.starts + queues.lengths - 1]
    return old


def _same_bits(a: Value, b: Value) -> Value:
    return a == b if a.itemsize <= 8 else (a.view(U64) == b.view(U64)).reshape(-1, 2).all(axis=1)


def _compare_and_swap(memory: Value, queues: _Queues, expected: Value, new: Value) -> Value:
    """In each round, the first thread at each address whose comparison holds succeeds, and those before it fail."""
    old = np.empty(len(new), memory.dtype)
    pending = np.arange(len(new))
    while len(pending):
        cells = queues.index[pending]
        old[pending] = memory[cells]
        matching = pending[_same_bits(old[pending], expected[pending])]
        if not len(matching):
            break
        won, first = np.unique(queues.index[matching], return_index=True)
        winners = matching[first]
        memory[won] = new[winners]
        slot = np.minimum(np.searchsorted(won, cells), len(won) - 1)
        pending = pending[(won[slot] == cells) & (pending > winners[slot])]
    return old


def take_turns(update: Update | None, memory: Value, index: Value, operands: list[Value], wanted: bool = True) -> Value:
    """Update flat memory, and return what each thread found there if that is wanted.

    None is compare-and-swap, whose operands are the expected value and the new one.
    """
    if isinstance(update, np.ufunc) and not wanted:
        update.at(memory, index, operands[0])
        return 0
    queues = _Queues(index)
    operands = [operand[queues.order] for operand in operands]
    if update is None:
        in_order = _compare_and_swap(memory, queues, *operands)
    elif update is exchange:
        in_order = _exchange(memory, queues, *operands)
    elif isinstance(update, np.ufunc) and len(queues.starts) < queues.lengths.max():
        in_order = _by_address(memory, queues, update, *operands)
    else:
        in_order = _in_rounds(memory, queues, update, *operands)
    return queues.unsorted(in_order)


def at_each_address(
    memory: Memory,
    access: Access,
    base: Value,
    mask: Mask,
    values: list[Value],
    apply: Callable[..., Value],
) -> Value:
    """Call `apply(space, memory, index, operands)` with the active threads of each region, flat."""
    shape, dtype = memory.shape, values[0].dtype
    memory.stores += 1
    found = np.zeros(shape, dtype)
    for piece in memory.resolve(access, base, mask):
        region = piece.region
        memory.checker.update(access, piece)
        active = spread(np.True_ if piece.mask is None else piece.mask, shape)
        index = spread(piece.flat_cell(access.size), shape)[active]
        cells = region.cells(access.size).reshape(-1).view(dtype)
        found[active] = apply(region.space, cells, index, [spread(value, shape)[active] for value in values])
    return found


def update_in_turns(
    memory: Memory,
    access: Access,
    base: Value,
    mask: Mask,
    update: Update | None,
    *operands: Value,
) -> Value:
    """One atomic instruction, on memory of the operands' dtype. Returns the old values."""

    def apply(space: str, cells: Value, index: Value, flat: list[Value]) -> Value:
        return take_turns(update, cells, index, flat)

    return at_each_address(memory, access, base, mask, list(operands), apply)
