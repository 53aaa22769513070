"""llvm-objdump's text, taken apart."""

import re
from dataclasses import dataclass
from typing import NamedTuple

_LINE = re.compile(r"^\t(\w.*?) *// ([0-9A-F]+):((?: [0-9A-F]{8})+)", re.MULTILINE)
_ENCODING = re.compile(r"_(e32|e64|sdwa|dpp|e64_dpp)$")
_FLAGS = {"clamp", "offen", "glc", "slc", "dlc", "sc0", "sc1", "nt"}


class Line(NamedTuple):
    text: str
    size: int

    @property
    def name(self):
        return self.text.partition(" ")[0]


def read_lines(disassembly):
    """Each instruction by its address in the object."""
    return {int(address, 16): Line(text, 4 * words.count(" ")) for text, address, words in _LINE.findall(disassembly)}


def branch_target(address, line):
    """Where a relative branch leads, or None for any other instruction."""
    if not line.text.startswith(("s_branch", "s_cbranch")):
        return None
    words = int(line.text.split()[1])
    return address + line.size + 4 * (words - 0x10000 if words >= 0x8000 else words)


@dataclass
class Instruction:
    """A decoder takes the modifiers that it understands, and any left over make the instruction unknown."""

    name: str  # without the encoding's suffix
    operands: list[str]
    modifiers: dict[str, str]
    rdna: bool  # gfx11, not gfx9

    @classmethod
    def parse(cls, text, rdna):
        name, *words = text.replace(", ", " ").split()
        operands, modifiers = [], {}
        for word in words:
            key, colon, value = word.partition(":")
            if word in _FLAGS or (colon and "[" not in key):
                modifiers[key] = value
            else:
                operands.append(word)
        return cls(_ENCODING.sub("", name), operands, modifiers, rdna)

    def take_flag(self, key):
        return self.modifiers.pop(key, None) is not None

    def take_number(self, key, default=0):
        return int(self.modifiers.pop(key), 0) if key in self.modifiers else default

    def take_bits(self, key, default=0):
        """A list such as `op_sel:[0,1,0]`, which has an entry for each operand."""
        if key not in self.modifiers:
            return [default] * 4
        return [int(bit) for bit in self.modifiers.pop(key).strip("[]").split(",")]
