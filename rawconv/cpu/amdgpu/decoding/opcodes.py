"""Each chip's opcodes, from the tables that tools/build_amd_tables.py writes."""

import functools
from pathlib import Path
from typing import NamedTuple

from rawconv.cpu.amdgpu.chips import Chip


class Slot(NamedTuple):
    """One operand of an opcode."""

    field: str  # of the encoding, or "vcc", "exec" or "literal"
    registers: int
    is_half: bool  # 16 bits, in a register's half that the instruction chooses
    file: str  # "a" or "s" where the field does not number its usual registers


class Opcode(NamedTuple):
    name: str
    slots: tuple[Slot, ...]


def table_path(chip: Chip) -> Path:
    return Path(__file__).parent / "tables" / f"{chip.name}.txt"


@functools.cache
def _slot(text: str) -> Slot:
    text, _, file = text.partition("/")
    field, _, size = text.partition(":")
    return Slot(field, int(size) if size.isdigit() else 1, size == "half", file)


@functools.cache
def opcodes(chip: Chip) -> dict[tuple[str, int], Opcode]:
    """By encoding and number."""
    _, *rows = (line.split() for line in table_path(chip).read_text(encoding="ascii").splitlines())
    return {(encoding, int(number)): Opcode(name, tuple(map(_slot, slots))) for encoding, number, name, *slots in rows}
