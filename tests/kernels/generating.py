"""Seeded random problems, small enough for the CPU device, over every option."""

import dataclasses

import numpy as np

import rawconv as rc

MATHS = ("fp16", "bf16", "tf32", "fp32", "int8")


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _extent(rng, most):
    """Half are multiples of eight, where the wide loads are."""
    return int(rng.integers(1, most + 1)) if rng.random() < 0.5 else 8 * int(rng.integers(1, most // 8 + 1))


def _channels(rng):
    """Channels in and out for one group, and the groups."""
    style = pick(rng, "ragged", "ragged", "aligned", "aligned", "few", "depthwise", "grouped")
    if style == "ragged":
        return int(rng.integers(1, 40)), int(rng.integers(1, 150)), 1
    if style == "aligned":
        return pick(rng, 8, 16, 32, 48, 64, 80, 128), pick(rng, 8, 16, 32, 64, 72, 128, 144, 256), 1
    if style == "few":
        return int(rng.integers(1, 5)), pick(rng, 1, 2, 3, 4, 8, 16, 32, 64), 1
    if style == "depthwise":
        return 1, pick(rng, 1, 1, 1, 2, 5), _extent(rng, 72)
    return pick(rng, 2, 3, 4, 8, 16), pick(rng, 1, 3, 4, 8, 20), int(rng.integers(2, 5))


def _windows(rng, dims):
    """Half are as networks have them, which is what the specialised families take."""
    most = {1: 200, 2: 24, 3: 8}[dims]
    if rng.random() < 0.5:
        taps = pick(rng, 1, 1, 3, 3, 3, 5, 7) if dims < 3 else pick(rng, 1, 3)
        axes = [(taps, pick(rng, 1, 1, 2), 1, *(pick(rng, 0, taps // 2, taps // 2),) * 2)] * dims
    else:
        axes = [tuple(map(int, rng.integers((1, 1, 1, 0, 0), (6 if dims < 3 else 4, 4, 4, 4, 4)))) for _ in range(dims)]
    size = [max(_extent(rng, most), (taps - 1) * gap + 1 - left - right) for taps, _, gap, left, right in axes]
    names = ("filter", "stride", "dilation", "pad_left", "pad_right")
    return {"size": tuple(size), **dict(zip(names, zip(*axes, strict=True), strict=True))}


def _epilogue(rng, dtype):
    if rng.random() < 0.5:
        return {}
    out_dtype = pick(rng, None, None, "fp32", "int8")
    return {
        "out_dtype": out_dtype,
        "bias": rng.random() < 0.6,
        "activation": pick(rng, None, "relu", "relu", "silu", "gelu"),
        "scaled": out_dtype == "int8" or rng.random() < 0.2,
        "rounding": pick(rng, "even", "away") if out_dtype == "int8" else "even",
        "residual": dtype != "int8" and out_dtype != "int8" and rng.random() < 0.3,
    }


def _any_conv(rng, fixed):
    dtype = fixed.get("dtype") or pick(rng, "fp16", *MATHS)
    layout = fixed.get("layout") or pick(rng, "nchw", "nhwc")
    c, k, groups = _channels(rng)
    vector = pick(rng, 1, 1, 1, 4, 16, 32) if (dtype, layout) == ("int8", "nchw") else 1
    vector = fixed.get("vector", vector)
    if vector > 1:
        c, k, groups = -(-c // vector) * vector, -(-k // vector) * vector, min(groups, 3)
    fields = {
        "n": pick(rng, 1, 1, 2, 3, 5),
        "c": c * groups,
        "k": k * groups,
        "groups": groups,
        "dtype": dtype,
        "layout": layout,
        "vector": vector,
        "filter_layout": "crsk" if rng.random() < 0.12 else None,
        **_windows(rng, fixed.get("dims") or pick(rng, 1, 2, 2, 2, 2, 3)),
        **_epilogue(rng, dtype),
    }
    return rc.ConvProblem(**fields | {name: value for name, value in fixed.items() if name != "dims"})


def random_conv(rng, most_flop=2e8, **fixed):
    """`fixed` holds fields of ConvProblem, or `dims`."""
    while (problem := _any_conv(rng, fixed)).flop > most_flop:
        pass
    return problem


def random_gradient(rng, direction, most_flop=2e8, **fixed):
    """Two in three are any convolution's, and the rest a layer's. Some data gradients have an epilogue."""
    while True:
        dtype = fixed.get("dtype") or pick(rng, *MATHS[:-1])
        if fixed or rng.random() < 2 / 3:
            layer = random_conv(rng, most_flop, **fixed | {"dtype": dtype})
        else:
            layer = random_layer(rng, most_flop)
        options = {"direction": direction, "out_dtype": pick(rng, None, None, "fp32"), "rounding": "even"}
        if direction == "weights" or rng.random() < 0.6:
            options |= {"bias": direction == "weights" and rng.random() < 0.3, "activation": None, "scaled": False}
            options |= {"residual": False}
        problem = dataclasses.replace(layer, **options | {name: fixed[name] for name in options if name in fixed})
        if problem.output.size <= most_flop / 8:
            return problem


def random_layer(rng, most_flop=2e8):
    """A 16-bit layer of an image network, which is what the specialised families ship objects for."""
    while True:
        wide = pick(rng, 16, 32, 64, 96, 128, 192, 256)
        ends = [(1, 4, 1), (3, 32, 1), (3, 64, 1), (16, 16, 1), (16, 16, 1), (wide, 3, 1)]
        c, k, groups = pick(
            rng, *ends, (wide, wide, wide), (wide, wide, wide), *[(pick(rng, 32, 64, 128), wide, 1)] * 3
        )
        taps, size = pick(rng, 1, 3, 3, 3, 3, 7), (_extent(rng, 40), pick(rng, 7, 8, 14, 16, 24, 28, 40, 56))
        options = {"dtype": pick(rng, "fp16", "bf16"), "layout": pick(rng, "nchw", "nhwc"), "groups": groups}
        if rng.random() < 0.3:
            options |= {"bias": True, "activation": pick(rng, None, "relu")}
        problem = rc.ConvProblem(
            pick(rng, 1, 2, 3), c, k, size, taps, pick(rng, 1, 1, 1, 2), pad_left=taps // 2, **options
        )
        if problem.flop <= most_flop:
            return problem


def random_shift(rng, **fixed):
    dtype = fixed.get("dtype") or pick(rng, "fp16", "bf16", "fp32")
    c, reach = _extent(rng, 136), pick(rng, 0, 1, 1, 2, 9)
    shift_h, shift_w = rng.integers(-reach, reach + 1, (2, c)).tolist()
    size = tuple(map(int, rng.integers(1, 8, 2)))
    border, out_dtype = pick(rng, "zero", "unshifted"), pick(rng, None, None, "fp32")
    problem = rc.ShiftProblem(
        _extent(rng, 16), c, _extent(rng, 160), size, shift_h, shift_w, border, dtype, out_dtype=out_dtype
    )
    return dataclasses.replace(problem, **fixed)


def random_gemm(rng, **fixed):
    fields = {name: _extent(rng, 200) for name in "mnk"} | {name: rng.random() < 0.5 for name in ("trans_a", "trans_b")}
    return rc.GemmProblem(**fields | {"dtype": pick(rng, *MATHS), "out_dtype": pick(rng, None, None, "fp32")} | fixed)


def random_problem(seed, most_flop=2e8):
    """Of each ten, five are any convolution, three are layers, one is a shift and one a matrix product."""
    rng, place = np.random.default_rng(seed), seed % 10
    if place < 8:
        return (random_conv if place < 5 else random_layer)(rng, most_flop)
    return random_shift(rng) if place == 8 else random_gemm(rng)
