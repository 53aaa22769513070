"""MFMA (one block) and WMMA (wave32): D = A * B + C, with each matrix spread over the lanes of a wave."""

import re

import numpy as np

from tests.amd.isa.errors import Fault, UnknownInstruction
from tests.amd.isa.operands import reader, register
from tests.amd.isa.vector_table import from_bfloat_bits

_NAME = re.compile(r"v_(mfma|wmma)_(f32|i32)_(16x16|32x32)x(\d+)_?(f16|bf16|f32|i8|iu8)(?:_1k)?")
_ELEMENTS = {
    "f16": lambda words: words.view(np.float16).astype(np.float32),
    "bf16": lambda words: from_bfloat_bits(words.view(np.uint16)),
    "f32": lambda words: words.view(np.float32),
    "i8": lambda words: words.view(np.int8).astype(np.float32),  # sums of 64 products stay below 2^24, so are exact
    "u8": lambda words: words.view(np.uint8).astype(np.float32),
}


def _lane_elements(waves, operand, element):
    """[wave, lane, element]"""
    _, first, count = register(operand)
    return _ELEMENTS[element](np.ascontiguousarray(waves.vector[first : first + count].transpose(1, 2, 0)))


def _mfma_operand(waves, operand, element, size):
    """Lane l holds row l % size, and each further `size` lanes hold the next stretch of k."""
    parts = _lane_elements(waves, operand, element).reshape(waves.count, 64 // size, size, -1)
    return parts.transpose(0, 2, 1, 3).reshape(waves.count, size, -1)


def _wmma_operand(waves, operand, element, size):
    """Lane l holds all of row l % 16, so the two halves of the wave must agree."""
    _, first, count = register(operand)
    words = waves.vector[first : first + count]
    if ((words[..., :size] != words[..., size:]) & waves.active).any():
        raise Fault(f"lanes 16 to 31 of {operand} do not repeat lanes 0 to 15")
    return _lane_elements(waves, operand, element)[:, :size]


def _result_positions(family, size, width):
    """For each register and lane, the place in the row-major result."""
    number, lane = np.ogrid[: size * size // width, :width]
    group, groups = lane // size, width // size
    rows = 2 * number + group if family == "wmma" else 4 * groups * (number // 4) + 4 * group + number % 4
    return rows * size + lane % size


def decode_matrix(instruction):
    if not (match := _NAME.fullmatch(instruction.name)):
        return None
    family, result, size, element = match[1], match[2], int(match[3][:2]), match[5]
    destination, a, b, c = instruction.operands
    _, first, count = register(destination)
    positions = _result_positions(family, size, 32 if family == "wmma" else 64)
    if count != len(positions):
        raise UnknownInstruction("a product of several blocks")
    elements = [element] * 2
    if element == "iu8":
        elements = ["i8" if signed else "u8" for signed in instruction.take_bits("neg_lo")[:2]]
    read_operand = _wmma_operand if family == "wmma" else _mfma_operand
    dtype = np.float32 if result == "f32" else np.int32

    def read_addend(waves):
        if not register(c):
            return reader(c, result)(waves)
        return waves.vector[register(c)[1] :][:count].view(dtype)

    def step(waves):
        if family == "wmma" and (waves.lanes != waves.active).any():
            raise Fault("WMMA needs every lane of the wave enabled")
        left, right = read_operand(waves, a, elements[0], size), read_operand(waves, b, elements[1], size)
        product = (left @ right.transpose(0, 2, 1)).reshape(waves.count, -1)
        total = product[:, positions].transpose(1, 0, 2).astype(dtype, copy=False) + read_addend(waves)
        np.copyto(waves.vector[first : first + count], total.view(np.uint32), where=waves.all_active or waves.active)

    return step


DECODERS = (decode_matrix,)
