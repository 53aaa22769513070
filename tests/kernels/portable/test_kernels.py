"""The portable kernels, option by option."""

import dataclasses
import itertools

import numpy as np
import pytest

import rawconv as rc
from rawconv.kernels import sources
from rawconv.kernels.portable import tiles
from rawconv.kernels.portable.layouts import ALIGNED, ConvLayout, Pattern
from tests.kernels.checking import KINDS, Case, check, family_named, prebuilt_candidates
from tests.kernels.generating import MATHS

CONV_FAMILIES = ("portable_igemm", "portable_tables", "portable_direct")


@pytest.fixture
def compiling_device(device):
    if not sources.can_compile(device.info):
        pytest.skip("needs a compiler for the device")
    return device


def patterns(problem):
    layout = ConvLayout(problem.as_3d(), problem.layout)
    shape = layout.shape(layout.slabs(128, 1, 2**20)[0], ALIGNED, 1)
    return tuple(Pattern(shape[operand]["access"]["pattern"]) for operand in ("image", "filter"))


def with_pattern(pattern, dtype):
    """Both operands load that way, over several tiles of depth, and the last tile of each kind is ragged."""
    per_word = {"int8": 4, "fp16": 2, "bf16": 2}.get(dtype, 1)
    if pattern == Pattern.ACROSS:
        return rc.ConvProblem(2, 29 * per_word, 136, (9, 8), (3, 1), pad_left=(1, 0), dtype=dtype, filter_layout="crsk")
    c = {Pattern.ELEMENTS: 9 * per_word + 1, Pattern.WORDS: 9 * per_word, Pattern.CHUNKS: 12 * per_word}[pattern]
    return rc.ConvProblem(2, c, 131, (9, 15), (3, 3), (1, 2), pad_left=1, dtype=dtype, layout="nhwc")


@pytest.mark.parametrize(
    ("pattern", "dtype"),
    [pair for pair in itertools.product(Pattern, MATHS) if pair[0] != Pattern.WORDS or "32" not in pair[1]],
)
def test_every_load_pattern_in_every_tiled_object(device, pattern, dtype):
    case = Case(with_pattern(pattern, dtype))
    assert patterns(case.problem) == (pattern, pattern)
    families = [family_named("portable_igemm"), family_named("portable_tables")]
    offered = prebuilt_candidates(case.problem, device.info, families)
    assert {family for family, _ in offered} == set(families)
    for family, candidate in offered:
        case.check(device, family, candidate.config)


@pytest.mark.parametrize("family", CONV_FAMILIES)
@pytest.mark.parametrize(
    ("vector", "filter_layout", "out_dtype"), [(4, None, "int8"), (16, "crsk", "int32"), (32, None, "fp32")]
)
def test_vectorised_int8(device, family, vector, filter_layout, out_dtype):
    options = {"vector": vector, "filter_layout": filter_layout, "out_dtype": out_dtype, "scaled": out_dtype == "int8"}
    problem = rc.ConvProblem(2, 2 * vector, 3 * vector, (5, 4), (2, 3), pad_left=1, groups=2, dtype="int8", **options)
    check(problem, device, family, kinds=["reals"])


@pytest.mark.parametrize("family", CONV_FAMILIES)
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_input_reaches_only_its_windows(device, family, layout, value):
    problem = rc.ConvProblem(2, 6, 4, (7, 9), (3, 2), (2, 1), (1, 2), (1, 1), groups=2, layout=layout)
    x = np.ones((2, 6, 7, 9), np.float16)
    x[1, 4, 3, 0] = value
    hit = np.zeros((2, 4, 4, 9), bool)
    hit[1, 2:, 1:3, 1] = True
    if layout == "nhwc":
        x, hit = np.moveaxis(x, 1, -1), np.moveaxis(hit, 1, -1)
    y = run(problem, device, family, x=x, w=np.ones(problem.w_shape, np.float16))
    assert np.array_equal(~np.isfinite(y), hit)


def run(problem, device, family, **arrays):
    on_device = {name: device.array(np.ascontiguousarray(array)) for name, array in arrays.items()}
    y = device.empty(problem.y_shape, problem.out_dtype)
    rc.plan(problem, device, config={"family": family})(on_device.pop("x"), on_device.pop("w"), y, **on_device)
    return y.numpy()


@pytest.mark.parametrize("family", CONV_FAMILIES)
@pytest.mark.parametrize(
    ("rounding", "rounded"),
    [("even", [0, 2, 2, 0, -2, 127, -128, 0, 0]), ("away", [1, 2, 3, -1, -3, 127, -128, 0, 0])],
)
def test_int8_outputs_round_ties_and_saturate(device, family, rounding, rounded):
    x = np.array([[[0.5, 1.5, 2.5, -0.5, -2.5, 1e10, -np.inf, np.nextafter(np.float32(0.5), 0), np.nan]]], np.float32)
    problem = rc.ConvProblem(1, 1, 1, (9,), (1,), dtype="fp32", out_dtype="int8", scaled=True, rounding=rounding)
    y = run(problem, device, family, x=x, w=np.ones((1, 1, 1), np.float32), scale=np.ones(1, np.float32))
    assert y.ravel().tolist() == rounded


@pytest.mark.parametrize("family", CONV_FAMILIES)
def test_int32_sums_stay_exact_past_24_bits(device, family):
    depth = 1101
    bias = np.array([0, 2, 0.5, -0.5, 0.25, 3e9], np.float32)
    problem = rc.ConvProblem(1, depth, len(bias), (1,), (1,), dtype="int8", layout="nhwc", bias=True)
    x, w = np.full(problem.x_shape, 127, np.int8), np.full(problem.w_shape, 127, np.int8)
    odd = depth * 127 * 127
    assert odd > 2**24
    assert run(problem, device, family, x=x, w=w, bias=bias).ravel().tolist() == [
        odd,
        odd + 2,
        odd + 1,
        odd - 1,
        odd,
        2**31 - 1,
    ]


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu"])
def test_activations_over_their_whole_range(device, activation):
    x = np.concatenate([np.linspace(-12, 12, 2001), [-1e30, -100, 1e-20, 100, 1e30, np.inf, np.nan]]).astype(np.float32)
    problem = rc.ConvProblem(1, 1, 1, (x.size,), (1,), dtype="fp32", activation=activation)
    x, w = x.reshape(problem.x_shape), np.ones((1, 1, 1), np.float32)
    rc.assert_close(run(problem, device, "portable_direct", x=x, w=w), rc.reference.expect(problem, x, w))


@pytest.mark.parametrize("family", CONV_FAMILIES)
def test_fp32_keeps_all_its_bits(device, family):
    problem = rc.ConvProblem(1, 1, 1, (3,), (1,), dtype="fp32")
    x = np.array([[[2**24 - 1, 1 + 2**-23, np.finfo(np.float32).max]]], np.float32)
    assert np.array_equal(run(problem, device, family, x=x, w=np.ones((1, 1, 1), np.float32)), x)


@pytest.mark.parametrize(("trans_a", "trans_b"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize(("dtype", "sizes"), [("fp16", (136, 72, 40)), ("int8", (40, 24, 80)), ("tf32", (33, 5, 19))])
def test_gemm_transpositions(device, trans_a, trans_b, dtype, sizes):
    check(rc.GemmProblem(*sizes, trans_a, trans_b, dtype), device, "portable_gemm", kinds=["integers"])


@pytest.mark.parametrize("border", ["zero", "unshifted"])
@pytest.mark.parametrize(("dtype", "n", "k"), [("fp16", 8, 136), ("bf16", 3, 5), ("fp32", 8, 8)])
def test_shift(device, border, dtype, n, k):
    shift_h, shift_w = np.random.default_rng(0).integers(-1, 3, (2, 37)).tolist()
    check(rc.ShiftProblem(n, 37, k, (6, 5), shift_h, shift_w, border, dtype), device, "portable_shift", kinds=KINDS)


@pytest.mark.gpu
@pytest.mark.parametrize("border", ["zero", "unshifted"])
@pytest.mark.parametrize(("dtype", "out_dtype"), [("fp16", None), ("bf16", None), ("fp16", "fp32"), ("bf16", "fp32")])
def test_hopper_shift_over_more_tiles_than_blocks(device, border, dtype, out_dtype):
    shift_h, shift_w = np.random.default_rng(0).integers(-2, 2, (2, 165)).tolist()
    problem = rc.ShiftProblem(24, 165, 328, (23, 19), shift_h, shift_w, border, dtype, out_dtype=out_dtype)
    family = family_named("hopper_shift")
    if refusal := family.refusal(problem, device.info):
        pytest.skip(refusal)
    case = Case(problem, "reals" if border == "zero" else "integers")
    offered = prebuilt_candidates(problem, device.info, [family])
    assert offered
    for _, candidate in offered:
        case.check(device, family, candidate.config)


@pytest.mark.parametrize("border", ["zero", "unshifted"])
def test_shifts_far_past_the_image(device, border):
    problem = rc.ShiftProblem(8, 4, 2, (3, 4), (2**31 - 1, 0, -3, 1), (0, 1 - 2**31, 1, 0), border)
    check(problem, device, "portable_shift", kinds=["integers"])


@pytest.mark.parametrize(("family", "dtype"), [*zip(CONV_FAMILIES, ("fp16", "int8", "fp32"), strict=True)])
def test_expressions_on_input_weights_and_output(compiling_device, family, dtype):
    """The input's expression is not zero at zero, so it would show in the padding."""
    ops = {"input_op": "v * v + 1", "weight_op": "v > 0 ? v : -1", "output_op": "fmaxf(v, -20.f) * 2"}
    problem = rc.ConvProblem(1, 16, 8, (5, 6), (3, 3), pad_left=1, dtype=dtype, layout="nhwc", bias=True, **ops)
    config = family_named(family).candidates(problem, compiling_device.info)[0].config
    check(problem, compiling_device, family, config, kinds=["integers"])


@pytest.mark.parametrize(
    "expression", ["v); return (0", "v }", "v // note", "v\n#define f 1", "(v", "v) + (1", "v /* c */"]
)
def test_an_expression_cannot_leave_its_parentheses(compiling_device, expression):
    with pytest.raises(rc.ProblemError, match="input_op"):
        rc.plan(rc.ConvProblem(1, 1, 1, (4,), (1,), input_op=expression), compiling_device)


def test_a_wrong_expression_gets_the_compilers_message(compiling_device):
    with pytest.raises(rc.CompileError, match="no_such_function"):
        rc.plan(rc.ConvProblem(1, 1, 1, (4,), (1,), output_op="no_such_function(v)"), compiling_device)


SPECIALIZED = rc.ConvProblem(2, 16, 40, (9, 10), (3, 2), pad_left=1, layout="nhwc", bias=True, activation="relu")


@pytest.mark.parametrize(
    ("family", "problem"),
    [
        *((family, SPECIALIZED) for family in CONV_FAMILIES),
        ("portable_gemm", rc.GemmProblem(72, 40, 24, trans_a=True)),
        ("portable_shift", rc.ShiftProblem(8, 3, 8, (3, 4), (1, 0, -1), (0, 1, 1))),
    ],
)
def test_sizes_compiled_in(compiling_device, family, problem):
    info = compiling_device.info
    offered = family_named(family).candidates(problem, info)
    fixed = next(candidate for candidate in offered if candidate.config["specialize"])
    check(problem, compiling_device, family, fixed.config, kinds=["integers"])
    general = next(candidate for candidate in offered if candidate.config == {**fixed.config, "specialize": 0})
    if not sources.is_amd(fixed.sources[0]):
        assert len(sources.compile_ptx(fixed.sources[0])) < 0.7 * len(sources.compile_ptx(general.sources[0]))


@pytest.mark.parametrize("tile", tiles.TILES, ids=str)
def test_every_tile(compiling_device, tile):
    problem = with_pattern(Pattern.ACROSS, "fp16")
    for variant in (problem, dataclasses.replace(problem, c=24, layout="nhwc", filter_layout=None)):
        check(variant, compiling_device, "portable_igemm", {"tile": str(tile)}, kinds=["integers"])
