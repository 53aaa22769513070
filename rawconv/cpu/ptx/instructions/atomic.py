"""atom and red."""

import functools

import numpy as np

from rawconv.cpu.machine.atomics import at_each_address, exchange, take_turns
from rawconv.cpu.machine.values import F32, F64, Value, any_set
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.floats import FORMATS, canonical, flush, round_to, to_single
from rawconv.cpu.ptx.instructions.arithmetic.half import HALVES, high_half, low_half, pair_of
from rawconv.cpu.ptx.instructions.arithmetic.single import extreme
from rawconv.cpu.ptx.instructions.moves import CACHE_HINTS, SCOPES, SPACES, bind_access, space_of
from rawconv.cpu.ptx.instructions.table import Opcode, Operation, Semantics, instruction
from rawconv.cpu.ptx.site import Site
from rawconv.cpu.ptx.syntax import SINK, Unsupported, items
from rawconv.numerics import dtypes
from rawconv.numerics.rounding import odd_sum

_UPDATES: dict[str, Operation] = {
    "add": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": np.minimum,
    "max": np.maximum,
    "exch": exchange,
    "inc": lambda old, limit: (old + 1) * (old < limit),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
_NAMES = " ".join([*_UPDATES, "cas"])
_MODIFIERS = f"{_NAMES} {SPACES} {SCOPES} {CACHE_HINTS} relaxed acquire release acq_rel noftz v2 v4 v8"
# Sums of numbers above this cannot be subnormal, so flushing makes no difference to them.
_NEVER_FLUSHED = 2.0**-100


def _on_halves(opcode: Opcode) -> Operation:
    type_name = opcode.types[0]
    form, choose = FORMATS[type_name], None if opcode.has("add") else extreme(Opcode(opcode.choice("min max"), (), ()))

    def one(a: Value, b: Value) -> Value:
        if choose:
            return round_to(choose(to_single(a, form), to_single(b, form)), form, "rn")
        return round_to(odd_sum(to_single(a, form).astype(F64), to_single(b, form).astype(F64), "rn"), form, "rn")

    if type_name.endswith("x2"):
        return lambda a, b: pair_of(one(low_half(a), low_half(b)), one(high_half(a), high_half(b)))
    return one


def _is_plain(values: Value) -> bool:
    return not any_set(~np.isfinite(values) | ((values != 0) & (np.abs(values) < _NEVER_FLUSHED)))


def update_of(opcode: Opcode, space: str, current: Value, operand: Value) -> Operation:
    if opcode.types[0] in HALVES.split():
        return _on_halves(opcode)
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
    if name == "add" and opcode.types[0] in HALVES.split():
        halves = dtypes.resolve(FORMATS[opcode.types[0]].name)
        count = opcode.dtype.itemsize // halves.itemsize
        each, values = (index[:, None] * count + np.arange(count)).ravel(), operands[0].view(halves)
        if np.isfinite(values).all() and np.isfinite(memory.view(halves)[each]).all():  # so no NaN can come of it
            old = take_turns(np.add, memory.view(halves), each, [values], wanted)
            return old.view(opcode.dtype) if wanted else old
    update = None if name == "cas" else update_of(opcode, space, memory[index], operands[0])
    return take_turns(update, memory, index, operands, wanted)


@instruction("atom red", f"b16 b32 b64 b128 u32 u64 s32 s64 f32 f64 {HALVES}", _MODIFIERS)
def _atomic(opcode: Opcode) -> Semantics:
    dtype, has_result = opcode.dtype, opcode.name == "atom"
    count = 2 if opcode.choice(_NAMES) == "cas" else 1
    releases = opcode.has("release") or opcode.has("acq_rel")

    def bind(site: Site) -> Step:
        site.expect(has_result + count + 1, has_result + count + 2)
        address, *sources = site.operands[has_result:]
        elements = list(zip(*(site.readers(source, dtype) for source in sources[:count]), strict=False))
        base, whole = bind_access(
            site, space_of(opcode), address, dtype.itemsize * len(elements), "atomic update", True
        )
        results = items(site.operands[0]) if has_result else ()
        observed = any(result != SINK and result not in site.layout.unread for result in results)
        whole = whole._replace(observed=observed)
        if opcode.choice(_NAMES) in ("and", "or", "exch"):  # these set bits, whatever was there
            whole = whole._replace(needed=())
        accesses = [
            whole._replace(offset=whole.offset + at, size=dtype.itemsize) for at in range(0, whole.size, dtype.itemsize)
        ]
        targets = [site.target(result) for result in results] or [site.layout.add(None) for _ in elements]
        if len(targets) != len(elements):
            raise Unsupported("its operands differ in length")
        apply = functools.partial(_apply, opcode, observed)

        def step(registers: Registers, threads: Threads) -> None:
            memory, at = threads.batch.memory, registers[base]
            if releases:
                memory.fence(threads.mask, beyond_block=not opcode.has("cta"))
            if len(elements) > 1:  # each element is atomic by itself, but the whole must be aligned
                memory.resolve(whole, at, threads.mask)
            operands = [[read(registers) for read in readers] for readers in elements]
            for target, access, values in zip(targets, accesses, operands, strict=True):
                registers[target] = at_each_address(memory, access, at, threads.mask, values, apply)

        return step

    return Semantics(bind, writes=has_result, polls=has_result)
