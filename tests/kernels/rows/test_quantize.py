"""quantize and dequantize against plain NumPy: every format, rule and layout, on any axis and view."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.marks import large_on_opencl
from support.quantization import NAMES, assert_quantized, elements_of, on_gpu_plans, reference, sample
from support.schedules import Guarded, placed

import lanewise as lw
from lanewise.ops.formats import SCALE_LAYOUTS
from lanewise.targets.interpreter import counting

PLANNERS = ["interpreter", "cpu", "interpreter:portable"]  # the H100's plans, a CPU's, and any OpenCL device's


def launches(call):
    before = lw.stats().launches
    return call(), lw.stats().launches - before


def check(x, format, **options):
    q = lw.quantize(x, format, **options)
    np.testing.assert_array_equal(lw.dequantize(q), assert_quantized(q, x), strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_every_format_is_its_recipe_in_one_launch_or_two_with_a_tensor_scale(device, name):
    x = sample((130, 328))
    q, count = launches(lambda: lw.quantize(x, name))
    assert_quantized(q, x)
    assert count == (2 if name in ("fp8_tensor", "nvfp4") else 1)


@pytest.mark.parametrize("where", PLANNERS[:2])
@pytest.mark.parametrize("element", ["f8_e4m3", "f8_e5m2"])
@pytest.mark.parametrize("rule", ["divide", "reciprocal", "multiplier", "power_of_two"])
def test_fp8_rules_on_zeros_tiny_and_huge_values_infinity_and_nan(where, element, rule):
    x = sample((64, 256), "float32")
    x[0], x[1], x[2], x[3, 5], x[4, 200], x[5, :128] = 0, x[1] * 1e-38, x[2] * 1e33, np.inf, np.nan, 448
    with lw.use(where):
        q = lw.quantize(x, lw.Format("fp8_1x128", element=element, min_amax=1e-4), rule=rule)
    assert np.isposinf(q.scales[3, 0]) and np.isnan(q.scales[4, 1]) and not q.data[0].astype(np.float32).any()
    assert_quantized(q, x, min_amax=1e-4)


@st.composite
def formats(draw, rank):
    name = draw(st.sampled_from(NAMES if rank > 1 else [name for name in NAMES if name != "fp8_128x128"]))
    options = {"axis": draw(st.integers(-rank, rank - 1)), "data_layout": draw(st.sampled_from(SCALE_LAYOUTS[:2]))}
    if name != "fp8_tensor" and draw(st.integers(0, 3)) == 0:
        options["group"] = draw(st.sampled_from([2, 8, 64, 256, "row", *[(16, 16), (256, 4)] * (rank > 1)]))
    if name.startswith("mx"):
        options["rule"] = draw(st.sampled_from(["floor", "rceil", "ceil", "even"]))
    layouts = [*SCALE_LAYOUTS[:3]] + ["cublas"] * (name != "fp8_tensor")
    layouts += ["packed_e8m0"] * (name not in ("nvfp4", "fp8_tensor")) + ["swizzled_128x4"] * (name in NAMES[-3:])
    return lw.Format(name, scale_layout=draw(st.sampled_from(layouts)), **options)


@st.composite
def arrays(draw):
    """Offset, stepped, reversed and permuted views."""
    extents = st.sampled_from([1, 2, 3, 7, 16, 33, 64, 130, 256, 300, 1030, 4100])
    shape = draw(st.lists(extents, min_size=1, max_size=4).filter(lambda shape: np.prod(shape) < 100_000))
    dtype = np.dtype(draw(st.sampled_from(["bfloat16", "float16", "float32", "float64"])))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    whole = sample([extent * abs(step) for extent, step in zip(shape, steps)], dtype)
    whole = placed(np.nan_to_num(whole), dtype.itemsize * draw(st.sampled_from([0, 0, 1, 3])))
    return whole[tuple(slice(None, None, step) for step in steps)].transpose(draw(st.permutations(range(len(shape)))))


@given(arrays(), st.data(), st.sampled_from(PLANNERS))
def test_any_format_on_any_view(x, data, where):
    with lw.use(where):
        check(x, data.draw(formats(x.ndim)))


@pytest.mark.large
@given(x=arrays(), data=st.data())
def test_any_format_on_any_view_on_every_device(device, x, data):
    check(x, data.draw(formats(x.ndim)))


@given(arrays(), st.data(), st.sampled_from(PLANNERS))
def test_any_two_formats_at_once(x, data, where):
    with lw.use(where):
        for q in lw.quantize(x, (data.draw(formats(x.ndim)), data.draw(formats(x.ndim)))):
            assert_quantized(q, x)


@pytest.mark.parametrize("name", ["fp8_1x128", "mxfp8"])
@large_on_opencl
def test_row_wise_and_column_wise_copies_come_from_one_launch(device, name):
    x = sample((256, 160))
    copies, count = launches(lambda: lw.quantize(x, (name, lw.Format(name, axis=0))))
    assert count == 1 and [q.format.axis for q in copies] == [-1, 0]
    for q in copies:
        assert_quantized(q, x)


@pytest.mark.parametrize(("name", "layout"), [("fp8_1x128", "row_major"), ("fp8_row", "col_major")])
@large_on_opencl
def test_both_ways_with_odd_extents_keep_to_their_own_bytes(device, name, layout):
    x, formats = sample((131, 259)), (name, lw.Format(name, axis=0, data_layout=layout))
    guarded = [Guarded(x.size, "float8_e4m3fn", misalignment) for misalignment in (3, 0)]
    data = [each.array.reshape(x.shape, order=order) for each, order in zip(guarded, "CF" if "col" in layout else "CC")]
    scales = [np.empty(reference(x, lw.Format(format))[1].shape, np.float32) for format in formats]
    for q, each in zip(lw.quantize(x, formats, out=tuple(map(lw.Quantized, data, scales, formats))), guarded):
        assert_quantized(q, x)
        each.checked()


@pytest.mark.parametrize(
    ("name", "shape", "layout"),
    [
        ("mxfp4", (35, 1027), "ab"),
        ("int4_g128", (3, 513), "ab"),
        ("mxfp4", (259, 9), "ba"),
        ("mxfp4", (1055, 1031), "ab"),  # large batches have tiles of their own
        ("int4_g128", (265, 4111), "ab"),
    ],
)
@on_gpu_plans
def test_4_bit_rows_of_odd_length_share_bytes_and_end_in_a_zero(device, name, shape, layout):
    x, format = sample(shape), lw.Format(name, axis=layout.index("b"))
    data, scales = Guarded((x.size + 1) // 2, np.uint8, 3), lw.quantize(x, format).scales
    out = lw.Quantized(lw.Tensor(data.array, shape, layout, format.element), scales, format)
    assert_quantized(lw.quantize(x, format, out=out), x)
    assert data.checked()[-1] >> 4 == 0


@pytest.mark.parametrize(
    ("shape", "format"), [((2, 2_000_001), "mxfp4"), ((8, 1_000_001), lw.Format(element="s4", group="row"))]
)
def test_few_or_very_long_rows_of_odd_length_get_tiles_of_one_row(shape, format):
    with lw.use("interpreter"):
        assert "in tiles of 1 x" in str(lw.plan(lw.quantize, np.empty(shape, "bfloat16"), format))


def test_4_bit_rows_of_odd_length_are_written_once():
    x = sample((16, 1027))
    with lw.use("interpreter"), counting() as traffic:
        lw.quantize(x, "mxfp4")
    assert traffic.bytes_written < 0.7 * x.size


@pytest.mark.parametrize(("shape", "axis"), [((1030, 160), 0), ((2, 520, 32), 1)])
@on_gpu_plans
def test_whole_columns_pass_on_nan_and_infinity(device, shape, axis):
    x = sample(shape)
    x.flat[0], x.flat[-1] = np.inf, -np.nan
    q, count = launches(lambda: lw.quantize(x, "fp8_row", axis=axis))
    assert_quantized(q, x)
    assert count == 2  # the first clears the magnitudes that the second collects


@pytest.mark.parametrize(
    ("where", "expected"),
    [("interpreter", 1), ("interpreter:a100", 2), pytest.param("cuda", None, marks=pytest.mark.gpu)],
)
def test_long_rows_pass_on_nan_and_infinity_in_a_cluster_and_by_atomics(where, expected):
    x = sample((2, 70_001))
    x.flat[0], x.flat[-1] = np.inf, -np.nan
    with lw.use(where):
        q, count = launches(lambda: lw.quantize(x, "fp8_row"))
    assert_quantized(q, x)
    assert count == expected if expected else count <= 2


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "axis"), [((5001, 3008), 0), ((70, 200_001), 1), ((9, 1_200_001), 1)])
def test_more_tiles_of_whole_columns_and_rows_than_a_gpu_holds_at_once(shape, axis):
    x = sample(shape)
    with lw.use("cuda"):
        assert_quantized(lw.quantize(x, "int8_row", axis=axis, scale_layout="tma"), x)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["row_major", "col_major"])
def test_both_ways_of_an_odd_matrix_that_is_large_enough_for_wide_tiles(layout):
    x = sample((4201, 4203))
    with lw.use("cuda"):
        for q in lw.quantize(x, ("fp8_1x128", lw.Format("fp8_1x128", axis=0, data_layout=layout))):
            assert_quantized(q, x)


@pytest.mark.parametrize("size", [1e-38, 1e-31, 1e-3, 1e34])
@large_on_opencl
def test_nvfp4_divides_exactly_at_the_ends_of_the_range(device, size):
    x = sample((64, 256), "float32") * np.float32(size)
    assert_quantized(lw.quantize(x, "nvfp4"), x)


def test_many_column_wise_copies_fit_the_least_shared_memory():
    x = sample((130, 64))
    with lw.use("interpreter:portable"):
        for q in lw.quantize(x, tuple(lw.Format("int8_row", axis=0, group=group) for group in (16, 32, 64, 128))):
            assert_quantized(q, x)


@pytest.mark.parametrize("where", PLANNERS[:2])
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 40_001), 1), ((1, 70_001), 1), ((1, 140_000), 1), ((600, 40), 0), ((1100, 9), 0)]
)
def test_rows_too_long_to_hold(where, shape, axis):
    with lw.use(where):
        check(sample(shape), "int8_row", axis=axis)


@pytest.mark.parametrize(
    ("name", "layout", "shape", "strides"),
    [
        ("fp8_1x128", "row_major", (6, 5), (5, 1)),
        ("fp8_1x128", "col_major", (6, 5), (1, 6)),
        ("fp8_1x128", "tma", (6, 5), (1, 8)),
        ("fp8_1x128", "cublas", (6, 8), (8, 1)),
        ("fp8_1x128", "packed_e8m0", (6, 2), (1, 8)),
        ("mxfp8", "swizzled_128x4", (128 * 20,), (1,)),
    ],
)
@large_on_opencl
def test_scales_have_the_consumers_strides_and_zeros_for_padding(device, name, layout, shape, strides):
    x = sample((6, 600))
    q = lw.quantize(x, name, scale_layout=layout)
    assert q.scales.shape == shape and q.scales.strides == tuple(stride * q.scales.itemsize for stride in strides)
    storage = np.lib.stride_tricks.as_strided(q.scales, (max(np.multiply(shape, strides)),), (q.scales.itemsize,))
    storage.view(np.uint8)[:] = 0x7F
    assert launches(lambda: lw.quantize(x, name, out=q)) == (q, 1)
    assert_quantized(q, x)
    assert np.count_nonzero(storage.view(np.uint8)) == np.count_nonzero(q.scales.copy().view(np.uint8))


@large_on_opencl
def test_all_swizzled_scale_bytes_of_one_short_row_are_written_and_no_others(device):
    x, data, scales = sample((1, 80)), Guarded((1, 40), np.uint8, 1), Guarded(1024, np.uint8, 3)
    out = lw.Quantized(data.array, scales.array, "nvfp4", np.zeros((), np.float32))
    assert lw.quantize(x, "nvfp4", scale_layout="swizzled_128x4", out=out) is out
    assert np.count_nonzero(scales.checked()) == 5
    packed = lw.Tensor(data.checked(), (1, 80), "ab", "f4_e2m1")
    expected = assert_quantized(lw.Quantized(packed, out.scales, out.format, out.tensor_scale), x)
    np.testing.assert_array_equal(lw.dequantize(out), expected)


def test_ragged_misaligned_and_strided_outputs_keep_to_their_own_bytes(device):
    x, data, scales = sample((5, 203)), Guarded((5, 210), "float8_e4m3fn", 5), Guarded((5, 4), np.float32, 4)
    before = data.array.view(np.uint8)[:, 203:].copy(), scales.array.view(np.uint32)[:, 1::2].copy()
    assert_quantized(
        lw.quantize(x, "fp8_1x128", out=lw.Quantized(data.array[:, :203], scales.array[:, ::2], "fp8_1x128")), x
    )
    assert np.array_equal(data.checked().view(np.uint8)[:, 203:], before[0])
    assert np.array_equal(scales.checked().view(np.uint32)[:, 1::2], before[1])


@pytest.mark.parametrize("name", NAMES)
def test_zeros_have_a_finite_scale_and_decode_to_zeros(name):
    with lw.use("interpreter"):
        q = lw.quantize(np.zeros((2, 128), np.float32), name)
        assert np.isfinite(q.scales.astype(np.float32)).all()
        assert not elements_of(q.data).any() and not lw.dequantize(q).any()


def test_arrays_without_elements_or_axes():
    assert lw.quantize(np.zeros((0, 256), np.float32), "fp8_1x128").scales.shape == (0, 2)
    assert lw.quantize(np.zeros((3, 0), np.float32), "fp8_row").scales.tolist() == [[np.float32(1e-10) / 448]] * 3
    empty = lw.quantize(np.zeros((0, 32), np.float32), "nvfp4", scale_layout="swizzled_128x4")
    assert empty.tensor_scale > 0 and lw.dequantize(empty).shape == (0, 32)
    assert lw.dequantize(lw.quantize(np.array(-3.5, np.float32), "fp8_tensor")) == -3.5


@pytest.mark.parametrize("name", ["fp8_tensor", "nvfp4"])
@pytest.mark.parametrize(("length", "expected"), [(300, 1), (140_000, 2)])
def test_vectors_of_any_length(name, length, expected):
    x = sample((length,))
    with lw.use("interpreter"):
        q, count = launches(lambda: lw.quantize(x, name))
    assert_quantized(q, x)
    assert count == expected


@pytest.mark.parametrize("where", ["cpu", "interpreter"])
def test_tiled_scales_of_rank_3_dequantise_to_nibbles_in_odd_rows(where):
    x = np.random.default_rng(0).integers(-7, 8, (2, 3, 33), np.int8) // np.int8([[1], [2], [4]])
    with lw.use(where):
        q = lw.quantize(x, "mxfp8", scale_layout="swizzled_128x4")
        assert np.array_equal(lw.reorder(lw.dequantize(q, "s4"), dtype="s8"), x)


def test_blocked_and_integer_inputs():
    x = np.random.default_rng(0).integers(-8, 8, (20, 70), np.int8)
    with lw.use("interpreter"):
        for source in (x, lw.reorder(x, "AB16a4b", dtype="f16"), lw.reorder(x, dtype="s4")):
            assert_quantized(lw.quantize(source, "mxfp8"), x)


def test_a_plan_takes_new_arrays_and_a_new_batch_size_needs_no_compile():
    x, other = sample((40, 256)), sample((40, 256), seed=1)
    out = lw.quantize(x, "mxfp4", scale_layout="swizzled_128x4")
    plan = lw.plan(lw.quantize, x, out.format, out=out)
    for each in (other, x):
        assert_quantized(plan(each, out=out), each)
    compiles = lw.stats().compiles + lw.stats().disk_hits
    for rows in (2, 128, 777):
        lw.quantize(sample((rows, 256)), out.format)
    assert lw.stats().compiles + lw.stats().disk_hits == compiles
    assert_quantized(pickle.loads(pickle.dumps(lw.quantize(x, "fp8_row", scale_layout="tma"))), x)


X = np.ones((4, 128), np.float32)
DATA, SCALES = np.zeros((4, 128), "float8_e4m3fn"), np.ones((4, 1), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lw.quantize(X, "fp7"), "give one of: fp8_tensor"),
        (lambda: lw.quantize(X, None), "a name or an lw.Format"),
        (lambda: lw.quantize(X, ()), "1 to 16 formats"),
        (lambda: lw.quantize(X, "mxfp8", rule="divide"), "floor rceil ceil even"),
        (lambda: lw.quantize(X, "mxfp8", axis=2), "out of range"),
        (lambda: lw.quantize(X, "fp8_row", scale_layout="swizzled_128x4"), "cannot hold f32"),
        (lambda: lw.quantize(X, "fp8_row", scale_layout="packed_e8m0", rule="divide"), "power_of_two"),
        (lambda: lw.quantize(X[0], "fp8_128x128"), "need two axes"),
        (lambda: lw.quantize(X.astype(np.complex64), "fp8_row"), "complex"),
        (lambda: lw.quantize(X, "fp8_row", out=DATA), "must be an lw.Quantized"),
        (lambda: lw.quantize(X, "fp8_row", out=lw.Quantized(DATA, SCALES, "mxfp8")), "the call asks for"),
        (lambda: lw.quantize(X, "fp8_row", out=lw.Quantized(DATA[:2], SCALES, "fp8_row")), "out.data has"),
        (lambda: lw.quantize(X, "fp8_row", out=lw.Quantized(DATA, X[:, :1], "fp8_row")), "overlaps"),
        (lambda: lw.dequantize(lw.Quantized(DATA, SCALES[:3], "fp8_row")), r"q.scales has shape \(3, 1\)"),
        (lambda: lw.dequantize(lw.Quantized(DATA, SCALES, "mxfp8")), "stored as e8m0"),
        (lambda: lw.dequantize(lw.Quantized(DATA, SCALES, "nvfp4")), "needs a tensor_scale"),
        (lambda: lw.quantize(X, "fp8_row", saturate=False), "always saturate"),
        (lambda: lw.dequantize(lw.Quantized(DATA, SCALES, "fp8_row"), "float32", out=X.astype("f2")), "has type f16"),
        (lambda: lw.dequantize(X), "must be an lw.Quantized"),
        (lambda: lw.Format(element="s8", group=48), "power of two"),
        (lambda: lw.Format(element="f16", group=32), "element cannot be f16"),
        (lambda: lw.Format("fp8_row", min_amax=0), "min_amax is 0"),
    ],
)
def test_bad_calls_say_what_is_wrong(call, message):
    with pytest.raises(lw.LanewiseError, match=message):
        call()


def test_out_keeps_its_format_until_it_is_written():
    x = sample((4, 128))
    out = lw.quantize(x, "fp8_row")
    before = lw.dequantize(out)
    with pytest.raises(lw.ShapeError):
        lw.quantize(x, "fp8_row", axis=0, out=out)
    with pytest.raises(lw.ShapeError):
        lw.fuse(lambda x: -x)(x, quantize=lw.Format("fp8_row", axis=0), out=out)
    plan = lw.plan(lw.quantize, x, "fp8_row", rule="reciprocal", out=out)
    lw.warmup(lw.quantize, x, "fp8_row", rule="reciprocal", out=out)
    assert out.format == lw.Format("fp8_row")
    np.testing.assert_array_equal(lw.dequantize(out), before)
    for _ in range(3):
        assert plan() is out and out.format.rule == "reciprocal"


def test_a_call_that_keeps_coming_relabels_each_out():
    x = sample((4, 128))
    data, scales = np.zeros((4, 128), "float8_e4m3fn"), np.zeros((4, 4), "float8_e8m0fnu")
    plan = lw.plan(lw.quantize, x, "mxfp8", rule="rceil")
    for call in (lambda out: lw.quantize(x, "mxfp8", rule="rceil", out=out), lambda out: plan(x, out=out)):
        for _ in range(20):
            assert_quantized(out := call(lw.Quantized(data, scales, "mxfp8")), x)
            assert out.format.rule == "rceil"


@pytest.mark.parametrize("other", ["int8_row", lw.Format("fp8_row", rule="reciprocal")])
def test_one_format_for_several_results_must_suit_each_out(other):
    x = sample((4, 128))
    with pytest.raises(lw.ArgumentError, match="the call asks for"):
        lw.fuse(lambda x: (x, -x))(x, quantize="fp8_row", out=(lw.quantize(x, "fp8_row"), lw.quantize(x, other)))


@pytest.mark.parametrize("name", ["axis", "group", "scale_layout", "data_layout", "element", "scale_type", "rule"])
def test_a_format_cannot_be_changed_under_the_calls_that_share_it(name):
    format = lw.Format("mxfp8")
    with pytest.raises(AttributeError):
        setattr(format, name, getattr(format, name))
