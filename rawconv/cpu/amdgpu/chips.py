"""The chips that can be emulated, and how they differ."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from rawconv.objects.image import CodeObject
from rawconv.objects.selection import suits


@dataclass(frozen=True, eq=False)
class Chip:
    name: str
    generation: int  # of its instruction encodings
    compute_units: int  # of a common card, as HIP counts them; plans depend on it
    lds: int  # bytes a workgroup
    _: KW_ONLY
    cdna: int = 0

    @property
    def is_rdna(self) -> bool:
        return not self.cdna

    @property
    def wave_size(self) -> int:
        """The usual one. On RDNA a kernel may ask for 64."""
        return 32 if self.is_rdna else 64

    @property
    def small_floats(self) -> dict[str, str]:
        """The number types that its mnemonics stand for."""
        variant = "fnuz" if self.cdna == 3 else ""
        return {"fp8": f"e4m3{variant}", "bf8": f"e5m2{variant}", "fp6": "e2m3", "bf6": "e3m2", "fp4": "e2m1"}


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("gfx908", 9, 120, 64 << 10, cdna=1),  # MI100
        Chip("gfx90a", 9, 104, 64 << 10, cdna=2),  # MI210
        Chip("gfx942", 9, 304, 64 << 10, cdna=3),  # MI300X
        Chip("gfx950", 9, 256, 160 << 10, cdna=4),  # MI355X
        Chip("gfx1100", 11, 48, 64 << 10),  # RX 7900 XTX
        Chip("gfx1201", 12, 32, 64 << 10),  # RX 9070 XT
    )
}
# Chips with the instructions of one of those.
_RELATIVES = {
    **dict.fromkeys(("gfx940", "gfx941"), "gfx942"),
    **dict.fromkeys(("gfx1101", "gfx1102", "gfx1103"), "gfx1100"),
    "gfx1200": "gfx1201",
}
TARGETS = (*CHIPS, *_RELATIVES)


def chip_of(target: str) -> Chip:
    return CHIPS[_RELATIVES.get(target, target)]


def emulated_target(codes: Sequence[CodeObject]) -> str | None:
    """A chip that all of them have an image for."""
    return next((each for each in TARGETS if all(any(suits(i, each) for i in code.images) for code in codes)), None)
