"""atom and red. Threads that meet at an address take their turns in the order of their numbers."""

import functools

import numpy as np

from rawconv.cpu.machine.memory import Access
from rawconv.cpu.machine.values import F32, F64, Value, any_set, spread
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.floats import FORMATS, canonical, flush, round_to, to_single
from rawconv.cpu.ptx.instructions.arithmetic.half import HALVES, high_half, low_half, pair_of
from rawconv.cpu.ptx.instructions.moves import CACHE_HINTS, SCOPES, SPACES, bind_access, space_of
from rawconv.cpu.ptx.instructions.table import Opcode, Operation, Semantics, instruction
from rawconv.cpu.ptx.site import Site
from rawconv.numerics.rounding import odd_sum

_UPDATES: dict[str, Operation] = {
    "add": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: (old + 1) * (old < limit),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
_NAMES = " ".join([*_UPDATES, "cas"])
_MODIFIERS = f"{_NAMES} {SPACES} {SCOPES} {CACHE_HINTS} relaxed acquire release acq_rel noftz"
# Sums of numbers above this cannot be subnormal, so flushing makes no difference to them.
_NEVER_FLUSHED = 2.0**-100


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


def _in_rounds(memory: Value, queues: _Queues, update: Operation, operand: Value) -> Value:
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


def _compare_and_swap(memory: Value, queues: _Queues, expected: Value, new: Value) -> Value:
    """In each round, the first thread at each address whose comparison holds succeeds, and those before it fail."""
    old = np.empty(len(new), memory.dtype)
    pending = np.arange(len(new))
    while len(pending):
        cells = queues.index[pending]
        old[pending] = memory[cells]
        matching = pending[old[pending] == expected[pending]]
        if not len(matching):
            break
        won, first = np.unique(queues.index[matching], return_index=True)
        winners = matching[first]
        memory[won] = new[winners]
        slot = np.minimum(np.searchsorted(won, cells), len(won) - 1)
        pending = pending[(won[slot] == cells) & (pending > winners[slot])]
    return old


def _add_halves(type_name: str) -> Operation:
    form = FORMATS[type_name]

    def one(a: Value, b: Value) -> Value:
        return round_to(odd_sum(to_single(a, form).astype(F64), to_single(b, form).astype(F64), "rn"), form, "rn")

    if type_name.endswith("x2"):
        return lambda a, b: pair_of(one(low_half(a), low_half(b)), one(high_half(a), high_half(b)))
    return one


def _is_plain(values: Value) -> bool:
    return not any_set(~np.isfinite(values) | ((values != 0) & (np.abs(values) < _NEVER_FLUSHED)))


def _update_for(opcode: Opcode, space: str, current: Value, operand: Value) -> Operation:
    if opcode.types[0] in HALVES.split():
        return _add_halves(opcode.types[0])
    if opcode.dtype is F32 and opcode.has("add") and not (_is_plain(operand) and _is_plain(current)):
        if space == "global":
            return lambda a, b: canonical(flush(flush(a) + flush(b)))
        return lambda a, b: canonical(a + b)
    if opcode.dtype is F64 and not (_is_plain(operand) and _is_plain(current)):
        if space == "global":
            return lambda a, b: np.where(b != b, b, np.where(a != a, a, a + b))  # a signalling NaN stays one
        return lambda a, b: a + np.where(a != a, a, b)  # of two NaNs the old one wins, whichever NumPy would keep
    return _UPDATES[opcode.choice(_NAMES)]


def _apply(opcode: Opcode, wanted: bool, space: str, memory: Value, index: Value, operands: list[Value]) -> Value:
    """Update memory, and return what each thread found there if that is wanted."""
    name = opcode.choice(_NAMES)
    update = None if name == "cas" else _update_for(opcode, space, memory[index], operands[0])
    if isinstance(update, np.ufunc) and not wanted:
        update.at(memory, index, operands[0])
        return 0
    queues = _Queues(index)
    operands = [operand[queues.order] for operand in operands]
    if update is None:
        in_order = _compare_and_swap(memory, queues, *operands)
    elif name == "exch":
        in_order = _exchange(memory, queues, *operands)
    elif isinstance(update, np.ufunc) and len(queues.starts) < queues.lengths.max():
        in_order = _by_address(memory, queues, update, *operands)
    else:
        in_order = _in_rounds(memory, queues, update, *operands)
    return queues.unsorted(in_order)


def _at_each_address(
    threads: Threads, access: Access, base: Value, values: list[Value], apply: Operation, *, tracked: bool
) -> Value:
    """Call `apply(space, memory, index, operands)` with the active threads of each region, flat."""
    memory, dtype = threads.batch.memory, values[0].dtype
    shape = memory.shape
    found = np.zeros(shape, dtype)
    for piece in memory.resolve(access, base, threads.mask):
        region = piece.region
        if tracked and memory.races and region.space == "shared":
            memory.races.update(piece.touch(access))
        active = spread(np.True_ if piece.mask is None else piece.mask, shape)
        index = spread(piece.flat_cell(access.size), shape)[active]
        cells = region.cells(access.size).reshape(-1).view(dtype)
        found[active] = apply(region.space, cells, index, [spread(value, shape)[active] for value in values])
    return found


def update_in_turns(threads: Threads, access: Access, base: Value, update: Operation, operand: Value) -> Value:
    """Any atomic `update(old, operand)`, unseen by the race check. Returns the old values."""

    def apply(space: str, memory: Value, index: Value, operands: list[Value]) -> Value:
        queues = _Queues(index)
        return queues.unsorted(_in_rounds(memory, queues, update, operands[0][queues.order]))

    return _at_each_address(threads, access, base, [operand], apply, tracked=False)


@instruction("atom red", f"b16 b32 b64 u32 u64 s32 s64 f32 f64 {HALVES}", _MODIFIERS)
def _atomic(opcode: Opcode) -> Semantics:
    dtype, has_result = opcode.dtype, opcode.name == "atom"
    count = 2 if opcode.choice(_NAMES) == "cas" else 1
    releases = opcode.has("release") or opcode.has("acq_rel")

    def bind(site: Site) -> Step:
        site.expect(has_result + count + 1, has_result + count + 2)
        address, *sources = site.operands[has_result:]
        base, access = bind_access(site, space_of(opcode), address, dtype.itemsize, "atomic update", True)
        readers = [site.reader(source, dtype) for source in sources[:count]]
        target = site.target(site.operands[0]) if has_result else site.layout.add(None)
        apply = functools.partial(_apply, opcode, has_result and site.operands[0] not in site.layout.unread)

        def step(registers: Registers, threads: Threads) -> None:
            races = threads.batch.memory.races
            if releases and races:
                races.publish(threads.mask)
            values = [read(registers) for read in readers]
            registers[target] = _at_each_address(threads, access, registers[base], values, apply, tracked=True)

        return step

    return Semantics(bind, writes=has_result, polls=has_result)
