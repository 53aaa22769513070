"""The large tiles that ship, and what hsaco/src/large compiles in."""

from typing import NamedTuple

from rawconv.kernels.family import Source
from rawconv.numerics.types import TYPES

TARGETS = ("gfx908", "gfx90a", "gfx942", "gfx950")
LANES = 64
CHUNK_BYTES = 16
TURN_CHUNKS = 4


class Tile(NamedTuple):
    pixels: int
    filters: int
    waves: int = 4
    waves_a_simd: int = 1  # that registers must leave room for: as many as 64 KB of LDS does

    def __str__(self) -> str:
        return f"{self.pixels}x{self.filters}"

    def source(self, dtype: str, target: str) -> Source:
        name = f"amd_igemm_{dtype}_{self}"
        defines: dict[str, int | str] = {
            "RC_NAME": f"rawconv_{name}",
            "RC_TYPE": TYPES[dtype].c,
            "RC_PIXELS": self.pixels,
            "RC_FILTERS": self.filters,
            "RC_WAVES": self.waves,
            "RC_WAVES_A_SIMD": self.waves_a_simd,
        }
        return Source(name, "large/igemm.hip", target, tuple(defines.items()))


_LARGEST = Tile(256, 256, waves=8, waves_a_simd=2)
_USUAL = (Tile(256, 128), Tile(128, 128, waves_a_simd=2))


def shipped(dtype: str, target: str) -> tuple[Tile, ...]:
    """gfx908 has too few registers for the largest."""
    if TYPES[dtype].bits != 16:
        return _USUAL
    return (*_USUAL, Tile(256, 64), *[_LARGEST] * (target != "gfx908"))


def piece_bytes(dtype: str, target: str) -> int:
    """What one MFMA takes of a lane's chunk."""
    if dtype == "fp32" or (target, dtype) in (("gfx908", "bf16"), ("gfx908", "int8"), ("gfx90a", "int8")):
        return 4
    return CHUNK_BYTES if target == "gfx950" else 8
