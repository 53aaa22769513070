"""AMD processors: their numbers in an ELF header, their features, and the generic targets that cover them."""

from typing import NamedTuple

_FIRST_MACHINE = 0x20
_MACHINES = """
    gfx600 gfx601 gfx700 gfx701 gfx702 gfx703 gfx704 -
    gfx801 gfx802 gfx803 gfx810 gfx900 gfx902 gfx904 gfx906
    gfx908 gfx909 gfx90c gfx1010 gfx1011 gfx1012 gfx1030 gfx1031
    gfx1032 gfx1033 gfx602 gfx705 gfx805 gfx1035 gfx1034 gfx90a
    gfx940 gfx1100 gfx1013 gfx1150 gfx1103 gfx1036 gfx1101 gfx1102
    gfx1200 gfx1250 gfx1151 gfx941 gfx942 - gfx1201 gfx950
    - gfx9-generic gfx10-1-generic gfx10-3-generic gfx11-generic gfx1152 - -
    gfx1153 gfx12-generic gfx1251 - - - - gfx9-4-generic
"""
PROCESSORS = {number: name for number, name in enumerate(_MACHINES.split(), _FIRST_MACHINE) if name != "-"}

GENERIC_TARGETS = {
    "gfx9-generic": {"gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"},
    "gfx9-4-generic": {"gfx940", "gfx941", "gfx942", "gfx950"},
    "gfx10-1-generic": {"gfx1010", "gfx1011", "gfx1012", "gfx1013"},
    "gfx10-3-generic": {f"gfx103{n}" for n in range(7)},
    "gfx11-generic": {f"gfx11{series}{n}" for series in "05" for n in range(4)},
    "gfx12-generic": {"gfx1200", "gfx1201"},
}

_WITH_SRAMECC = {"gfx906", "gfx908", "gfx90a", *GENERIC_TARGETS["gfx9-4-generic"]}
_WITH_XNACK = {
    "gfx801",
    "gfx810",
    *_WITH_SRAMECC,
    *GENERIC_TARGETS["gfx9-generic"],
    *GENERIC_TARGETS["gfx10-1-generic"],
}
_V3_XNACK, _V3_SRAMECC = 0x100, 0x200
_V4_XNACK_SHIFT, _V4_SRAMECC_SHIFT = 8, 10
_V4_SETTINGS = {2: "-", 3: "+"}  # 0 is unsupported and 1 is either, and a target string shows neither


class TargetId(NamedTuple):
    processor: str
    features: dict[str, str]  # "xnack" -> "+" or "-"


def parse_target(target: str) -> TargetId:
    processor, *features = target.split(":")
    return TargetId(processor, {feature[:-1]: feature[-1] for feature in features if feature.endswith(("+", "-"))})


def feature_suffix(processor: str, flags: int, version: int) -> str:
    """`:sramecc+:xnack-`, from e_flags."""
    if version >= 4:
        sramecc = _V4_SETTINGS.get(flags >> _V4_SRAMECC_SHIFT & 3)
        xnack = _V4_SETTINGS.get(flags >> _V4_XNACK_SHIFT & 3)
    else:
        # One bit a feature cannot say "either", and the runtime reads a clear bit as off. v2 has no sramecc bit.
        sramecc = "-+"[bool(flags & _V3_SRAMECC)] if processor in _WITH_SRAMECC and version == 3 else None
        xnack = "-+"[bool(flags & _V3_XNACK)] if processor in _WITH_XNACK else None
    return (f":sramecc{sramecc}" if sramecc else "") + (f":xnack{xnack}" if xnack else "")
