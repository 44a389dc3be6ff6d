"""NumPy's datetime64 and timedelta64 are moved and sorted as NumPy does it, with NaT last."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lanewise as lw

NAT = np.iinfo(np.int64).min


def times(shape, dtype="M8[ns]"):
    random = np.random.default_rng(0)
    ticks = random.integers(-50, 50, shape) << random.integers(0, 57, shape)
    ticks.flat[::7], ticks.flat[1], ticks.flat[2] = NAT, NAT + 1, -(NAT + 1)
    return ticks.view(dtype)


def assert_same(found, expected):
    assert found.dtype == expected.dtype
    assert_array_equal(found.view("i8"), expected.view("i8"))


def descending_order(x):
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


@pytest.mark.parametrize("dtype", ["M8[D]", "m8[us]"])
def test_moves_keep_the_type_and_the_unit(dtype):
    x = times((5, 6), dtype)
    assert_same(lw.permute(x, (1, 0)), x.T)
    assert_same(lw.reorder(x.astype(x.dtype.newbyteorder()), out=np.empty_like(x)), x)
    assert_same(lw.concat([x, x[:, :2]], 1), np.concatenate([x, x[:, :2]], 1))
    assert_same(lw.stack([x, x[::-1]]), np.stack([x, x[::-1]]))
    assert_same(lw.split(x, [2, 4], 1)[1], x[:, 2:])


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *[("cpu", shape) for shape in [(9, 20), (2, 700), (200_000,)]],
        *[("interpreter", shape) for shape in [(9, 20), (2, 700)]],
        pytest.param("interpreter", (40_000,), marks=pytest.mark.slow),
        *[pytest.param("cuda", shape, marks=pytest.mark.gpu) for shape in [(99, 700), (3_000_000,)]],
    ],
)
def test_sorts_put_nat_last(name, shape):
    x = times(shape)
    order = descending_order(x)
    with lw.use(name):
        assert_same(lw.sort(x), np.sort(x))
        values, indices = lw.sort_with_indices(x, descending=True)
        assert_array_equal(indices, order)
        assert_same(values, np.take_along_axis(x, order, -1))
        assert_array_equal(lw.topk(x, 5)[1], order[..., :5])
        assert_same(lw.topk(x, 5, largest=False)[0], np.sort(x)[..., :5])


def test_sorts_across_rows_and_in_segments(device):
    x = times((40, 3), "m8[s]")
    assert_same(lw.sort(x, 0), np.sort(x, 0))
    assert_same(lw.sort(x[:, 0], offsets=[0, 9, 40]), np.concatenate([np.sort(x[:9, 0]), np.sort(x[9:, 0])]))


def test_dask_arrays_of_times():
    x = times((50,))
    lazy = pytest.importorskip("dask.array").from_array(x, 20)
    assert_same(lw.sort(lazy).compute(), np.sort(x))
    assert_same(lw.topk(lazy, 10)[0].compute(), np.sort(x)[::-1][:10])
    assert_same(lw.concat([lazy, x]).compute(), np.concatenate([x, x]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lw.concat([x, x.view("M8[s]")]),
        lambda x: lw.concat([x.view("i8"), x]),
        lambda x: lw.reorder(x, out=np.empty(4, "M8[s]")),
        lambda x: lw.reorder(x.view("i8"), out=np.empty_like(x)),
        lambda x: lw.sort(x, out=np.empty(4, "m8[ns]")),
        lambda x: lw.reorder(x, dtype="f64"),
        lambda x: lw.reorder(x, scale=2),
        lambda x: lw.binary("sub", x, x),
        lambda x: lw.quantize(x, "fp8_row"),
        lambda x: lw.sort_and_group(x),
    ],
)
def test_times_are_not_converted_or_computed_with(call):
    with pytest.raises(lw.DTypeError):
        call(times((4,)))
