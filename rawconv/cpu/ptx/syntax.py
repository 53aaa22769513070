"""The parts of a PTX module, and how operands are read."""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from rawconv.cpu.ptx.chips import AMPERE, Chip
from rawconv.cpu.ptx.types import TYPES


class Unsupported(Exception):
    """PTX that the CPU device cannot run. Whoever catches it adds the line."""


@dataclass(eq=False, slots=True)
class Register:
    name: str
    type: str

    @property
    def size(self) -> int:
        return TYPES[self.type].itemsize


@dataclass(eq=False)
class Variable:
    name: str
    space: str  # "global", "const", "shared", "local", or "param"
    type: str
    size: int
    align: int
    line: int
    external: bool = False
    initializer: str | None = None


@dataclass(eq=False)
class Label:
    name: str
    position: int = 0  # of the instruction that follows it
    targets: tuple[str, ...] = ()  # of a .branchtargets list


class Immediate(NamedTuple):
    value: int | float
    bits: int | None = None  # of a float written in hexadecimal, so that a NaN keeps its payload
    size: int = 0


class Name(NamedTuple):
    """A special register or a function."""

    text: str


class Address(NamedTuple):
    """`[base+offset]`, or `variable+offset` as a value."""

    base: Operand
    offset: int


class Several(NamedTuple):
    """`{a, b}`, `(a, b)`, `a|b` or `[map, {x, y}]`."""

    items: tuple[Operand, ...]


class Negated(NamedTuple):
    register: Operand


Operand = Register | Variable | Label | Immediate | Name | Address | Several | Negated

SINK = Name("_")

_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d*)(?:\.[xyzwrgba])?")
_COMPONENTS = ("xr", "yg", "zb", "wa")
_OPERAND = re.compile(r"\{[^}]*\}(?:\s*\|[^,]+)?|\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*")
_SUM = re.compile(r"([^+\-\s]+)\s*(?:\+\s*|(?=-))(.+)", re.DOTALL)
_ELEMENT = re.compile(r"([\w$%]+)\[(\w+)\]")
_INTEGER = re.compile(r"([-+~]?)\s*(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?")
_FLOAT_CODES = {"0f": ">f", "0d": ">d"}


class Scope:
    """The names declared between one pair of braces."""

    def __init__(self, parent: Scope | None = None) -> None:
        self.parent = parent
        self.names: dict[str, Operand] = {}
        self.numbered: dict[str, tuple[int, str, int]] = {}  # `%r<9>`: the prefix -> how many, their type and width

    def declare(self, name: str, type_name: str, width: int) -> Register | Several:
        """A register, or a vector of them."""
        registers = [Register(name, type_name) for _ in range(width)]
        declared = self.names[name] = registers[0] if width == 1 else Several(tuple(registers))
        for register, letters in zip(registers, _COMPONENTS if width > 1 else (), strict=False):
            self.names.update({f"{name}.{letter}": register for letter in letters})
        return declared

    def find(self, name: str) -> Operand | None:
        if found := self.names.get(name):
            return found
        if self.numbered and (match := _NUMBERED.fullmatch(name)) and match[1] in self.numbered:
            count, type_name, width = self.numbered[match[1]]
            if int(match[2]) < count:
                self.declare(match[1] + match[2], type_name, width)
                return self.names.get(name)
        return self.parent.find(name) if self.parent else None

    def operands(self, text: str) -> list[Operand]:
        return [self.operand(part.strip()) for part in _OPERAND.findall(text)]

    def operand(self, text: str) -> Operand:
        if found := self.names.get(text):
            return found
        if not text:
            raise Unsupported("an operand is missing")
        if "|" in text:
            return Several(tuple(self.operand(part.strip()) for part in text.split("|")))
        if text[0] in "{(":
            return Several(tuple(self.operands(text[1:-1])))
        if text[0] == "[":
            inner, *coordinates = self.operands(text[1:-1]) or [self.operand("")]
            address = inner if isinstance(inner, Address) else Address(inner, 0)
            return Several((address, *coordinates)) if coordinates else address
        if text[0] == "!":
            return Negated(self.operand(text[1:].strip()))
        if text[0] in "0123456789-+~.":
            return parse_number(text)
        return self.find(text) or self._offset_name(text)

    def _offset_name(self, text: str) -> Operand:
        if match := _SUM.fullmatch(text):
            terms = re.findall(r"-?\s*\w+", match[2])
            return Address(self.operand(match[1]), sum(parse_integer(term) for term in terms))
        if (match := _ELEMENT.fullmatch(text)) and isinstance(array := self.find(match[1]), Variable):
            return Address(array, parse_integer(match[2]) * TYPES[array.type].itemsize)
        return Immediate(32) if text == "WARP_SZ" else Name(text)


# From `.loc`: a file's number and a line, then those of each call that it was inlined at.
Source = tuple[tuple[int, int], ...]


class Instruction(NamedTuple):
    opcode: str  # with its modifiers: "ld.global.f32"
    operands: str  # as written
    guard: str | None  # "%p1" or "!%p1"
    scope: Scope
    line: int
    source: Source
    site: int  # its place among all the module's instructions

    def __str__(self) -> str:
        guard = f"@{self.guard} " if self.guard else ""
        return " ".join(f"{guard}{self.opcode} {self.operands}".split())


@dataclass(eq=False)
class Function:
    name: str
    is_kernel: bool
    params: list[Variable | Register]
    results: list[Variable | Register]
    max_threads: int | None = None
    body: list[Instruction] | None = None  # None if it is only declared
    variables: list[Variable] = field(default_factory=list)
    refusal: str | None = None  # a declaration in it that the CPU device lacks


@dataclass
class Unit:
    """A whole PTX file."""

    chip: Chip = AMPERE  # the device's, or the file's target if that is later
    is_debug_build: bool = False
    scope: Scope = field(default_factory=Scope)
    functions: dict[str, Function] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    files: dict[int, str] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)


def items(operand: Operand) -> tuple[Operand, ...]:
    return operand.items if isinstance(operand, Several) else (operand,)


def parse_integer(text: str) -> int:
    match = _INTEGER.fullmatch(text.strip())
    if not match:
        raise Unsupported(f"{text!r} is not an integer")
    sign, digits = match.groups()
    try:
        value = int(digits, 8) if digits[0] == "0" and digits.isdigit() else int(digits, 0)
    except ValueError:
        raise Unsupported(f"{text!r} is not an integer") from None
    return {"-": -value, "~": ~value}.get(sign, value)


def parse_number(text: str) -> Immediate:
    if _INTEGER.fullmatch(text):
        return Immediate(parse_integer(text))
    unsigned = text.lstrip("-")
    try:
        if code := _FLOAT_CODES.get(unsigned[:2].lower()):
            data = bytearray.fromhex(unsigned[2:])
            data[0] ^= 0x80 if text[0] == "-" else 0
            return Immediate(struct.unpack(code, data)[0], int.from_bytes(data, "big"), len(data))
        return Immediate(float(text))
    except (ValueError, IndexError, struct.error):
        raise Unsupported(f"{text!r} is not a number") from None
