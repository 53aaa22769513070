"""A kernel's instructions, cut into blocks that are built when a wave first reaches them."""

import collections
from dataclasses import dataclass, field, replace

from rawconv.cpu.amdgpu import mode as modes
from rawconv.cpu.amdgpu.chips import Chip
from rawconv.cpu.amdgpu.decoding import flow, waits
from rawconv.cpu.amdgpu.decoding.code_object import CodeObject, Descriptor
from rawconv.cpu.amdgpu.decoding.instruction import FIRST_ACCUMULATOR, Instruction, Unsupported
from rawconv.cpu.amdgpu.decoding.registers import registers
from rawconv.cpu.amdgpu.decoding.waits import EarlyUse, InFlight
from rawconv.cpu.amdgpu.instructions import control, steps
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.memory import copies
from rawconv.cpu.amdgpu.waves import Step, Waves

_LONGEST_BLOCK = 1024  # instructions


@dataclass(eq=False)
class Block:
    instructions: dict[int, Instruction]
    steps: list[tuple[int, Step]]
    ways: control.Control
    ends_at_barrier: bool = False
    outcomes: dict[InFlight, tuple[InFlight, list[EarlyUse]]] = field(default_factory=dict)

    @property
    def last(self) -> int:
        return next(reversed(self.instructions))


class Program:
    def __init__(self, code: CodeObject, descriptor: Descriptor, chip: Chip) -> None:
        self.code, self.descriptor, self.chip, self.width = code, descriptor, chip, descriptor.width
        self.reached = flow.reach(chip, code.contents, [descriptor.entry])
        self.executed: collections.Counter[Block] = collections.Counter()  # by how many waves, in all launches
        self._blocks: dict[tuple[int, int], Block] = {}
        self._loads_to_lds = self._compares_and_swaps = False
        self._notice(self.reached)

    def _notice(self, reached: flow.Reached) -> None:
        for instruction in set(reached.instructions.values()):
            self._loads_to_lds |= "lds" in instruction.modifiers
            self._compares_and_swaps |= "_cmps" in instruction.name

    @property
    def initial_mode(self) -> int:
        resources = self.descriptor.resources_1
        mode = resources >> 12 & 0xFF | modes.FP16_OVERFLOW * (resources >> 26 & 1)
        if self.chip.generation < 12:
            mode |= modes.DX10_CLAMP * (resources >> 21 & 1) | modes.IEEE * (resources >> 23 & 1)
        if self.chip.cdna and self.code.allows_sram_ecc(self.chip.name):  # the cards have it on
            mode |= modes.SRAM_ECC
        return mode

    @property
    def vector_rows(self) -> tuple[range, range]:
        """The vector registers and the accumulators that the descriptor asks for."""
        granule = 8 if self.chip.cdna > 1 or self.width == 32 else 4
        total = granule * (1 + (self.descriptor.resources_1 & 63))
        vectors = min(total, FIRST_ACCUMULATOR)
        accumulators = vectors if self.chip.cdna == 1 else 0
        if self.chip.cdna > 1:  # one file, with the accumulators from an offset on
            accumulators = min(max(total - 4 * (1 + (self.descriptor.resources_3 & 63)), 0), FIRST_ACCUMULATOR)
        return range(vectors), range(FIRST_ACCUMULATOR, FIRST_ACCUMULATOR + accumulators)

    def describe(self, address: int) -> str:
        place = self.code.place(address)
        where = f"{address:#x} ({place})" if place else f"{address:#x}"
        return f"{where}: {self.reached.instructions[address]}" if address in self.reached.instructions else where

    def refusals(self) -> list[str]:
        """What cannot be emulated, of all that branches lead to: once for each name."""
        found = {reason: f"at {address:#x}, {reason}" for address, reason in self.reached.undecodable.items()}
        mode, seen = self.initial_mode, set()
        for address, instruction in self.reached.instructions.items():
            if instruction not in seen:
                seen.add(instruction)
                try:
                    self._build(instruction, address, mode)
                except Unsupported as reason:
                    found.setdefault(instruction.name, str(reason))
        return list(found.values())

    def _build(self, instruction: Instruction, address: int, mode: int) -> tuple[control.Control | None, Step | None]:
        try:
            if ways := control.build(Context(instruction, self.chip, mode, self.width), address):
                return ways, None
            return None, steps.build(instruction, self.chip, mode, self.width)
        except Unsupported as reason:
            detail = f", for {reason}" if str(reason) else ""
            raise Unsupported(f"`{instruction}` at {address:#x}{detail}") from None

    def block(self, address: int, mode: int) -> Block:
        """Raises Unsupported."""
        if (block := self._blocks.get((address, mode))) is None:
            block = self._blocks[address, mode] = self._build_block(address, mode)
        return block

    def _instruction(self, address: int) -> Instruction:
        if address not in self.reached.instructions:  # a call, or a jump through a register
            further = flow.reach(self.chip, self.code.contents, [address])
            if address in further.undecodable:
                raise Unsupported(f"at {address:#x}, {further.undecodable[address]}")
            self.reached.instructions |= further.instructions
            self.reached.targets |= further.targets
            self._notice(further)
        return self.reached.instructions[address]

    def _build_block(self, address: int, mode: int) -> Block:
        instructions: dict[int, Instruction] = {}
        built: list[tuple[int, Step]] = []
        vectors, accumulators = self.vector_rows
        while True:
            instruction = instructions[address] = self._instruction(address)
            if self._compares_and_swaps and flow.is_first_guess(self.reached, address):  # so it is no race
                instruction = replace(instruction, modifiers=instruction.modifiers | {"guess": 1})
            ways, step = self._build(instruction, address, mode)
            if ways:
                is_barrier = control.is_barrier(Context(instruction, self.chip, mode, self.width))
                return Block(instructions, built, ways, is_barrier)
            for operand in registers(instruction, self.chip, self.width):
                allowed = accumulators if operand.file == "a" else vectors
                if operand.is_vector and operand.row + operand.count > allowed.stop:
                    built.append((address, _beyond_allocation(operand.name, len(allowed))))
            if step:
                built.append((address, step))
            built += [(address, each) for each in self._following_copies(instruction)]
            address += instruction.size
            if address in self.reached.targets or len(instructions) >= _LONGEST_BLOCK:
                return Block(instructions, built, control.go_to(address, mode))

    def _following_copies(self, instruction: Instruction) -> list[Step]:
        if not self._loads_to_lds:
            return []
        effect = waits.effect_of(instruction, self.chip, self.width)
        if (left := effect.left[waits.VECTOR_MEMORY]) is not None:
            return [copies.wait(left)]
        return [copies.count] if effect.queue == waits.VECTOR_MEMORY else []

    def loads_after(self, block: Block, in_flight: InFlight) -> tuple[InFlight, list[EarlyUse]]:
        """What is in flight after a block, and what it uses too early. A loop soon repeats these, so they are kept."""
        if (outcome := block.outcomes.get(in_flight)) is None:
            state, uses = in_flight, []
            for address, instruction in block.instructions.items():
                effect = waits.effect_of(instruction, self.chip, self.width)
                if use := waits.early_use(state, effect, address, self.chip):
                    uses.append(use)
                state = waits.after(state, effect, address, self.chip)
            outcome = block.outcomes[in_flight] = state, uses
        return outcome


def _beyond_allocation(name: str, count: int) -> Step:
    def step(waves: Waves) -> None:
        advice = "Raise .amdhsa_next_free_vgpr."
        raise waves.fault(f"it uses {name}, but its descriptor asks for {count} such registers", advice=advice)

    return step
