"""The table that maps an opcode to its meaning, and the common case: a function of registers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import DType, Value, reinterpret, widen
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.site import Site
from rawconv.cpu.ptx.syntax import Address, Instruction, Negated, Register, Unsupported, items
from rawconv.cpu.ptx.types import TYPES

WHOLE_WARP = -2

Operation = Callable[..., Value]


class Opcode(NamedTuple):
    """`cvt.rn.f16.f32` has the name cvt, the modifier rn, and the types f16 and f32."""

    name: str
    modifiers: tuple[str, ...]
    types: tuple[str, ...]

    def has(self, modifier: str) -> bool:
        return modifier in self.modifiers

    def choice(self, options: str, default: str | None = None) -> str:
        """Which of these modifiers it has."""
        chosen = next((modifier for modifier in self.modifiers if modifier in options.split()), default)
        if chosen is None:
            raise Unsupported(f"it needs one of the modifiers {options}")
        return chosen

    @property
    def dtype(self) -> DType:
        return TYPES[self.types[0]]

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize


@dataclass
class Ending:
    """An instruction that ends a basic block, and that the scheduler carries out."""

    instruction: Instruction


@dataclass
class Await(Ending):
    """Threads go on once a condition holds for them."""

    ready: Callable[[Registers, Threads], Value]
    finish: Callable[[Registers, Threads], None]  # for the threads that go on
    explain: Callable[[Registers, Threads], Fault]  # why they never will
    target: int | None = None  # if the wait may time out: the predicate that says whether it succeeded


@dataclass(frozen=True)
class Semantics:
    bind: Callable[[Site], Step] | None  # None if it does nothing here, or only steers control
    writes: bool = True  # its first operand is its result
    members: int | None = None  # the operand that names the lanes it waits for, or WHOLE_WARP
    polls: bool = False  # a loop around it may be waiting for another thread
    steers: bool = False  # it ends a basic block, and the scheduler carries it out
    awaits: Callable[[Site], Await] | None = None  # with `steers`
    together: Callable[[list[Site]], Step] | None = None  # binds a run of it, whose members are independent
    accumulates: bool = False  # its result is a source too
    carry_in: bool = False  # the carry flag is one more source
    carry_out: bool = False  # and one more result
    elementwise: tuple[Operation, tuple[DType, ...]] | None = None  # so that a run of it can be done at once


Builder = Callable[[Opcode], Semantics]


class _Entry(NamedTuple):
    types: frozenset[str]
    modifiers: frozenset[str]
    type_counts: tuple[int, ...]
    needs: frozenset[str]
    build: Builder


_TABLE: dict[str, list[_Entry]] = {}


def instruction(
    names: str, types: str = "", modifiers: str = "", *, type_counts: tuple[int, ...] = (), needs: str = ""
) -> Callable[[Builder], Builder]:
    """Enter instructions into the table, with all the types and modifiers that they may have.

    `needs` lists words of which an opcode must have one, where two entries would otherwise take it.
    """

    def enter(build: Builder) -> Builder:
        counts = type_counts or (1 if types else 0,)
        for name in names.split():
            entry = _Entry(
                frozenset(types.split()), frozenset(modifiers.split()), counts, frozenset(needs.split()), build
            )
            _TABLE.setdefault(name, []).append(entry)
        return build

    return enter


def names() -> list[str]:
    return sorted(_TABLE)


@functools.lru_cache(maxsize=4096)
def look_up(text: str) -> tuple[Opcode, Semantics]:
    name, *words = text.split(".")
    types = tuple(word for word in words if word in TYPES)
    opcode = Opcode(name, tuple(word for word in words if word not in TYPES), types)
    for entry in _TABLE.get(name, ()):
        fits = entry.types.issuperset(types) and entry.modifiers.issuperset(opcode.modifiers)
        if fits and len(types) in entry.type_counts and not (entry.needs and entry.needs.isdisjoint(words)):
            return opcode, entry.build(opcode)
    raise Unsupported("the CPU device lacks this instruction")


def pure(
    operation: Operation,
    *inputs: DType,
    pair: Operation | None = None,
    widens: bool = False,
    costly: bool = False,
    carry_in: bool = False,
    carry_out: bool = False,
) -> Semantics:
    """An instruction whose result is `operation(*sources)`. With two results, `d|p`, they are `pair(*sources)`.

    `costly` marks an elementwise operation of many NumPy calls, which is worth doing for several instructions at once.
    """

    def bind(site: Site) -> Step:
        site.expect(len(inputs) + 1)
        result = site.operands[0]
        if pair and len(items(result)) == 2:
            return _bind_pair(site, pair, inputs)
        if widens and isinstance(result, Register):
            size = result.size
            return bind_operation(site, lambda *values: widen(operation(*values), size), inputs)
        return bind_operation(site, operation, inputs)

    return Semantics(bind, carry_in=carry_in, carry_out=carry_out, elementwise=(operation, inputs) if costly else None)


def _bind_pair(site: Site, operation: Operation, inputs: tuple[DType, ...]) -> Step:
    first, second = site.targets(site.operands[0])
    readers = [site.reader(operand, dtype) for operand, dtype in zip(site.operands[1:], inputs, strict=True)]

    def step(registers: Registers, threads: Threads) -> None:
        registers[first], registers[second] = operation(*[read(registers) for read in readers])

    return step


def bind_operation(site: Site, operation: Operation, inputs: tuple[DType, ...]) -> Step:
    """Most of a kernel's steps come from here, so the usual numbers of sources are written out."""
    target = site.target(site.operands[0])
    sources = list(zip(site.operands[1:], inputs, strict=True))
    if len(inputs) > 3 or any(isinstance(operand, Negated | Address) for operand, _ in sources):
        readers = [site.reader(operand, dtype) for operand, dtype in sources]

        def general(registers: Registers, threads: Threads) -> None:
            registers[target] = operation(*[read(registers) for read in readers])

        return general
    slots = [site.source(operand, dtype) for operand, dtype in sources]
    return (_unary, _binary, _ternary)[len(inputs) - 1](operation, target, slots, inputs)


def _unary(operation: Operation, target: int, slots: list[int], inputs: tuple[DType, ...]) -> Step:
    (slot,), (dtype,) = slots, inputs

    def step(registers: Registers, threads: Threads) -> None:
        a = registers[slot]
        registers[target] = operation(a if a.dtype is dtype else reinterpret(a, dtype))

    return step


def _binary(operation: Operation, target: int, slots: list[int], inputs: tuple[DType, ...]) -> Step:
    (slot_a, slot_b), (type_a, type_b) = slots, inputs

    def step(registers: Registers, threads: Threads) -> None:
        a, b = registers[slot_a], registers[slot_b]
        registers[target] = operation(
            a if a.dtype is type_a else reinterpret(a, type_a),
            b if b.dtype is type_b else reinterpret(b, type_b),
        )

    return step


def _ternary(operation: Operation, target: int, slots: list[int], inputs: tuple[DType, ...]) -> Step:
    (slot_a, slot_b, slot_c), (type_a, type_b, type_c) = slots, inputs

    def step(registers: Registers, threads: Threads) -> None:
        a, b, c = registers[slot_a], registers[slot_b], registers[slot_c]
        registers[target] = operation(
            a if a.dtype is type_a else reinterpret(a, type_a),
            b if b.dtype is type_b else reinterpret(b, type_b),
            c if c.dtype is type_c else reinterpret(c, type_c),
        )

    return step
