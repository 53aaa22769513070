"""Moves between lanes, and the layouts of matrices, against the ISA guides' own descriptions."""

import itertools

import numpy as np
import pytest

from rawconv.cpu.amdgpu.chips import CHIPS
from rawconv.cpu.amdgpu.decoding.instruction import Instruction, Operand
from rawconv.cpu.amdgpu.decoding.opcodes import opcodes
from rawconv.cpu.amdgpu.instructions.arithmetic import bits
from rawconv.cpu.amdgpu.instructions.matrix.product import NAME
from rawconv.cpu.machine.faults import Fault
from rawconv.numerics import rounding
from rawconv.numerics.types import FLOATS
from tests.cpu.amdgpu.assembling import Registers

KEPT = 999


def moved(chip, instruction, enabled=True, width=None):
    """v0 after the instruction, when v1 is 100 + the lane's number and v2 four times its mirror image."""
    registers = Registers(chip, width, enabled=enabled)
    lane = np.arange(registers.width)
    registers.v[:3] = np.full_like(lane, KEPT), 100 + lane, 4 * lane[::-1]
    registers.s[:2] = 0x89ABCDEF, 0x01234567
    return registers.run(instruction).v[0].tolist()


@pytest.mark.parametrize(
    ("chip", "control", "source"),
    [
        ("gfx942", "quad_perm:[2,2,0,1]", lambda n: n // 4 * 4 + (2, 2, 0, 1)[n % 4]),
        ("gfx942", "row_shl:3", lambda n: n + 3 if n % 16 < 13 else None),
        ("gfx942", "row_shr:2 bound_ctrl:1", lambda n: n - 2 if n % 16 > 1 else -100),
        ("gfx942", "row_ror:5", lambda n: n // 16 * 16 + (n - 5) % 16),
        ("gfx942", "wave_shr:1", lambda n: n - 1 if n else None),
        ("gfx908", "wave_rol:1", lambda n: (n + 1) % 64),
        ("gfx942", "row_mirror", lambda n: n // 16 * 16 + 15 - n % 16),
        ("gfx942", "row_half_mirror bank_mask:0x5", lambda n: n // 8 * 8 + 7 - n % 8 if n % 8 < 4 else None),
        ("gfx942", "row_bcast:15 row_mask:0xa", lambda n: n // 16 * 16 - 1 if n // 16 % 2 else None),
        ("gfx942", "row_bcast:31 row_mask:0xc", lambda n: 31 if n > 31 else None),
        ("gfx90a", "row_newbcast:6", lambda n: n // 16 * 16 + 6),
        ("gfx1100", "row_xmask:9", lambda n: n ^ 9),
        ("gfx1201", "dpp8:[7,0,0,1,2,3,4,5]", lambda n: n // 8 * 8 + (7, 0, 0, 1, 2, 3, 4, 5)[n % 8]),
    ],
)
def test_dpp(chip, control, source):
    got = moved(chip, f"v_mov_b32_dpp v0, v1 {control}")
    assert got == [KEPT if source(n) is None else 100 + source(n) for n in range(len(got))]


def test_dpp_from_a_disabled_lane():
    enabled = np.arange(32) != 1
    endings = {"": KEPT, "bound_ctrl:1": 0, "fi:1": 101}
    for ending, value in endings.items():
        assert moved("gfx1100", f"v_mov_b32_dpp v0, v1 row_shl:1 {ending}", enabled)[:3] == [value, KEPT, 103]


@pytest.mark.parametrize(
    ("chip", "instruction", "source"),
    [
        ("gfx942", "ds_bpermute_b32 v0, v2, v1 offset:8", lambda n: (65 - n) % 64),
        ("gfx942", "ds_permute_b32 v0, v2, v1 offset:4", lambda n: -n % 64),
        ("gfx942", "ds_swizzle_b32 v0, v1 offset:swizzle(SWAP,8)", lambda n: n ^ 8),
        ("gfx942", "ds_swizzle_b32 v0, v1 offset:swizzle(BROADCAST,8,3)", lambda n: n // 8 * 8 + 3),
        ("gfx942", "ds_swizzle_b32 v0, v1 offset:swizzle(QUAD_PERM,3,2,1,0)", lambda n: n ^ 3),
        ("gfx942", "ds_swizzle_b32 v0, v1 offset:swizzle(ROTATE,0,1)", lambda n: n // 32 * 32 + (n + 1) % 32),
        ("gfx950", "v_permlane16_swap_b32 v0, v1", lambda n: n - 16 if n & 16 else None),
        ("gfx950", "v_permlane32_swap_b32 v0, v1", lambda n: n - 32 if n & 32 else None),
        ("gfx1100", "v_permlane16_b32 v0, v1, s0, s1", lambda n: n ^ 15),
        ("gfx1201", "v_permlanex16_b32 v0, v1, s0, s1", lambda n: n ^ 31),
        ("gfx1100", "v_permlane64_b32 v0, v1", lambda n: n ^ 32),
    ],
)
def test_permutes(chip, instruction, source):
    assert moved(chip, instruction, width=64) == [KEPT if source(n) is None else 100 + source(n) for n in range(64)]


def put(registers, first, values, name):
    """`values` is [lane, item]."""
    codes = (
        rounding.encode(values, FLOATS[name]) if name in FLOATS else values.astype(name).view(f"u{int(name[3:]) // 8}")
    )
    words = bits.packed(codes, FLOATS[name].bits if name in FLOATS else int(name[3:])).view("u4").T
    registers.v[first : first + len(words)] = words
    return words


def mfma_places(size, depth, blocks, height):
    """Lane and item of each [block, row, k] of a factor and each [block, row, column] of a result, as CDNA4's guide."""
    per_lane = depth * size * blocks // 64
    block, row, k = np.indices((blocks, size, depth))
    factor = row + size * (block + blocks * (k // per_lane)), k % per_lane
    blocks_an_item = -(-64 * height // size**2)
    rows_an_item = 64 // blocks_an_item // size
    groups = size // (height * rows_an_item)
    block, row, column = np.indices((blocks, size, size))
    lane = column + size * (row // height % rows_an_item + rows_an_item * (block % blocks_an_item))
    return factor, (lane, row % height + height * (row // (height * rows_an_item) + groups * (block // blocks_an_item)))


def spread(matrix, places):
    values = np.zeros((64, matrix.size // 64))
    values[places] = matrix
    return values


@pytest.mark.parametrize("chip", [name for name, chip in CHIPS.items() if chip.cdna])
def test_every_dense_mfma(chip):
    rng, checked = np.random.default_rng(0), 0
    types = {"f16": "fp16", "bf16": "bf16", "f32": "fp32", "xf32": "fp32", "f64": "fp64", "i8": "int8", "i32": "int32"}
    types |= CHIPS[chip].small_floats | {"f8f6f4": "e2m3"}
    for opcode in opcodes(CHIPS[chip]).values():
        name = NAME.fullmatch(opcode.name)
        if not name or name["family"] != "mfma" or "f64_4x4" in opcode.name:  # the guide's formula is not for that one
            continue
        size, depth, height = int(name["size"]), int(name["depth"]), 1 if name["result"] == "f64" else 4
        blocks = 64 * opcode.slots[0].registers // size**2 // (2 if name["result"] == "f64" else 1)
        a, b, c = (rng.integers(-3, 4, (blocks, size, last)) for last in (depth, depth, size))
        factor, result = mfma_places(size, depth, blocks, height)
        registers, sums = Registers(chip), types[name["result"]]
        matrices = {"src0": (a, factor, name["a"]), "src1": (b, factor, name["b"] or name["a"])}
        matrices["src2"] = c, result, name["result"]
        sources = [
            Operand(field, "v", first, len(put(registers, first, spread(matrix, places), types[spelling])))
            for first, (field, (matrix, places, spelling)) in zip(itertools.count(0, 32), matrices.items())
        ]
        modifiers = {"cbsz": 2, "blgp": 2} if name["a"] == "f8f6f4" else {}
        operands = Operand("vdst", "a", 0, sources[2].count), *sources
        registers.run(Instruction(opcode.name, "VOP3P", 8, operands, modifiers))
        got = np.ascontiguousarray(registers.v[256 : 256 + sources[2].count].T).view(sums.replace("fp", "float"))
        assert np.array_equal(got[result], a @ b.swapaxes(1, 2) + c), opcode.name
        checked += 1
    assert checked >= 20


def test_broadcasts_between_blocks():
    registers, lane = Registers("gfx942"), np.arange(64)
    registers.v[:2] = np.float32([lane, 100 * lane]).view("u4")
    registers.run("v_mfma_f32_16x16x1_4b_f32 v[16:31], v0, v1, 1.0 cbsz:1 abid:1 blgp:3")
    first_rows = registers.v[16:32:4, :16].view("f4")
    assert np.array_equal(first_rows, np.array([[16], [16], [48], [48]]) * 100 * np.roll(lane, -16).reshape(4, 16) + 1)


@pytest.mark.parametrize(
    ("chip", "instruction", "items"),
    [
        ("gfx942", "v_smfmac_f32_16x16x32_f16 v[32:35], v[0:1], v[16:19], v8 abid:1", 4),
        ("gfx1201", "v_swmmac_f32_16x16x32_f16 v[32:39], v[0:3], v[16:23], v8 index_key:1", 8),
    ],
)
def test_a_sparse_product_is_the_dense_one_of_its_expansion(chip, instruction, items):
    rng, registers = np.random.default_rng(0), Registers(chip)
    kept, b = rng.integers(-3, 4, (registers.width, items)), rng.integers(-3, 4, (registers.width, 2 * items))
    put(registers, 0, kept, "fp16"), put(registers, 16, b, "fp16")
    registers.v[8], registers.v[32:40] = 0xDDDD_DDDD >> 32 - 2 * items << 2 * items, 0  # items 1 and 3 of every four
    by_row = [each.reshape(-1, 16, items).swapaxes(0, 1).reshape(16, -1) for each in (kept, b[:, 1::2])]
    got = registers.run(instruction).v[32 : 32 + items].view("f4").reshape(items, -1, 16).swapaxes(0, 1)
    assert np.array_equal(got.reshape(16, 16), by_row[0] @ by_row[1].T)


def test_wmma_keeps_16_bit_results_in_the_half_that_is_named():
    rng, registers = np.random.default_rng(0), Registers("gfx1100")
    a, b, c = rng.integers(-3, 4, (3, 16, 16))
    put(registers, 0, np.tile(a, (2, 1)), "fp16"), put(registers, 8, np.tile(b, (2, 1)), "fp16")
    put(registers, 16, np.stack([np.full((32, 8), 7), c.reshape(8, 32).T], axis=2).reshape(32, 16), "fp16")
    registers.run("v_wmma_f16_16x16x16_f16 v[16:23], v[0:7], v[8:15], v[16:23] op_sel:[0,0,1]")
    halves = registers.v[16:24].copy().view("f2").reshape(16, 16, 2)
    assert (halves[..., 0] == 7).all() and np.array_equal(halves[..., 1], a @ b.T + c)


def test_integer_wmma_has_no_sign_for_its_addend():
    registers = Registers("gfx1100")
    registers.v[:8], registers.v[8:12], registers.v[12:16] = 100, 0xFFFF_FFFF, 0x0202_0202
    registers.run("v_wmma_i32_16x16x16_iu8 v[0:7], v[8:11], v[12:15], v[0:7] neg_lo:[1,1,1]")
    assert (registers.v[:8] == 100 - 2 * 16).all()


def test_a_wide_wave_takes_its_factors_from_32_lanes_with_a_b_for_the_odd_rows():
    registers = Registers("gfx1100", 64, enabled=np.arange(64) < 32)
    registers.v[8:12, :32], registers.v[12:16, :32] = 0x0101_0101, 0x0101_0101 * (2 + np.arange(32) // 16)
    registers.run("v_wmma_i32_16x16x16_iu8 v[0:3], v[8:11], v[12:15], 0")
    assert (registers.v[:4] == np.repeat([32, 48, 32, 48], 16)).all()


@pytest.mark.parametrize(("enabled", "message"), [(True, "must repeat lanes 0 to 15"), (np.arange(32) > 0, "enabled")])
def test_wmma_needs_its_factors_whole(enabled, message):
    registers = Registers("gfx1100", enabled=enabled)
    registers.v[12, 20] = 1
    with pytest.raises(Fault, match=message):
        registers.run("v_wmma_i32_16x16x16_iu8 v[0:7], v[8:11], v[12:15], 0")
