"""The decoder against LLVM's, on every opcode with random fields; and no instruction ends in a Python error."""

import contextlib
import functools
import random

import numpy as np
import pytest

from rawconv.cpu.amdgpu.chips import CHIPS
from rawconv.cpu.amdgpu.decoding import encodings, opcodes, waits
from rawconv.cpu.amdgpu.decoding.decoder import decode
from rawconv.cpu.amdgpu.decoding.instruction import Unsupported
from rawconv.cpu.amdgpu.instructions import control, steps
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.machine.faults import Fault
from tests.amd.rig import toolchain
from tests.cpu.amdgpu import oracle
from tests.cpu.amdgpu.assembling import Registers
from tools import build_amd_tables

TRIES = 4  # an opcode
DPP_CONTROLS = (0x1B, 0x101, 0x11F, 0x123, 0x140, 0x141)


def extension(rng, chip, kind):
    """A valid word to follow an SDWA or DPP instruction."""
    if kind == 250:
        return rng.getrandbits(8) << 24 | rng.getrandbits(1) << 19 | rng.choice(DPP_CONTROLS) << 8 | rng.randrange(64)
    if kind == 249:
        parts = rng.randrange(7) << 24 | rng.randrange(7) << 16 | rng.randrange(7) << 8 | rng.randrange(3) << 11
        return parts | rng.choice((0, 1 << 19, 1 << 20, 1 << 23, 1 << 29, 1 << 31)) | rng.randrange(64)
    return rng.getrandbits(32)


def random_code(rng, chip, encoding, number):
    """Mostly valid: the fields that the table does not list stay zero."""
    opcode = opcodes.opcodes(chip).get((encoding.name, number))
    used = {slot.field for slot in opcode.slots} if opcode else set()
    # LLVM crashes on a literal where none is allowed.
    takes_literals = (encoding.size == 4 or chip.is_rdna) and not (opcode and "barrier" in opcode.name)
    values = {name: 4 * rng.randrange(50) for name in encoding.vectors}
    for name, place in encoding.sources.items():
        registers = [4 * rng.randrange(25), 106] + [256 + 4 * rng.randrange(50)] * 4 * (place.width > 8)
        others = [rng.randrange(128, 209), rng.randrange(240, 249), 255, 124, 126] if name.startswith("src") else []
        if others and not takes_literals:
            others.remove(255)
        values[name] = rng.choice(registers + others[: rng.randrange(6)])
    if encoding.name.startswith("VOP") and rng.random() < 0.3:
        values["src0"] = rng.choice((250, 233 if chip.is_rdna else 249))
        values |= {name: 256 + 4 * rng.randrange(50) for name in ("src1", "src2") if name in encoding.sources}
    fields = encoding.vectors | encoding.sources
    bits = encoding.pattern[1] | encoding.opcode.placed(number)
    bits |= sum(fields[name].placed(value) for name, value in values.items() if name in used)
    for name, place in encoding.address.items():
        value = rng.getrandbits(place.width) & rng.choice((0, ~3, -1))
        bits |= place.placed(min(value, 208) if name == "soffset" else value * place.scale)
    for place in encoding.modifiers.values():
        bits |= place.placed(rng.getrandbits(place.width)) if rng.random() < 0.15 else 0
    if encoding.name == "VOPD":
        bits |= (
            encodings.DUAL_X.opcode.placed(rng.randrange(3, 8)) | rng.getrandbits(8) << 56 | 256 + rng.getrandbits(8)
        )
    bits |= extension(rng, chip, values.get("src0")) << 8 * encoding.size
    return bits.to_bytes(16, "little")


@functools.cache
def samples(chip):
    rng = random.Random(chip.name)
    numbers = ((each, number) for each in encodings.encodings(chip) for number in range(1 << each.opcode.width))
    return [random_code(rng, chip, each, number) for each, number in numbers for _ in range(TRIES)]


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_llvm_reads_the_same(chip):
    library = build_amd_tables.llvm() or toolchain.unavailable("needs libLLVM 22 or later: run tools/setup/llvm.sh")
    disassemble, names, wrong = build_amd_tables.Disassembler(library, chip), set(), []
    for code in samples(chip):
        size, text = disassemble(code)
        if oracle.is_comparable(text):
            instruction = decode(chip, code, 0)
            names.add(instruction.name)
            if (differences := oracle.differences(instruction, text)) or size != instruction.size:
                wrong.append(f"{code[:size].hex()}: {text} | {instruction} | {differences}")
    assert not wrong, "\n".join(wrong[:20])
    assert len(names) > 800


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_whatever_decodes_runs_or_is_refused(chip):
    rng, registers, ran = np.random.default_rng(0), Registers(chip.name), set()
    waves, width = registers.waves, registers.width
    waves.vector[:512] = rng.integers(0, 2**32, waves.vector[:512].shape, "u4")
    for code in samples(chip):
        with contextlib.suppress(Unsupported, Fault), np.errstate(all="ignore"):
            instruction, mode = decode(chip, code, 0), int(rng.choice([0x3F0, rng.integers(0x400)]))
            waits.effect_of(instruction, chip, width)
            run = control.build(Context(instruction, chip, mode, width), 0) or steps.build(
                instruction, chip, mode, width
            )
            if run and instruction.encoding.startswith(("VOP", "SOP")):  # the others would need memory
                waves.write_scalars(0, rng.integers(0, 2**32, (128, 1, 1), "u4"))
                run(waves)
                ran.add(instruction.name)
    assert len(ran) > 550
