"""The inputs that each instruction is tried on: every combination of edge values, then seeded random ones."""

import hashlib
import itertools

import numpy as np

MOST_COMBINATIONS = 1000
RANDOM_ROWS = 48


def random_bits(seed, count, dtype):
    """The same on every NumPy version, which a Generator does not promise."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(count * np.dtype(dtype).itemsize), dtype).copy()


def _integers(bits):
    top = 1 << bits - 1
    pattern = 0x9E3779B97F4A7C15 >> 64 - bits
    values = [0, 1, -1, top, top - 1, pattern, 2, -7, 1 << bits // 2, (1 << bits // 2) - 1]
    values += [
        top + 1,
        -2,
        3,
        127,
        128,
        255,
        -128,
        -129,
        0x807FFF,
        0x1000001,
        0x1000003,
        (1 << 53) + 1,
        65520,
        ~pattern,
    ]
    return np.array([value % (1 << bits) for value in values], f"u{bits // 8}")


def _floats(exponent_bits, fraction_bits):
    """As bits, the most telling first."""
    sign, unit = 1 << exponent_bits + fraction_bits, 1 << fraction_bits
    bias = (1 << exponent_bits - 1) - 1
    one, infinity = bias * unit, (2 * bias + 1) * unit
    values = [0, sign, one + 1, sign | one, infinity, infinity + unit // 2 + 5, 1, infinity - 1, sign | unit, one - 1]
    values += [sign | infinity, one, sign | infinity + 3, unit - 1, sign | unit // 2, unit + 1, sign | infinity - 1]
    values += [one - unit, one + unit + unit // 2, (bias - fraction_bits - 1) * unit, sign | one + unit // 3]
    return np.array(values, f"u{(exponent_bits + fraction_bits + 1) // 8}")


def _conversion_edges(dtype):
    """Ties, and the limits of every narrower type."""
    values = [0.5, 1.5, 2.5, 0.49999997, 127.5, 128, 255.5, 256, 32767.5, 32768.5, 65504, 65519.99, 65520, 65536]
    values += [2.0**power + step for power in (31, 32, 63, 64) for step in (0, -(2.0 ** (power - 24)), -0.5)]
    values += [
        1 + odd * 2.0**-bits + extra for bits in (8, 11, 24) for odd in (1, 3) for extra in (0, 2.0**-23, 2.0**-40)
    ]
    values += [2.0**power * factor for power in (-14, -24, -25, -126, -133, -134, -149, -150) for factor in (1, 1.5)]
    values += [2.0**power * (1 - 2.0**-bits) for power in (-14, -126, 128) for bits in (9, 12, 24, 25)]
    with np.errstate(all="ignore"):
        return np.array([*values, *(-value for value in values)]).astype(dtype).view(f"u{np.dtype(dtype).itemsize}")


def _pairs(halves):
    return np.roll(halves, 3).astype("u4") << 16 | halves


_F16, _BF16 = _floats(5, 10), _floats(8, 7)
EDGES = {
    "pred": np.array([0, 1], "u4"),
    "count": np.array([0, 1, 31, 32, 8, 33, 63, 64, 255, 256 + 4, 15, 16, 2**32 - 1], "u4"),
    **{f"{kind}{bits}": _integers(max(bits, 16)) for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"f16": _F16, "bf16": _BF16, "f16x2": _pairs(_F16), "bf16x2": _pairs(_BF16)},
    **{"f32": _floats(8, 23), "f64": _floats(11, 52)},
}
_EXTRA = {"f16": _conversion_edges("f2"), "f32": _conversion_edges("f4"), "f64": _conversion_edges("f8")}
_FRACTION_BITS = {"f16": 10, "bf16": 7, "f32": 23, "f64": 52}


def _random(kind, seed, count):
    if kind in ("f16x2", "bf16x2"):
        return _random(kind[:-2], seed, 2 * count).view("u4")
    bits = random_bits(seed, count, EDGES[kind].dtype)
    if kind in ("pred", "count"):
        return bits % (2 if kind == "pred" else 40)
    if kind in _FRACTION_BITS:  # most within a factor of 8 of 1, so that sums round rather than absorb
        fraction, width = _FRACTION_BITS[kind], 8 * bits.itemsize
        near_one = (bits & (1 << width - 1 | (4 << fraction) - 1)) + ((1 << width - 2) - (2 << fraction))
        return np.where(np.arange(count) % 4 == 0, bits, near_one)
    return bits


def _matrix_words(kind, seed, count):
    """Registers of an mma operand: "whole f16" holds small integers, whose sums are exact, and "real f16" does not."""
    style, element = kind.split()
    per_word = 2 if element in ("f16", "bf16") else 1
    noise = random_bits(seed, count * per_word, "i4")
    values = noise % 9 - 4 if style == "whole" else noise / 2.0**31
    if element == "bf16":
        return (values.astype("f4").view("u4") >> 16).astype("u2").view("u4")
    words = values.astype({"f16": "f2", "f32": "f4", "f64": "f8"}[element])
    return words.view("u8" if element == "f64" else "u4")


def columns(kinds):
    """One array of bits for each input, of a length that fills whole warps."""
    if any(kind not in EDGES for kind in kinds) or len(kinds) > 4:
        draw = lambda kind: _random if kind in EDGES else _matrix_words  # noqa: E731
        return [draw(kind)(kind, f"{kinds} {place}", 64) for place, kind in enumerate(kinds)]
    pools = [EDGES[kind] for kind in kinds]
    if len(kinds) == 1 and kinds[0] in _EXTRA:
        pools = [np.concatenate([pools[0], _EXTRA[kinds[0]]])]
    while np.prod([len(pool) for pool in pools]) > MOST_COMBINATIONS:
        longest = max(range(len(pools)), key=lambda place: len(pools[place]))
        pools[longest] = pools[longest][:-1]
    rows = np.array(list(itertools.product(*(range(len(pool)) for pool in pools))))
    extra = RANDOM_ROWS + -(len(rows) + RANDOM_ROWS) % 32
    return [
        np.concatenate([pool[rows[:, place]], _random(kind, f"{kinds} {place}", extra)])
        for place, (kind, pool) in enumerate(zip(kinds, pools, strict=True))
    ]
