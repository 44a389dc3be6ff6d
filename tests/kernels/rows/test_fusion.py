"""Row statistics, and quantisation fused with its producer."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.marks import large_on_opencl
from support.quantization import NAMES, assert_quantized, on_gpu_plans, sample

import lanewise as lw

m = lw.math


@lw.fuse
def swiglu(gate, up):
    return m.silu(gate) * up


@lw.fuse
def add_and_normalise(x, residual, weight, epsilon):
    total = x + residual
    return total, total * m.rsqrt(m.row_mean(total * total) + epsilon) * weight


@lw.fuse
def softmax(x):
    power = m.exp(x - m.row_max(x))
    return power / m.row_sum(power)


@lw.fuse
def centre(x, y):
    """Exact on small whole numbers, in whatever order they are added."""
    shifted = x * y - m.row_max(x)
    return shifted * 4 - m.row_sum(shifted)


@large_on_opencl
def test_swiglu_on_the_halves_of_one_array_is_one_launch(device):
    h = sample((9, 512))
    before = lw.stats().launches
    q = swiglu(h[:, :256], h[:, 256:], quantize="fp8_1x128")
    assert lw.stats().launches == before + 1
    assert_quantized(q, swiglu(h[:, :256], h[:, 256:], dtype="f32"))


@pytest.mark.parametrize("name", ["fp8_1x128", "fp8_row"])
@large_on_opencl
def test_residual_add_rmsnorm_and_quantisation_are_one_launch_in_place(device, name):
    x, residual, weight = sample((5, 1000)), sample((5, 1000), seed=1), sample((1000,), seed=2)
    total = x.astype(np.float32) + residual.astype(np.float32)
    expected = total / np.sqrt((total.astype(np.float64) ** 2).mean(-1, keepdims=True) + 0.5) * weight.astype(float)
    before = lw.stats().launches
    same, q = add_and_normalise(x, residual, weight, 0.5, quantize=(None, name), out=(residual, None))
    assert lw.stats().launches == before + 1 and same is residual
    np.testing.assert_array_equal(residual, total.astype("bfloat16"))
    np.testing.assert_allclose(lw.dequantize(q), expected, rtol=2**-4 * 1.001, atol=q.scales.max() * 2**-10)


def test_softmax_with_masked_entries_and_nan(device):
    x = sample((4, 3, 77), "float32") - 100
    x[0, 0, 5:], x[1, 1, 76] = -np.inf, np.nan
    powers = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True))
    np.testing.assert_allclose(softmax(x), powers / powers.sum(-1, keepdims=True), rtol=2e-5, atol=1e-30)


SHAPES = [(1,), (300,), (7, 3), (130, 40), (3, 5, 64), (9, 1030), (1, 9000)]


@settings(max_examples=settings().max_examples // 2)
@given(st.sampled_from(SHAPES), st.data(), st.sampled_from(["interpreter", "cpu", "interpreter:portable"]))
def test_dependent_statistics_on_any_view_into_any_format(shape, data, where):
    random = np.random.default_rng(0)
    x = random.integers(-3, 4, shape).astype(data.draw(st.sampled_from(["int8", "bfloat16", "float64"])))
    x = np.asarray(x, order=data.draw(st.sampled_from("CF")))
    y = random.integers(-2, 3, data.draw(st.sampled_from([shape, shape[-1:], (*shape[:-1], 1)]))).astype(np.float32)
    shifted = x.astype(np.float32) * y - x.astype(np.float32).max(-1, keepdims=True)
    expected = shifted * 4 - shifted.sum(-1, keepdims=True)
    name = data.draw(st.sampled_from([name for name in NAMES if name != "fp8_128x128" or len(shape) == 2]))
    format = lw.Format(name, axis=data.draw(st.integers(0, len(shape) - 1)))
    with lw.use(where):
        plain, q = centre(x, y, quantize=(None, format), layout=data.draw(st.sampled_from([None, "Ax8a"])))
        np.testing.assert_array_equal(lw.reorder(plain), expected)
    assert_quantized(q, expected)


@pytest.mark.parametrize("where", ["interpreter", "cpu"])
@pytest.mark.parametrize("length", [36_000, 140_000])
def test_dependent_statistics_of_rows_too_long_to_hold(where, length):
    x = np.random.default_rng(0).integers(-3, 4, (2, length)).astype(np.float32)
    with lw.use(where):
        np.testing.assert_array_equal(centre(x, 2), (x * 2 - 3) * 4 - (x * 2 - 3).sum(-1, keepdims=True))


@pytest.mark.parametrize(("shape", "axis"), [((133, 521), 1), ((9, 4099), 1), ((131, 160), 0)])
@on_gpu_plans
def test_statistics_of_odd_rows_with_shared_weights_in_place(device, shape, axis):
    random = np.random.default_rng(0)
    x, y = random.integers(-3, 4, shape).astype("float16"), random.integers(-2, 3, shape[1] + 1).astype("float16")[1:]
    shifted = x.astype(np.float32) * y - x.max(-1, keepdims=True)
    expected = shifted * 4 - shifted.sum(-1, keepdims=True)
    _, q = centre(x, y, quantize=(None, lw.Format("fp8_row", axis=axis)), out=(x, None))
    np.testing.assert_array_equal(x, expected.astype("float16"))
    assert_quantized(q, expected)


@pytest.mark.parametrize(
    ("length", "dtype", "format"),
    [
        (263, "bfloat16", lw.Format("fp8_1x128")),
        (768, "float16", lw.Format("fp8_tensor")),
        (1031, "bfloat16", lw.Format("mxfp4")),
        (1031, "float32", lw.Format(element="s8", group=256)),
        (590, "float64", lw.Format(element="s8", group=256)),  # three groups' magnitudes go through shared memory
        (1152, "bfloat16", lw.Format("nvfp4")),
        (1537, "float16", lw.Format("int4_g128")),
        (2304, "bfloat16", lw.Format("fp8_row")),
        (17001, "bfloat16", lw.Format("mxfp8")),
    ],
)
@on_gpu_plans
def test_statistics_of_rows_whose_threads_are_no_power_of_two(device, length, dtype, format):
    x = np.random.default_rng(0).integers(-3, 4, (19, length))
    x[:, -1] = np.arange(19)  # each row has its own maximum, in its last thread
    shifted = x * 2 - x.max(-1, keepdims=True)
    expected = (shifted * 4 - shifted.sum(-1, keepdims=True)).astype(np.float32)
    assert_quantized(centre(x.astype(dtype), 2, quantize=format), expected)


@large_on_opencl
def test_a_rows_result_does_not_depend_on_the_batch(device):
    x = sample((40, 77), "float32")
    np.testing.assert_array_equal(softmax(x)[-1:], softmax(x[-1:]))


@pytest.mark.parametrize("where", ["interpreter", "cpu"])
@pytest.mark.parametrize("cut", [np.s_[:, 1:], np.s_[:, ::3], np.s_[::-1, :8]])
def test_statistics_in_place_on_views(where, cut):
    whole = np.random.default_rng(0).integers(-3, 4, (5, 300)).astype(np.float32)
    expected, x = whole.copy(), whole[cut]
    shifted = x * 2 - x.max(-1, keepdims=True)
    expected[cut] = shifted * 4 - shifted.sum(-1, keepdims=True)
    with lw.use(where):
        centre(x, 2, out=x)
    np.testing.assert_array_equal(whole, expected)


def test_a_quantised_result_takes_no_dtype():
    with pytest.raises(lw.ArgumentError, match="from its format"):
        swiglu(np.ones(4), np.ones(4), quantize="fp8_row", dtype="f16")


@pytest.mark.gpu
@pytest.mark.large
def test_the_last_row_of_more_than_2_to_the_31_elements():
    torch = pytest.importorskip("torch")
    h = torch.empty(65536, 34816, dtype=torch.bfloat16, device="cuda").normal_()
    whole, last = (swiglu(*rows.chunk(2, -1), quantize="fp8_1x128") for rows in (h, h[-1:].clone()))
    assert torch.equal(whole.data[-1:].view(torch.uint8), last.data.view(torch.uint8))
    assert torch.equal(whole.scales[-1:], last.scales)
