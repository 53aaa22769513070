"""Seeded random problems that suit each direct family, and the layouts that it has for them."""

import random

import rawconv as rc
from rawconv.kernels import sources
from tests.kernels.checking import family_named

TYPES = ("fp16", "bf16", "tf32", "fp32", "int8")
_OUT_TYPES = {"int8": ("int32", "int8", "fp32"), "fp32": ("fp32", "int8"), "tf32": ("fp32",)}


def geometry(rng, dims=None, widths=range(1, 40), taps=(1, 2, 3, 3, 5)):
    dims = dims or rng.choice((1, 2, 2, 2, 3))
    axes = []
    for axis in range(dims):
        size = rng.choice(widths) * (5 if dims == 1 else 1) if axis == dims - 1 else rng.randint(1, 30 // dims)
        filter_, dilation = rng.choice(taps[: 3 if dims == 3 else None]), rng.choice((1, 1, 1, 2, 3))
        left = rng.choice((0, 1, filter_ // 2, 3))
        right = max(rng.choice((0, left)), (filter_ - 1) * dilation + 1 - size - left)
        axes.append((size, filter_, rng.choice((1, 1, 2, 2, 3)), dilation, left, right))
    names = ("size", "filter", "stride", "dilation", "pad_left", "pad_right")
    return dict(zip(names, zip(*axes, strict=True), strict=True))


def epilogue(rng, dtype):
    out_dtype = rng.choice(_OUT_TYPES.get(dtype, (dtype, dtype, dtype, "fp32", "int8")))
    options = {"out_dtype": out_dtype}
    if rng.random() < 0.5:
        options |= {"bias": rng.random() < 0.7, "scaled": rng.random() < 0.3}
        options["activation"] = rng.choice((None, "relu", "relu", "silu", "gelu"))
        options["rounding"] = rng.choice(("even", "away")) if out_dtype.startswith("int") else "even"
    return options


def _gather(rng, layout):
    groups = rng.choice((1, 1, 3)) if layout == "nchw" else 1
    c, k = rng.choice((1, 2, 3, 3, 4, 7, 12)), rng.choice((1, 4, 7, 16, 32, 40, 64, 75, 136))
    return {"c": c * groups, "k": k * groups, "groups": groups} | geometry(rng)


def _planes(rng, layout):
    groups, c = (rng.choice((1, 3, 10)), rng.choice((1, 1, 2, 4))) if layout == "nchw" else (1, 1)
    k = rng.choice((1, 1, 2, 3, 4, 8))
    return {"c": c * groups, "k": k * groups, "groups": groups} | geometry(rng, widths=(3, 7, 8, 14, 16, 21, 40))


def _depthwise(rng, layout):
    groups, width = rng.choice((1, 3, 8, 12, 34, 72)), rng.choice((1, 1, 1, 2, 4, 8))
    return {"c": groups * width, "k": groups * width, "groups": groups} | geometry(rng, widths=range(1, 20))


def _scatter(rng, layout):
    c = rng.choice((16, 48, 80) if layout == "nhwc" else (9, 16, 35))
    return {"c": c, "k": rng.randint(1, 4)} | geometry(rng, rng.choice((1, 2, 2)), widths=(8, 24, 40, 72))


def _blocks(rng, layout):
    if rng.random() < 0.5:
        channels = {"c": rng.choice((8, 12, 16, 16, 24, 32)), "k": rng.choice((8, 16, 16, 24, 40))}
    else:
        groups, width = rng.choice((3, 8, 12)), rng.choice((1, 2, 4, 4, 8, 16))
        channels = {"c": groups * width, "k": groups * width, "groups": groups}
    return channels | geometry(rng, widths=(5, 8, 14, 16, 24, 72), taps=(1, 3, 2, 3))


def _banded(rng, layout):
    channels = rng.choice((8, 16, 48) if layout == "nhwc" else (2, 6, 16))
    return {"c": channels, "k": channels, "groups": channels} | geometry(rng, 2, range(3, 30), taps=(2, 3, 5, 7))


_SIZES = {
    "direct_banded": _banded,
    "direct_blocks": _blocks,
    "direct_gather": _gather,
    "direct_planes": _planes,
    "direct_depthwise": _depthwise,
    "direct_scatter": _scatter,
}


def takes(name, dtype, layout):
    if name == "direct_banded":
        return dtype in ("fp16", "bf16")
    if name in ("direct_scatter", "direct_blocks"):
        return (dtype, layout) != ("int8", "nchw")
    return (name, layout) != ("direct_depthwise", "nchw")


def draw(name, seed, info, dtype, layout, fused=True):
    """A problem that the family takes, with the generator that drew it."""
    rng, family = random.Random(f"{name} {seed} {dtype} {layout}"), family_named(name)
    for _ in range(200):
        options = epilogue(rng, dtype) if fused else {}
        problem = rc.ConvProblem(
            n=rng.randint(1, 3), dtype=dtype, layout=layout, **_SIZES[name](rng, layout), **options
        )
        if family.refusal(problem, info) is None:
            return problem, rng
    raise AssertionError(f"{name} takes no {dtype} {layout} problem")


def configs(name, problem, info, shipped=False):
    """Every configuration, not only the likely winners."""
    family = family_named(name)
    return [
        layout.config
        for layout in family.fitting(problem, info)
        if not shipped or sources.is_prebuilt(family.source_of(problem, layout, info))
    ]
