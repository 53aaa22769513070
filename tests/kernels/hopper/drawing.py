"""Random problems for the Hopper families."""

import dataclasses

import rawconv as rc


def wide_problem(rng, **fixed):
    """A problem with channels enough for the Hopper kernels, ragged in every other way."""
    dims = rng.choice([1, 2, 2, 2, 3])

    def each(*values):
        return tuple(rng.choice(values) for _ in range(dims))

    taps, dilation = each(1, 1, 2, 3, 3, 4), each(1, 1, 1, 2, 3)
    longest = {1: 700, 2: rng.choice([12, 40, 90]), 3: 10}[dims]
    fields = {
        "n": rng.choice([1, 2, 3, 7]),
        "c": rng.choice([16, 32, 48, 64, 96, 128, 45, 58]),
        "k": rng.choice([3, 16, 24, 32, 58, 64, 96, 128, 200, 256]),
        "size": tuple((f - 1) * d + rng.randint(1, longest) for f, d in zip(taps, dilation, strict=True)),
        "filter": taps,
        "stride": each(1, 1, 1, 2, 3),
        "dilation": dilation,
        "pad_left": each(0, 0, 1, 2, 5),
        "pad_right": each(0, 0, 1, 2),
        "dtype": rng.choice(["fp16", "fp16", "bf16", "tf32", "fp32", "int8"]),
        "layout": rng.choice(["nchw", "nhwc"]),
        "bias": rng.random() < 0.3,
        "activation": rng.choice([None, None, None, "relu", "silu", "gelu"]),
        "filter_layout": rng.choice([None] * 7 + ["crsk"]),
    } | fixed
    special = rng.random()
    if special < 0.25:  # pointwise, or windows that tile the image
        window = rng.choice([(1, 1), (1, 1), (4, 4), (2, 14), (16, 16)])
        fields |= {"filter": window, "stride": window, "dilation": (1, 1), "pad_left": (0, 0), "pad_right": (0, 0)}
        fields["size"] = (window[0] * rng.choice([3, 8, 20]), window[1] * rng.choice([5, 6, 14]))
        fields["c"] = fields["c"] if window == (1, 1) else 3
    elif special < 0.35:
        fields |= {"groups": 2, "c": rng.choice([128, 128, 48, 112]), "k": rng.choice([64, 256, 48, 112])}
    if (fields["dtype"] == "int8" and (fields["activation"] or rng.random() < 0.5)) or rng.random() < 0.05:
        fields |= {"out_dtype": "int8", "scaled": True, "rounding": rng.choice(["even", "away"])}
    elif rng.random() < 0.1:
        fields["out_dtype"] = "fp32"
    if fields["dtype"] != "int8" and fields.get("out_dtype") != "int8":
        fields.setdefault("residual", rng.random() < 0.3)
    return rc.ConvProblem(**fields)


def in_direction(rng, direction):
    """A data gradient sums over the channels that were drawn for the forward sum."""
    if direction == "weights":
        problem = wide_problem(rng, dtype=rng.choice(["fp16", "bf16", "fp16", "bf16", "tf32", "fp32"]))
        no_epilogue = {"scaled": False, "residual": False, "activation": None, "rounding": "even"}
        return dataclasses.replace(problem, direction=direction, out_dtype=rng.choice([None, "fp32"]), **no_epilogue)
    problem = wide_problem(rng)
    if problem.bias and problem.dtype in ("fp16", "bf16") and rng.random() < 0.5:
        problem = dataclasses.replace(problem, bias_dtype=problem.dtype)
    if direction == "data":
        problem = dataclasses.replace(problem, direction=direction, c=problem.k, k=problem.c)
        if min(problem.out_size) > 1 and rng.random() < 0.1:  # as a transposed convolution's output_padding gives
            return dataclasses.replace(problem, pad_right=tuple(pad - 1 for pad in problem.pad_right))
    return problem


def for_family(family, rng, direction):
    """One that few problems suit gets those of its kind: windows that do not overlap, and no epilogue."""
    problem = in_direction(rng, direction)
    if family.name != "hopper_spread":
        return problem
    dtype, stride = rng.choice(["fp16", "bf16"]), tuple(taps + rng.choice([0, 0, 1, 2]) for taps in problem.filter)
    sizes = (problem.n, problem.c, problem.k, problem.size, problem.filter, stride, 1, problem.pad_left)
    return rc.ConvProblem(*sizes, groups=problem.groups, dtype=dtype, direction="data")


def taken_by(family, rng, direction, info, most_flop=float("inf")):
    for _ in range(5000):
        problem = for_family(family, rng, direction)
        if problem.flop <= most_flop and not family.refusal(problem, info):
            return problem
    raise AssertionError(f"{family.name} takes none of the problems drawn")
