import dataclasses
import json
import math
from fractions import Fraction
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawconv as rc
from rawconv.verify import numbers
from rawconv.verify.compare import scan

ML_FLOATS = [name for name in dir(ml_dtypes) if name.startswith(("float", "bfloat")) and name[-1:].isalnum()]
FLOATS = ["float16", "float32", "float64", "longdouble", *(getattr(ml_dtypes, name) for name in ML_FLOATS)]
INTEGERS = ["bool", "int8", "uint8", "int32", "int64", "uint64", ml_dtypes.int4, ml_dtypes.uint2]


def normal(*shape, dtype="float32"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def modelled(exact, bound, rms=None, dtype="float32", **more):
    return SimpleNamespace(values=exact.astype(dtype), exact=exact, bound=bound, rms=rms, **more)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, "complex64"], ids=str)
def test_every_type_finds_one_wrong_element(dtype):
    expected = np.ones((3, 5)).astype(dtype)
    assert rc.compare(expected.copy(), expected)
    actual = expected.copy()
    actual[2, 1] = 0 if numbers.family(expected.dtype) == "integer" else 2
    report = rc.compare(actual, expected)
    assert not report
    assert (report.count, report.total, report.worst[0].index, report.max_error) == (1, 15, (2, 1), 1)
    assert rc.compare(actual, expected, atol=1)
    assert not rc.compare(actual, expected, atol=0.5)
    json.dumps(report.to_json(), allow_nan=False)


@pytest.mark.parametrize("dtype", [dtype for dtype in FLOATS if np.dtype(dtype).itemsize <= 2], ids=str)
def test_ulps_count_the_representable_values_between(dtype):
    dtype = np.dtype(dtype)
    with np.errstate(invalid="ignore"):
        every = np.arange(1 << numbers.float_info(dtype).bits, dtype=f"u{dtype.itemsize}").view(dtype).astype("f8")
    ladder = np.unique(every[np.isfinite(every)]).astype(dtype)
    assert rc.compare(ladder[3:], ladder[:-3], ulps=3)
    assert rc.compare(ladder[3:], ladder[:-3], ulps=2).count == len(ladder) - 3


@pytest.mark.parametrize("dtype", ["float32", "float64", "longdouble"])
def test_ulps_of_wide_types(dtype):
    expected = np.array([1.5, -3, 1e-30], dtype)
    actual = np.nextafter(np.nextafter(expected, 9), 9)
    assert rc.compare(actual, expected, ulps=2)
    assert rc.compare(actual, expected, ulps=1).count == 3
    assert not rc.compare(-expected, expected, ulps=1000)


@pytest.mark.parametrize(("first", "second"), [("int64", "int64"), ("uint64", "uint64"), ("int64", "uint64")])
def test_wide_integers_are_not_rounded(first, second):
    assert not rc.compare(np.array([2**62 + 1], first), np.array([2**62], second))
    assert rc.compare(np.array([2**62 + 1], first), np.array([2**62], second), ulps=1)


def test_wide_integers_are_not_rounded_to_meet_floats():
    assert not rc.compare(np.array([2**53 + 1]), np.array([2.0**53]))


def test_integers_do_not_wrap():
    assert rc.compare(np.array([127], "int8"), np.array([-128], "int8"), atol=1).max_error == 255
    assert not rc.compare(np.array([0], "uint8"), np.array([255], "uint8"), ulps=1)


@pytest.mark.parametrize("options", [{}, {"ulps": 2**40}, {"atol": 1e300}, {"rtol": 1e300}])
@pytest.mark.parametrize(
    ("got", "wanted"), [(np.nan, 1), (1, np.nan), (np.inf, 65504), (1, np.inf), (np.inf, -np.inf), (np.nan, np.inf)]
)
def test_no_tolerance_excuses_nan_or_infinity(got, wanted, options):
    assert not rc.compare(np.array([1, got], "f2"), np.array([1, wanted], "f2"), **options)


def test_expected_specials_and_signed_zeros_pass():
    assert rc.compare(np.array([np.nan, np.inf, -0.0, 1], "f4"), np.array([-np.nan, np.inf, 0.0, 1], "f4"))


def test_shapes_never_broadcast():
    assert rc.compare(np.ones(4), np.ones((1, 4))).kinds == ("shape",)
    assert not rc.compare(np.ones(4), 1.0)
    assert "transposed" in rc.compare(np.ones((2, 3)), np.ones((3, 2))).kinds


def test_scalars_lists_byte_orders_and_structs():
    assert rc.compare(1.5, 1.5)
    assert rc.compare(2.5, 1.5).worst[0].index == ()
    assert rc.compare([1, 2], np.array([1, 2], ">i4"))
    record = np.dtype([("tag", "u1"), ("xy", "f4", 2)], align=True)
    expected, actual = np.zeros(3, record), np.full(3 * record.itemsize, 7, "u1").view(record)
    actual["tag"], actual["xy"] = 0, 0
    assert rc.compare(actual, expected)
    actual["xy"][1, 1] = 1
    assert rc.compare(actual, expected).worst[0].index == (1,)


@pytest.mark.parametrize(
    "options", [{"atol": -1}, {"rtol": math.nan}, {"ulps": "2"}, {"atol": math.inf}, {"axes": "nc"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(rc.ArgumentError):
        rc.compare(np.ones(2), np.ones(2), **options)


@given(st.lists(st.tuples(st.floats(width=16), st.floats(width=16)), min_size=1, max_size=20), st.integers(0, 8))
def test_tolerance_agrees_with_exact_arithmetic(pairs, eighths):
    def is_right(got, wanted):
        if not (math.isfinite(got) and math.isfinite(wanted)):
            return got == wanted or (math.isnan(got) and math.isnan(wanted))
        return abs(Fraction(got) - Fraction(wanted)) <= Fraction(eighths, 8) * abs(Fraction(wanted))

    actual, expected = np.array(pairs, "f4").T
    assert rc.compare(actual, expected, rtol=eighths / 8).count == sum(not is_right(*pair) for pair in pairs)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(1, 50))
def test_blocks_cover_an_array_once_in_order(shape, limit):
    array = np.arange(math.prod(shape)).reshape(shape)
    runs = [(start, array[block].ravel()) for start, block in numbers.blocks(array.shape, limit)]
    assert all(run[0] == start and len(run) <= limit for start, run in runs)
    assert np.array_equal(np.concatenate([run for _, run in runs]), array.ravel())


def test_worst_elements_come_from_every_block_of_a_strided_array():
    expected = np.ones((3, scan.BLOCK_ELEMENTS + 5), "f2").T
    actual = expected.copy()
    actual[0, 0], actual[-1, 2], actual[70000, 1] = 2, 9, 4
    assert [element.index for element in rc.compare(actual, expected).worst] == [
        (len(actual) - 1, 2),
        (70000, 1),
        (0, 0),
    ]


def damage_last_tile(y):
    y[:, :, :, 16:] += normal(2, 6, 12, 4)


def damage_border(y):
    inner = y[:, :, 1:-1, 1:-1].copy()
    y += normal(*y.shape)[::-1]
    y[:, :, 1:-1, 1:-1] = inner


def damage_channel(y):
    y[:, 3] = normal(2, 12, 20)


def damage_tail(y):
    y.reshape(-1)[-300:] = 0


def damage_layout(y):
    y[...] = y.transpose(0, 2, 3, 1).copy().reshape(y.shape)


def damage_lanes(y):
    y[..., 1::4] = normal(2, 6, 12, 5)


@pytest.mark.parametrize(
    ("damage", "kinds", "words"),
    [
        (damage_last_tile, {"last-tile"}, "indices 16 to 19 of 20 along axis 3 (w)"),
        (damage_border, {"border"}, "1 deep along axis 2 (h) and axis 3 (w)"),
        (damage_channel, {"one-channel"}, "3 of 6"),
        (damage_tail, {"never-written", "last-tile"}, "the last 300 elements"),
        (damage_layout, {"transposed"}, "(0, 2, 3, 1)"),
        (damage_lanes, {"periodic"}, "modulo 4, is 1"),
        (lambda y: np.multiply(y, -0.5, out=y), {"constant-factor"}, "-0.5"),
        (lambda y: np.add(y, 3, out=y), {"constant-offset"}, "+3"),
        (lambda y: np.copyto(y, np.roll(y, 1, axis=2)), {"shifted"}, "+1 along axis 2"),
        (lambda y: y.fill(0), {"never-written"}, "hold 0.0"),
        (lambda y: y.view("u1").fill(255), {"nan", "never-written"}, "poison"),
    ],
)
def test_patterns_are_named(damage, kinds, words):
    expected = normal(2, 6, 12, 20)
    actual = expected.copy()
    damage(actual)
    report = rc.compare(actual, expected, atol=1e-5, axes="nchw")
    assert set(report.kinds) == kinds
    assert words in str(report)


@pytest.mark.parametrize("count", [1, 3, 30, 1000])
@pytest.mark.parametrize("seed", range(5))
def test_scattered_errors_are_given_no_pattern(count, seed):
    expected = normal(2, 6, 12, 20)
    actual = expected.copy()
    random = np.random.default_rng(seed + 1)
    actual.reshape(-1)[random.choice(actual.size, count, replace=False)] += random.standard_normal(count)
    report = rc.compare(actual, expected)
    assert (report.count, report.kinds) == (count, ())


def test_rms_model_catches_one_noisy_tile_inside_the_bound():
    exact = normal(64, 256, dtype="f8")
    noise = np.random.default_rng(1).standard_normal(exact.shape) * 1e-5
    expected = modelled(exact, bound=1e-2, rms=1e-5)
    assert rc.compare((exact + noise).astype("f4"), expected)
    noise[40] *= 10
    report = rc.compare((exact + noise).astype("f4"), expected)
    assert "rms" in report.kinds
    assert report.bound_ratio < 1 < 8 < report.rms_ratio
    assert set(np.nonzero(report.mask)[0]) == {40}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int8"])
@pytest.mark.parametrize("special", [0, 100, np.inf, np.nan])
def test_the_bound_is_applied_as_the_reference_states_it(dtype, special):
    a, b = (normal(40, 40) * 60).clip(-127, 127), (normal(40, 40).T * 60).clip(-127, 127)
    a[3, 4] = 0 if dtype == "int8" else special
    expected = rc.reference.gemm(a.astype(dtype), b.astype(dtype))
    assert rc.compare(expected.values, expected)
    nudges = np.random.default_rng(2).integers(0, 3, expected.shape) ** 10
    actual = (numbers.bits(expected.values) + nudges.astype(f"u{expected.dtype.itemsize}")).view(expected.dtype)
    report = rc.compare(actual, dataclasses.replace(expected, rms=None))
    assert np.array_equal(report.mask, ~expected.accepts(actual))


def test_a_sampled_reference_reports_positions_in_the_whole():
    whole = normal(40, 16, dtype="f8")
    indices = np.arange(0, whole.size, 3)
    expected = modelled(whole.ravel()[indices], bound=1e-6, indices=indices, shape=whole.shape, axes="nk")
    actual = whole.astype("f4")
    assert "214 elements sampled from 640" in str(rc.assert_close(actual, expected))
    actual[:, 5] = 7 + whole[:, 6]
    report = rc.compare(actual, expected)
    assert report.kinds == ("one-channel",)
    assert {element.index[1] for element in report.worst} == {5}


@pytest.mark.parametrize(
    ("expected", "options", "kind"),
    [
        (np.zeros(9), {}, "zero-reference"),
        (np.full(9, np.nan), {}, "nan-reference"),
        (np.zeros(0), {}, "empty"),
        (np.full(9, 1e-4), {"atol": 1e-3}, "loose-bound"),
        (modelled(np.ones(9), bound=0.9), {}, "loose-bound"),
    ],
)
def test_checks_with_no_force_are_flagged(expected, options, kind):
    with pytest.warns(UserWarning, match="inconclusive"):
        report = rc.assert_close(getattr(expected, "values", expected), expected, **options)
    assert report.inconclusive
    assert report.kinds == (kind,)


def test_assert_close_raises_with_the_report_and_saves_the_picture(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    expected = np.ones((2048, 300), "f2")
    actual = expected.copy()
    actual[1001, 17] = 3
    with pytest.raises(AssertionError, match=r"1 of 614,400 elements") as raised:
        rc.assert_close(actual, expected, picture=tmp_path / "errors.png")
    assert raised.value.report.count == 1
    pixels = image.imread(tmp_path / "errors.png")
    assert np.argwhere(pixels[..., 2] < 0.5).tolist() == [[500, 17]]


@pytest.mark.parametrize("shape", [(), (0,), (1,), (1000,), (3, 1, 4, 5)])
def test_any_shape_has_a_picture(shape, tmp_path):
    rc.compare(np.zeros(shape), np.ones(shape)).save_picture(tmp_path / "errors.png")
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_an_exact_comparison_of_two_types_says_so_and_shows_the_digits_that_differ():
    report = rc.compare(np.float32([0.1]), [0.1])
    assert report.kinds == ("mixed-types",)
    assert "got 0.10000000149011612, expected 0.1," in str(report)
    assert rc.compare(np.float32([0.1]), [0.1], ulps=0)


def test_a_reference_in_the_results_place_is_pointed_out():
    expected = rc.reference.gemm(np.full((2, 9), 0.1, "f"), np.full((9, 2), 0.3, "f"))
    nearly = np.nextafter(expected.values, np.float32(1))
    assert rc.compare(nearly, expected)
    assert "reference-first" in rc.compare(expected, nearly).kinds


@pytest.mark.parametrize("axes", [3, "nc"])
def test_axes_must_name_each_axis(axes):
    with pytest.raises(rc.ArgumentError, match="a name for each"):
        rc.compare([1], [2], axes=axes)
