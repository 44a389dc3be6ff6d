"""Statistics along any axes, as results and spread back, against NumPy."""

from functools import cache, partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.marks import large_on_opencl
from support.schedules import Guarded

import lanewise as lw

KINDS = ("sum", "mean", "max", "min")
NUMPY = SimpleNamespace(
    **{name: partial(getattr(np, name), keepdims=True) for name in (*KINDS, "argmax")}, sqrt=np.sqrt
)


def norm_backward(m, x, dy, w):
    centred = x - m.mean(x, -1)
    rstd = 1 / m.sqrt(m.mean(centred * centred, -1) + 1)
    h, g = centred * rstd, dy * w
    return (g - m.mean(g, -1) - h * m.mean(h * g, -1)) * rstd, m.sum(dy * h, (0, 1)), m.sum(dy, (0, 1))


def batch_norm(m, x, dy, w):
    mean = m.mean(x, (0, 2))
    variance = m.mean((x - mean) ** 2, (0, 2))
    return (x - mean) / m.sqrt(variance + 1) * w, mean, variance


# Of two arrays of rank 3, and one that lies along the last axis.
FORMULAS = {
    "norm backward": norm_backward,
    "batch norm": batch_norm,
    "map and column sums": lambda m, x, dy, w: (dy * (x + w), m.sum(dy * (x + w), (0, 1))),
    "map and total": lambda m, x, dy, w: (x * 2, m.sum(x * x, None)),
    "columns and total": lambda m, x, dy, w: (x - m.max(x, -1), m.min(dy * w, (0, 1)), m.mean(x * dy, None) + 1),
    "row and its statistic": lambda m, x, dy, w: (x / m.sum(x * x + 1, -1), m.sqrt(m.sum(x * x + 1, -1))),
    "statistic of statistics": lambda m, x, dy, w: (m.sum(m.max(x, -1), None), m.max(m.sum(dy, 0), 1)),
    "each axis": lambda m, x, dy, w: (x - m.max(x, 0) + m.min(dy, 1) * m.mean(x, 2),),
    "of a smaller operand": lambda m, x, dy, w: (x * m.sum(w * w, -1), m.sum(w * w, -1), m.sum(x * m.max(w, -1), 1)),
    "argmax": lambda m, x, dy, w: (m.argmax(x, 1), m.argmax(dy, -1)),
}


@cache
def fused(name):
    return lw.fuse(lambda x, dy, w: FORMULAS[name](lw.math, x, dy, w))


def operands(shape, order=(0, 1, 2)):
    random = np.random.default_rng(0)
    x, dy = (in_order(random.integers(-8, 9, shape).astype(np.float32), order) for _ in range(2))
    return x, dy, random.integers(1, 4, shape[-1]).astype(np.float32)


def in_order(array, order):
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def check(name, shape, order=(0, 1, 2)):
    arrays = operands(shape, order)
    expected = FORMULAS[name](NUMPY, *[np.broadcast_to(array, shape).astype(np.float64) for array in arrays])
    outputs = [Guarded(each.shape, np.float32 if each.dtype.kind == "f" else np.int64) for each in expected]
    fused(name)(*arrays, out=tuple(each.array for each in outputs))
    for output, wanted in zip(outputs, expected):
        np.testing.assert_allclose(output.checked(), wanted, rtol=1e-5, atol=1e-5 * max(np.abs(wanted).max(), 1))


@pytest.mark.parametrize("name", FORMULAS)
@large_on_opencl
def test_formulas(device, name):
    check(name, (3, 90, 40))


@pytest.mark.parametrize("name", ["norm backward", "columns and total"])
def test_persistent_blocks_on_every_device(device, name):
    check(name, (1, 37, 24))


@pytest.mark.parametrize("device", ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("norm backward", (2, 140, 1030)),
        ("norm backward", (1, 3, 17_000)),
        ("map and column sums", (2, 9, 4500)),
        ("map and total", (3, 7, 9001)),
        ("batch norm", (5, 2, 20_000)),
        ("row and its statistic", (1, 2, 300_000)),
        ("each axis", (1100, 3, 5)),
    ],
)
def test_long_axes(device, name, shape):
    check(name, shape)


EXTENTS = st.sampled_from([1, 2, 3, 5, 8, 17, 40])
MODELS = ["cpu", "interpreter", "interpreter:portable"]


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=12)
@given(name=st.sampled_from(list(FORMULAS)), shape=st.tuples(*[EXTENTS] * 3), order=st.permutations(range(3)))
def test_formulas_in_any_layout(model, name, shape, order):
    with lw.use(model):
        check(name, shape, order)


@pytest.mark.parametrize("model", MODELS)
@given(data=st.data(), kind=st.sampled_from(KINDS))
def test_any_axes_layout_and_type(model, data, kind):
    shape = data.draw(st.lists(EXTENTS, min_size=1, max_size=5).filter(lambda shape: np.prod(shape) < 30_000))
    axes = tuple(data.draw(st.sets(st.sampled_from(range(len(shape))), min_size=1)))
    dtype = data.draw(st.sampled_from([np.float32, np.float64, ml_dtypes.bfloat16, np.int8, np.int64, np.uint64]))
    steps = [data.draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    whole = np.random.default_rng(1).integers(0, 100, [extent * abs(step) for extent, step in zip(shape, steps)])
    x = in_order(whole.astype(dtype), data.draw(st.permutations(range(len(shape)))))
    x = x[tuple(slice(None, None, step) for step in steps)]
    expected = getattr(NUMPY, kind)(x.astype(np.float64), axes)
    out = Guarded(expected.shape, np.float64 if kind == "mean" else np.int64)
    with lw.use(model):
        lw.fuse(lambda x: getattr(lw.math, kind)(x, axes))(x, out=out.array)
    np.testing.assert_allclose(out.checked(), expected, rtol=1e-14)
