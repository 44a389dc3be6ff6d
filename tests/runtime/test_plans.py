import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.libraries import NAMES, open_library

import lanewise as lw

X = np.arange(48, dtype=np.float32).reshape(6, 8)


@pytest.fixture(params=[name for name in NAMES if name.values[0].startswith(("numpy", "torch", "cupy"))])
def library(request):
    return open_library(request.param)


@lw.fuse
def blend(a, weight, b):
    return a * weight + b, a - b


def test_planning_compiles_and_runs_nothing(device):
    out, launches = np.full((6, 8), 7, np.float16, order="F"), lw.stats().launches
    plan = lw.plan(lw.reorder, X, "ba", dtype="f16", out=out)
    assert lw.stats().launches == launches and (out == 7).all()
    assert plan.source and all(
        word in str(plan) for word in (device, "6:(1, 8) 8:(6, 1)", "tile", "grid", "bytes moved: 288")
    )
    with lw.forbid_compiles(), lw.use("interpreter:cpu"):  # a plan stays on its device
        assert plan() is out
    assert_array_equal(out, X)


def test_arrays_that_are_not_given_again_are_read_afresh(library):
    x, scale, out = library.put(X), library.put(np.ones((6, 1), "f")), library.put(X)
    plan = lw.plan(lw.reorder, x, src_scale=scale, out=out)
    x += 1
    scale *= 2
    assert_array_equal(library.get(plan()), 2 * (X + 1))
    other = library.put(X)
    assert plan(library.put(-X), out=other, src_scale=scale * 2) is other
    assert_array_equal(library.get(other), -4 * X)
    assert_array_equal(library.get(out), 2 * (X + 1))


def test_a_plan_without_out_takes_one(library):
    plan, out = lw.plan(lw.reorder, library.put(X), dtype="f16"), library.put(np.zeros((6, 8), "f2"))
    first = library.put(np.zeros((6, 8), "f2"))
    assert plan(out=first) is first and plan(library.put(X + 1), out=out) is out
    assert len({id(result) for result in (plan(), plan(), first, out)}) == 4
    assert_array_equal(library.get(first), X)
    assert_array_equal(library.get(out), X + 1)
    with pytest.raises(lw.DTypeError):
        lw.plan(lw.permute, library.put(X), np.arange(2))(out=out)


def test_plans_of_quantisation_take_an_out_too():
    quantize, q, out = lw.plan(lw.quantize, X, "int8_row"), lw.quantize(-X, "int8_row"), np.zeros_like(X)
    assert quantize(out=q) is q and lw.plan(lw.dequantize, q)(q, out=out) is out
    assert abs(out - X).max() < 0.2


def test_positional_arrays_come_in_the_functions_order(library):
    plan = lw.plan(lw.where, library.put(X > 5), library.put(X), 0.0)
    assert_array_equal(library.get(plan(library.put(X < 5), library.put(X + 1))), np.where(X < 5, X + 1, 0))


def test_numbers_may_be_left_out_or_given_anew(library):
    x, y, outs = library.put(X), library.put(2 * X), (library.put(X), library.put(X))
    plan = lw.plan(blend, x, 2, x, out=outs)
    assert plan(y, x) is outs
    assert_array_equal(library.get(outs[0]), 5 * X)
    assert_array_equal(library.get(plan(x, 0.5, y, out=outs[::-1])[0]), 2.5 * X)
    assert_array_equal(library.get(outs[0]), -X)


@pytest.mark.parametrize("count", [2, 40])
def test_a_list_of_arrays_is_given_as_one_or_spread(library, count):
    plan = lw.plan(lw.concat, [library.put(X) for _ in range(count)], 1)
    others = [X + index for index in range(count)]
    for arguments in ([[*map(library.put, others)]], map(library.put, others)):
        assert_array_equal(library.get(plan(*arguments)), np.concatenate(others, 1))
    with pytest.raises(lw.ArgumentError):
        plan([library.put(X)] * (count + 1))


def test_a_long_list_is_looked_at_again_in_every_call(library):
    square = X[:, :6]
    xs = [library.put(square) for _ in range(20)]
    lw.concat(xs), lw.concat(xs)
    xs[7] = xs[7].T
    assert_array_equal(library.get(lw.concat(xs))[42:48], square.T)
    xs[7] = library.put(np.arange(37, dtype="f"))[1:].reshape(6, 6).T
    assert_array_equal(library.get(lw.concat(xs))[42:48].T.ravel(), np.arange(1, 37))


def test_a_plan_follows_another_alignment_and_in_place(library):
    x = library.put(X.ravel())
    plan = lw.plan(lw.binary, "add", x[:16], 1, out=x[32:])
    plan(x[1:17])
    plan(x[32:])
    assert_array_equal(library.get(x)[32:], np.arange(3, 19))


def test_a_plan_refuses_arrays_of_another_kind(library):
    square = X[:, :6]
    x = library.put(square)
    plan = lw.plan(lw.eltwise, "relu", x, out=library.put(square))
    for other in (x[:5], x.T, library.put(square.astype("i4")), 2.0):
        with pytest.raises(lw.LanewiseError):
            plan(other)
        with pytest.raises(lw.LanewiseError):
            plan(out=other)
    for keywords in ({"dtype": "f16"}, {"post": [lw.post.eltwise("abs")]}, {"colour": x}):
        with pytest.raises(lw.LanewiseError):
            plan(x, **keywords)
    with pytest.raises(lw.LanewiseError):
        plan(x, x)


def test_neither_a_call_nor_a_dropped_plan_keeps_an_array_alive(library):
    xs = [library.put(X) for _ in range(20)]
    gone = weakref.ref(xs[0])
    gc.disable()
    try:
        lw.concat(xs), lw.plan(lw.eltwise, "relu", xs[0], out=xs[0])()
        del xs
        assert gone() is None
    finally:
        gc.enable()
