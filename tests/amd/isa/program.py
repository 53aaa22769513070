"""A code object's instructions, cut into basic blocks that are decoded when first reached."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.amd.isa.decode import decode
from tests.amd.isa.errors import Fault, UnknownInstruction
from tests.amd.isa.listing import branch_target, read_lines
from tests.amd.isa.operands import reader, writer
from tests.amd.isa.waves import EXEC, VCC
from tests.amd.rig.toolchain import disassemble

_CONTROL = ("s_branch", "s_cbranch", "s_barrier", "s_endpgm", "s_trap", "s_getpc", "s_setpc", "s_swappc")


def _any_bit(waves, register):
    return waves.scalar[register : register + waves.width // 32].any(axis=0)


_CONDITIONS = {
    "s_cbranch_scc1": lambda waves: waves.scc,
    "s_cbranch_scc0": lambda waves: ~waves.scc,
    "s_cbranch_vccnz": lambda waves: _any_bit(waves, VCC),
    "s_cbranch_vccz": lambda waves: ~_any_bit(waves, VCC),
    "s_cbranch_execnz": lambda waves: _any_bit(waves, EXEC),
    "s_cbranch_execz": lambda waves: ~_any_bit(waves, EXEC),
}


class Block(NamedTuple):
    addresses: list[int]
    steps: list[tuple[int, Callable]]
    successors: Callable  # from Waves and the object's base to pairs of an address and the waves that go there
    ends_at_barrier: bool


class Program:
    """Addresses are those of the file; `base` is where a copy of it was loaded."""

    def __init__(self, image, rdna):
        self.rdna = rdna
        self.lines = read_lines(disassemble(image))
        self._targets = {branch_target(address, line) for address, line in self.lines.items()}
        self.block = functools.cache(self._decode_block)

    def _decode_block(self, address):
        addresses, steps = [], []
        while True:
            if address not in self.lines:
                raise Fault(f"there is no instruction at {address:#x}")
            line = self.lines[address]
            addresses.append(address)
            if line.text.startswith(_CONTROL):
                return Block(addresses, steps, _control(address, line), line.text == "s_barrier")
            if step := decode(line.text, self.rdna):
                steps.append((address, step))
            address += line.size
            if address in self._targets:
                return Block(addresses, steps, _go_to(address), False)

    def unknown_instructions(self):
        """What could not be executed, whether or not a test reaches it."""
        unknown = set()
        for address, line in self.lines.items():
            try:
                _control(address, line) if line.text.startswith(_CONTROL) else decode(line.text, self.rdna)
            except UnknownInstruction as error:
                unknown.add(str(error))
        return sorted(unknown)


def _go_to(address):
    return lambda waves, base: [(address, waves.active)]


def _control(address, line):
    name, *operands = line.text.replace(",", "").split()
    following, target = address + line.size, branch_target(address, line)

    def branch(waves, base):
        taken = _CONDITIONS[name](waves) & waves.active
        if not taken.any():
            return [(following, waves.active)]
        rest = waves.active & ~taken
        return [(target, taken), (following, rest)] if rest.any() else [(target, waves.active)]

    def save_address(waves, base):
        writer(operands[0], "u64")(waves, np.full((1, 1), base + following, np.uint64))
        return [(following, waves.active)]

    def jump(waves, base):
        targets = reader(operands[-1], "i64")(waves) - base
        if name == "s_swappc_b64":
            save_address(waves, base)
        return [(int(to), (targets == to) & waves.active) for to in np.unique(targets[waves.active])]

    def trap(waves, base):
        raise Fault("the kernel trapped")

    kinds = {
        **dict.fromkeys(_CONDITIONS, branch),
        "s_branch": _go_to(target),
        "s_barrier": _go_to(following),
        "s_endpgm": lambda waves, base: [],
        "s_trap": trap,
        "s_getpc_b64": save_address,
        "s_setpc_b64": jump,
        "s_swappc_b64": jump,
    }
    if name not in kinds:
        raise UnknownInstruction(f"unknown instruction `{line.text}`")
    return kinds[name]
