"""Medians and quantiles are NumPy's, to the last bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices, valid_tuple_axes
from support.ordering import (
    METHODS,
    assert_equal,
    check_median,
    check_quantile,
    each_type,
    make_samples,
    on_every_device,
)
from support.sorting import DISTRIBUTIONS

import lanewise as lw


def long_length(device):
    """More than one thread block holds."""
    return 270_001 if device == "cpu" else 20_001


@on_every_device(pytest.mark.slow)
def test_short_long_and_sorted_rows(device):
    check_median(make_samples((15, 50), "float32"), 0)
    check_quantile(make_samples((3, 2048), "float32", nans=0.1), [0.0, 0.3, 1.0], 1, skips_nan=True)
    check_quantile(make_samples((2, long_length(device)), "float32", nans=1e-3), [0.0, 0.3, 1.0], 1, skips_nan=True)
    check_quantile(make_samples((3, 100), "float32"), np.linspace(0, 1, 101), 1)


@each_type("uint8", "datetime64[s]")
def test_every_type(quick_device, dtype):
    check_median(make_samples((4, 600), dtype), 1)
    check_quantile(make_samples((10, 9), dtype, nans=0.3), 0.5, 0, "higher", skips_nan=True)
    check_quantile(make_samples(long_length(quick_device), dtype, nans=1e-3), 0.3, skips_nan=True)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_at_every_kind_of_position(quick_device, method):
    """Rows of 1 to 16 numbers put these at whole positions, at halves and between."""
    x = np.where(np.tri(17, 16, -1, bool), np.random.default_rng(0).standard_normal((17, 16)), np.nan)
    check_quantile(x, [0.0, 0.1, 0.125, 0.25, 0.3, 0.5, 0.7, 0.75, 1.0], 1, method, skips_nan=True)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_ties_and_runs(quick_device, distribution):
    for length in (2, 600, long_length(quick_device) + 1):
        check_median(make_samples((2, length), "float32", distribution, nans=0), 1)


def test_quantiles_that_lie_close_together(quick_device):
    for length in (15, 600):
        check_quantile(np.random.default_rng(0).standard_normal(length), [0.03, 0.4, 0.39])


def test_the_middle_two_may_share_no_digit(quick_device):
    for length in (600, long_length(quick_device) + 1):
        assert lw.median(np.repeat(np.float32([-3, 8]), length // 2)) == 2.5


@settings(max_examples=12)
@given(st.data())
def test_any_axes_of_any_view(data):
    x = make_samples(data.draw(array_shapes(min_dims=0, max_dims=4, max_side=7)), "float32", "clustered")
    x = np.asarray(x[data.draw(basic_indices(x.shape, allow_newaxis=True))]).T
    axis, keepdims = data.draw(st.none() | valid_tuple_axes(x.ndim)), data.draw(st.booleans())
    q = data.draw(st.floats(0, 1) | st.lists(st.floats(0, 1), max_size=11))
    check_median(x, axis, keepdims)
    check_quantile(x, q, axis, keepdims=keepdims)


@pytest.mark.parametrize("q", [0.3, 1, [0.3], [0, 1], np.float64(0.3), np.float32(0.5), np.full((2, 3), 0.3)])
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_the_type_and_shape_follow_q_as_in_numpy(q, dtype):
    x = np.arange(15, dtype=dtype).reshape(3, 5)
    assert_equal(lw.quantile(x, q, 1), np.quantile(x, q, 1))


def test_integers_far_apart_do_not_wrap():
    assert lw.quantile(np.int8([-128, 127]), 0.5) == lw.median(np.int8([-128, 127])) == -0.5
    assert lw.median(np.int64([2**63 - 1, 2**63 - 1])) == 2.0**63


def test_an_empty_axis_gives_nan(device):
    assert np.isnan(lw.median(np.empty((3, 0), np.float32), 1)).tolist() == [True] * 3
    assert lw.quantile(np.empty((0, 3), np.float32), [0.1, 0.2], 1).shape == (2, 0)


def test_the_result_may_be_converted():
    x = np.uint8([[1, 2], [3, 8]])
    assert_equal(lw.median(x, 1, dtype="f32"), np.float32([1.5, 5.5]))
    assert lw.median(x, 1, out=np.empty(2, np.uint8)).tolist() == [2, 6]
    assert_equal(lw.quantile(x, 0.5, 1, method="lower", dtype="f16"), np.float16([1, 3]))
    assert "temporary" not in str(lw.plan(lw.median, x, 0, dtype="u8"))


def test_a_long_row_is_not_sorted(quick_device):
    plan = str(lw.plan(lw.quantile, np.zeros(1 << 22, np.float32), [0.25, 0.5, 0.75]))
    assert "temporary" not in plan and int(plan.rpartition("scratch: ")[2]) < 1 << 17


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        *[(lambda x, q=q: lw.quantile(x, q), lw.ArgumentError, "from 0 to 1") for q in (50, -0.1, np.nan, [0, 1.1])],
        *[(lambda x, q=q: lw.quantile(x, q), lw.DTypeError, "from 0 to 1") for q in ("0.5", None, 1j, [0.5, None])],
        (lambda x: lw.quantile(x, [[0.5], []]), lw.ArrayError, "from 0 to 1"),
        (lambda x: lw.quantile(x, 0.5, method="mean"), lw.ArgumentError, "give one of: linear"),
        (lambda x: lw.quantile(x[:0], 0.5, method="lower"), lw.ShapeError, "empty axis"),
        (lambda x: lw.median(x, (0, 0)), lw.ShapeError, "twice"),
        (lambda x: lw.median(x * 1j), lw.DTypeError, "complex"),
        (lambda x: lw.median(lw.at(x, [0])), lw.ArrayError, "lw.take"),
    ],
)
def test_a_mistake_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(np.arange(4))


def test_a_plain_device_has_room_for_the_arguments_and_needs_no_shuffles():
    with lw.use("interpreter:portable"):
        check_quantile(make_samples((5, 300), "float32"), [0.2, 0.9], 1)
        check_quantile(make_samples((1, 4100), "uint16"), [0.2, 0.9], 1)
