"""Turn operands into places in a function's list of registers. Constants and addresses get places there too."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from rawconv.cpu.machine.values import PRED, U64, UNSIGNED, DType, Value, reinterpret
from rawconv.cpu.ptx.batch import Registers
from rawconv.cpu.ptx.facts import Facts
from rawconv.cpu.ptx.special import SPECIAL_REGISTERS
from rawconv.cpu.ptx.syntax import (
    SINK,
    Address,
    Function,
    Immediate,
    Instruction,
    Name,
    Negated,
    Operand,
    Register,
    Several,
    Unit,
    Unsupported,
    Variable,
    items,
)

Reader = Callable[[Registers], Value]


@dataclass
class Layout:
    """The places of one function."""

    unit: Unit
    function: Function
    slots: dict[Register, int]
    initial: Registers
    unread: set[Register]  # written and never read
    argument_offsets: dict[Variable, int]  # of a kernel's parameters
    symbols: dict[Variable | Name, int] = field(default_factory=dict)  # filled in when the function is entered
    facts: Facts | None = None  # in a build for a thorough run
    _constants: dict[tuple[Immediate, type, DType], int] = field(default_factory=dict)

    def add(self, value: Value) -> int:
        self.initial.append(value)
        return len(self.initial) - 1

    def constant(self, immediate: Immediate, dtype: DType) -> int:
        key = (immediate, type(immediate.value), dtype)
        if key not in self._constants:
            self._constants[key] = self.add(encode_immediate(immediate, dtype))
        return self._constants[key]

    def symbol(self, symbol: Variable | Name) -> int:
        if isinstance(symbol, Name) and symbol.text not in SPECIAL_REGISTERS and symbol.text not in self.unit.functions:
            raise Unsupported(f"{symbol.text} is not declared, nor a special register that the CPU device has")
        if symbol not in self.symbols:
            self.symbols[symbol] = self.add(None)
        return self.symbols[symbol]


def encode_immediate(immediate: Immediate, dtype: DType) -> Value:
    unsigned = UNSIGNED[dtype.itemsize].type
    if dtype is PRED:
        return np.bool_(immediate.value)
    if immediate.bits is not None and immediate.size == dtype.itemsize:
        return unsigned(immediate.bits).view(dtype)
    if dtype.kind == "f" or isinstance(immediate.value, float):
        with np.errstate(over="ignore"):
            return np.dtype(f"f{max(dtype.itemsize, 2)}").type(immediate.value).view(dtype)
    return unsigned(immediate.value % (1 << 8 * dtype.itemsize)).view(dtype)


@dataclass
class Site:
    """One instruction, as the code that implements it sees it."""

    instruction: Instruction
    operands: list[Operand]
    layout: Layout

    def expect(self, *counts: int) -> None:
        if len(self.operands) not in counts:
            raise Unsupported(f"it has {len(self.operands)} operands, not {' or '.join(map(str, counts))}")

    def source(self, operand: Operand, dtype: DType) -> int:
        if isinstance(operand, Register):
            return self.layout.slots[operand]
        if isinstance(operand, Immediate):
            return self.layout.constant(operand, dtype)
        if isinstance(operand, Variable | Name):
            return self.layout.symbol(operand)
        if isinstance(operand, Several) and len(operand.items) == 1:
            return self.source(operand.items[0], dtype)
        raise Unsupported("an operand has a form that this instruction does not take")

    def sources(self, operand: Operand, dtype: DType) -> list[int]:
        return [self.source(item, dtype) for item in items(operand)]

    def reader(self, operand: Operand, dtype: DType) -> Reader:
        if isinstance(operand, Negated):
            predicate = self.source(operand.register, PRED)
            return lambda registers: ~registers[predicate]
        if isinstance(operand, Address):
            base, offset = self.source(operand.base, U64), encode_immediate(Immediate(operand.offset), U64)
            return lambda registers: reinterpret(reinterpret(registers[base], U64) + offset, dtype)
        slot = self.source(operand, dtype)
        return lambda registers: reinterpret(registers[slot], dtype)

    def readers(self, operand: Operand, dtype: DType) -> list[Reader]:
        return [self.reader(item, dtype) for item in items(operand)]

    def target(self, operand: Operand) -> int:
        if isinstance(operand, Register):
            return self.layout.slots[operand]
        if operand == SINK:
            return self.layout.add(None)
        if isinstance(operand, Several) and len(operand.items) == 1:
            return self.target(operand.items[0])
        raise Unsupported("its result does not go to a declared register")

    def targets(self, operand: Operand) -> list[int]:
        return [self.target(item) for item in items(operand)]

    def address(self, operand: Operand) -> tuple[int, int]:
        """The place of the base, and the offset."""
        if not isinstance(operand, Address):
            raise Unsupported("an address in brackets is missing")
        return self.source(operand.base, U64), operand.offset

    def integer(self, operand: Operand) -> int:
        if not isinstance(operand, Immediate) or not isinstance(operand.value, int):
            raise Unsupported("an operand must be a constant integer")
        return operand.value
