"""Where each field lies in each encoding, from the "Microcode Formats" chapters of AMD's ISA guides."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from rawconv.cpu.amdgpu.chips import Chip


class Field(NamedTuple):
    high: int
    low: int
    scale: int = 1  # a field may count pairs or fours of registers

    @property
    def width(self) -> int:
        return self.high - self.low + 1

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1 << self.low

    def of(self, bits: int) -> int:
        return (bits >> self.low & (2 << self.high - self.low) - 1) * self.scale

    def signed(self, bits: int) -> int:
        sign = 1 << self.width - 1
        return (self.of(bits) ^ sign) - sign

    def placed(self, value: int) -> int:
        return value // self.scale << self.low


def bit(position: int) -> Field:
    return Field(position, position)


@dataclass(frozen=True, eq=False)
class Encoding:
    """A chip's table says which of `vectors` and `sources` an opcode uses."""

    name: str
    prefix: str  # the leading bits of the first word
    size: int  # in bytes, before any literal or extension
    opcode: Field
    vectors: dict[str, Field] = field(default_factory=dict)  # each numbers a vector register
    sources: dict[str, Field] = field(default_factory=dict)  # a scalar register, a constant, or from 256 a vector one
    address: dict[str, Field] = field(default_factory=dict)
    modifiers: dict[str, Field] = field(default_factory=dict)
    segment: tuple[Field, int] | None = None  # tells flat, scratch and global apart before gfx12

    @functools.cached_property
    def pattern(self) -> tuple[int, int]:
        """A mask of the first word, and the bits under it."""
        leading = Field(31, 32 - len(self.prefix))
        place, value = self.segment or (Field(-1, 0), 0)
        return leading.mask | place.mask, leading.placed(int(self.prefix, 2)) | place.placed(value)


_SDST = {"sdst": Field(22, 16)}
_SSRC0 = {"src0": Field(7, 0)}
_SSRC1 = {"src1": Field(15, 8)}
_SIMM16 = {"simm16": Field(15, 0)}
_VDST = {"vdst": Field(24, 17)}
_VSRC1 = {"src1": Field(16, 9)}
_SRC0 = {"src0": Field(8, 0)}
_THREE_SOURCES = {"src0": Field(40, 32), "src1": Field(49, 41), "src2": Field(58, 50)}
_SCALAR_DATA = {"sdata": Field(12, 6), "sbase": Field(5, 0, 2)}
_LDS_VECTORS = {"vaddr": Field(39, 32), "data0": Field(47, 40), "data1": Field(55, 48), "vdst": Field(63, 56)}
_FLAT_VECTORS = {"vdata": Field(47, 40), "vdst": Field(63, 56)}
_FLAT_ADDRESS = {"vaddr": Field(39, 32), "saddr": Field(54, 48), "offset": Field(12, 0)}
_BUFFER_ADDRESS = {"vaddr": Field(39, 32), "rsrc": Field(52, 48, 4), "soffset": Field(63, 56), "offset": Field(11, 0)}
_SEGMENTS = ("FLAT", "SCRATCH", "GLOBAL")

# A longer prefix comes before a shorter one that it starts with.
_SHORT = (
    Encoding("SOP1", "101111101", 4, Field(15, 8), sources=_SDST | _SSRC0),
    Encoding("SOPC", "101111110", 4, Field(22, 16), sources=_SSRC0 | _SSRC1),
    Encoding("SOPP", "101111111", 4, Field(22, 16), modifiers=_SIMM16),
    Encoding("SOPK", "1011", 4, Field(27, 23), sources=_SDST, modifiers=_SIMM16),
    Encoding("SOP2", "10", 4, Field(29, 23), sources=_SDST | _SSRC0 | _SSRC1),
    Encoding("VOP1", "0111111", 4, Field(16, 9), _VDST, _SRC0),
    Encoding("VOPC", "0111110", 4, Field(24, 17), _VSRC1, _SRC0),
    Encoding("VOP2", "0", 4, Field(30, 25), _VDST | _VSRC1, _SRC0),
)


def _long_vector(packed_prefix: str, prefix: str) -> tuple[Encoding, Encoding]:
    vdst, shared = {"vdst": Field(7, 0)}, {"neg": Field(63, 61), "clamp": bit(15)}
    packed = {"neg_hi": Field(10, 8), "op_sel": Field(13, 11), "op_sel_hi": Field(60, 59), "op_sel_hi2": bit(14)}
    plain = {"abs": Field(10, 8), "op_sel": Field(14, 11), "omod": Field(60, 59)}
    return (
        Encoding("VOP3P", packed_prefix, 8, Field(22, 16), vdst, _THREE_SOURCES, modifiers=shared | packed),
        Encoding("VOP3", prefix, 8, Field(25, 16), vdst, _THREE_SOURCES | {"sdst": Field(14, 8)}, {}, shared | plain),
    )


# What an MFMA has in the place of VOP3P's modifiers.
MATRIX = {"cbsz": Field(10, 8), "abid": Field(14, 11), "blgp": Field(63, 61)}
MATRIX_ACCUMULATORS = {"vdst": bit(15), "src2": bit(15), "src0": bit(59), "src1": bit(60)}

# The two halves of a dual instruction, which share a table. Y's destination is odd if X's is even, and the reverse.
DUAL_X = Encoding("VOPD", "110010", 8, Field(25, 22), {"vdst": Field(63, 56)} | _VSRC1, _SRC0)
DUAL_Y = Encoding(
    "VOPD", "110010", 8, Field(21, 17), {"vdst": Field(55, 49, 2), "src1": Field(48, 41)}, {"src0": Field(40, 32)}
)


def _gfx9(chip: Chip) -> tuple[Encoding, ...]:
    scalar_address = {"soffset": Field(63, 57), "offset": Field(52, 32), "imm": bit(17), "soe": bit(14)}
    buffer_address = _BUFFER_ADDRESS | {"offen": bit(12), "idxen": bit(13)}
    high_bit = {"acc" if chip.cdna > 1 else "tfe": bit(55)}
    buffer = {"glc": bit(14), "sc1": bit(15), "lds": bit(16), "slc": bit(17)} | high_bit
    flat = {"sve" if chip.cdna > 2 else "lds": bit(13), "glc": bit(16), "slc": bit(17), "sc1": bit(25)} | high_bit
    lds = {"offset": Field(15, 0), "gds": bit(16), "acc": bit(25)}
    return (
        *_long_vector("110100111", "110100"),
        Encoding("SMEM", "110000", 8, Field(25, 18), {}, _SCALAR_DATA, scalar_address, {"glc": bit(16)}),
        Encoding("DS", "110110", 8, Field(24, 17), _LDS_VECTORS, modifiers=lds),
        Encoding("MUBUF", "111000", 8, Field(24, 18), {"vdata": Field(47, 40)}, {}, buffer_address, buffer),
        Encoding("MTBUF", "111010", 8, Field(18, 15)),
        Encoding("MIMG", "111100", 8, Field(24, 18)),
        *(
            Encoding(name, "110111", 8, Field(24, 18), _FLAT_VECTORS, {}, _FLAT_ADDRESS, flat, (Field(15, 14), number))
            for number, name in enumerate(_SEGMENTS)
        ),
    )


def _rdna() -> tuple[Encoding, ...]:
    lds = Encoding("DS", "110110", 8, Field(25, 18), _LDS_VECTORS, modifiers={"offset": Field(15, 0), "gds": bit(17)})
    return (*_long_vector("11001100", "110101"), DUAL_Y, lds)


def _gfx11(chip: Chip) -> tuple[Encoding, ...]:
    scalar_address = {"soffset": Field(63, 57), "offset": Field(52, 32)}
    buffer_address = _BUFFER_ADDRESS | {"offen": bit(54), "idxen": bit(55)}
    buffer = {"slc": bit(12), "dlc": bit(13), "glc": bit(14), "tfe": bit(53)}
    flat = {"dlc": bit(13), "glc": bit(14), "slc": bit(15), "sve": bit(55)}
    return (
        *_rdna(),
        Encoding("SMEM", "111101", 8, Field(25, 18), {}, _SCALAR_DATA, scalar_address, {"glc": bit(14)}),
        Encoding("MUBUF", "111000", 8, Field(25, 18), {"vdata": Field(47, 40)}, {}, buffer_address, buffer),
        Encoding("MTBUF", "111010", 8, Field(18, 15)),
        Encoding("MIMG", "111100", 8, Field(25, 18)),
        *(
            Encoding(name, "110111", 8, Field(24, 18), _FLAT_VECTORS, {}, _FLAT_ADDRESS, flat, (Field(17, 16), number))
            for number, name in enumerate(_SEGMENTS)
        ),
    )


def _gfx12(chip: Chip) -> tuple[Encoding, ...]:
    scalar_address = {"soffset": Field(63, 57), "offset": Field(55, 32)}
    policy = {"scope": Field(51, 50), "th": Field(54, 52)}
    address = {"vaddr": Field(71, 64), "offset": Field(95, 72)}
    buffer_address = address | {"rsrc": Field(47, 41), "soffset": Field(6, 0), "offen": bit(62), "idxen": bit(63)}
    buffer = policy | {"tfe": bit(22)}
    flat_vectors, flat_address = {"vdst": Field(39, 32), "vdata": Field(62, 55)}, address | {"saddr": Field(6, 0)}
    return (
        *_rdna(),
        Encoding("SMEM", "111101", 8, Field(18, 13), {}, _SCALAR_DATA, scalar_address, {"scope": Field(22, 21)}),
        Encoding("MUBUF", "110001", 12, Field(21, 14), {"vdata": Field(39, 32)}, {}, buffer_address, buffer),
        Encoding("MIMG", "110100", 12, Field(21, 14)),
        *(
            Encoding(
                name, f"111011{n:02b}", 12, Field(21, 14), flat_vectors, {}, flat_address, policy | {"sve": bit(49)}
            )
            for n, name in enumerate(_SEGMENTS)
        ),
    )


@functools.cache
def encodings(chip: Chip) -> tuple[Encoding, ...]:
    return (*_SHORT, *{9: _gfx9, 11: _gfx11, 12: _gfx12}[chip.generation](chip))
