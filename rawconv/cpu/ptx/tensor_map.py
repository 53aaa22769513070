"""The 128 bytes of a tensor map, as an H100 has them, so that a captured map and one that a kernel builds both work.

NVIDIA documents the fields, through tensormap.replace, but not their places. Those were found by encoding maps with the
driver, and the tests hold them to its bytes.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from rawconv.drivers.backend import TensorMapSpec

SIZE = 128
ALIGNMENT = 64
MOST_DIMENSIONS = 5
PITCH_UNIT = 16


class Field(NamedTuple):
    start: int  # in bits
    width: int

    def get(self, bits: int, ordinal: int = 0) -> int:
        return bits >> self.start + ordinal * self.width & (1 << self.width) - 1

    def put(self, bits: int, value: int, ordinal: int = 0) -> int:
        return bits ^ ((self.get(bits, ordinal) ^ value) & (1 << self.width) - 1) << self.start + ordinal * self.width


# Sizes, counts and the rank are held less one.
ADDRESS = Field(0, 64)
IM2COL = Field(64, 1)
RANK = Field(68, 3)
ELEMENT = Field(71, 4)
INTERLEAVE = Field(75, 2)
SWIZZLE = Field(77, 2)
FILL_NAN = Field(79, 1)
TO_TF32 = Field(80, 1)
L2_PROMOTION = Field(81, 2)
PITCH_LOW = Field(96, 32)
PITCH_HIGH = Field(224, 4)
SHAPE = Field(256, 32)
ELEMENT_STRIDE = Field(416, 3)
BOX = Field(440, 8)
CORNERS_START = (448, 464)  # im2col's lower and upper, which share 16 bits among the spatial dimensions
PIXELS = Field(480, 10)
# The driver adds these two, and tensormap.replace leaves them alone, so TMA cannot depend on them.
_BOX_BYTES = Field(512, 32)
_ATOM_BYTES = Field(576, 32)

# In the order of tensormap.replace's numbers, with each one's size.
ELEMENTS = {
    **{"uint8": 1, "uint16": 2, "uint32": 4, "int32": 4, "uint64": 8, "int64": 8},
    **{"float16": 2, "float32": 4, "float32_ftz": 4, "float64": 8, "bfloat16": 2},
}
_SWIZZLES = (0, 32, 64, 128)
_PROMOTIONS = (0, 64, 128, 256)


@dataclass(frozen=True)
class TensorMap:
    """Dimensions run from the innermost outwards."""

    address: int
    element: str
    to_tf32: bool
    shape: tuple[int, ...]
    pitches: tuple[int, ...]  # in bytes, the innermost too
    box: tuple[int, ...]  # for im2col, the channels and the pixels
    element_strides: tuple[int, ...]
    swizzle: int
    fill_nan: bool
    corners: tuple[tuple[int, ...], ...] | None

    @property
    def size(self) -> int:
        return self.pitches[0]


def _corner_field(start: int, rank: int) -> Field:
    return Field(start, 16 // (rank - 2))


def with_pitch(bits: int, ordinal: int, pitch: int) -> int:
    high, low = divmod(pitch // PITCH_UNIT, 1 << PITCH_LOW.width)
    return PITCH_HIGH.put(PITCH_LOW.put(bits, low, ordinal), high, ordinal)


def with_element(bits: int, number: int) -> int:
    """The numbers after the last of ELEMENTS are tf32 and tf32 with flushing: float32, converted as it is loaded."""
    converts = number >= len(ELEMENTS)
    stored = list(ELEMENTS).index("float32") + number - len(ELEMENTS) if converts else number
    return TO_TF32.put(ELEMENT.put(bits, stored), converts)


def encode(spec: TensorMapSpec) -> bytes:
    rank, bits = len(spec.shape), 0
    element = spec.element.replace("tfloat", "float")
    steps = (1, 1) if spec.corners else spec.element_strides
    for field, value in (
        (_BOX_BYTES, ELEMENTS[element] * math.prod(size // step for size, step in zip(spec.box, steps, strict=True))),
        (_ATOM_BYTES, 8 * spec.swizzle or PITCH_UNIT),
        (ADDRESS, spec.address),
        (IM2COL, spec.corners is not None),
        (RANK, rank - 1),
        (ELEMENT, list(ELEMENTS).index(element)),
        (SWIZZLE, _SWIZZLES.index(spec.swizzle)),
        (FILL_NAN, spec.fill_nan),
        (TO_TF32, spec.element.startswith("tfloat")),
        (L2_PROMOTION, _PROMOTIONS.index(spec.l2_promotion)),
    ):
        bits = field.put(bits, value)
    for ordinal, pitch in enumerate(spec.pitches):
        bits = with_pitch(bits, ordinal, pitch)
    box = spec.box[:1] if spec.corners else spec.box
    for field, values in ((SHAPE, spec.shape), (ELEMENT_STRIDE, spec.element_strides), (BOX, box)):
        for ordinal, value in enumerate(values):
            bits = field.put(bits, value - 1, ordinal)
    if spec.corners:
        bits = PIXELS.put(bits, spec.box[1] - 1)
        for start, corner in zip(CORNERS_START, spec.corners, strict=True):
            for ordinal, value in enumerate(corner):
                bits = _corner_field(start, rank).put(bits, value, ordinal)
    return bits.to_bytes(SIZE, "little")


@functools.lru_cache(maxsize=256)
def decode(data: bytes) -> TensorMap | None:
    """None if the bytes are no map, or an interleaved one."""
    bits = int.from_bytes(data, "little")
    rank, im2col = RANK.get(bits) + 1, IM2COL.get(bits)
    if not 1 + 2 * im2col <= rank <= MOST_DIMENSIONS or ELEMENT.get(bits) >= len(ELEMENTS) or INTERLEAVE.get(bits):
        return None

    def counts(field: Field) -> tuple[int, ...]:
        return tuple(field.get(bits, ordinal) + 1 for ordinal in range(rank))

    def corner(field: Field) -> tuple[int, ...]:
        half = 1 << field.width - 1
        return tuple((field.get(bits, ordinal) ^ half) - half for ordinal in range(rank - 2))

    element = list(ELEMENTS)[ELEMENT.get(bits)]
    pitches = [PITCH_HIGH.get(bits, n) << PITCH_LOW.width | PITCH_LOW.get(bits, n) for n in range(rank - 1)]
    if BOX.get(bits) + 1 & PITCH_UNIT // ELEMENTS[element] - 1:
        return None
    return TensorMap(
        address=ADDRESS.get(bits),
        element=element,
        to_tf32=bool(TO_TF32.get(bits)),
        shape=counts(SHAPE),
        pitches=(ELEMENTS[element], *(pitch * PITCH_UNIT for pitch in pitches)),
        box=(BOX.get(bits) + 1, PIXELS.get(bits) + 1) if im2col else counts(BOX),
        element_strides=counts(ELEMENT_STRIDE),
        swizzle=_SWIZZLES[SWIZZLE.get(bits)],
        fill_nan=bool(FILL_NAN.get(bits)),
        corners=tuple(corner(_corner_field(start, rank)) for start in CORNERS_START) if im2col else None,
    )
