import math
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.layouts import logical

import lanewise as lw

X = np.linspace(-3, 3, 60, dtype=np.float32).reshape(6, 10)


@lw.fuse
def swiglu(gate, up, factor=1):
    """A gated activation."""
    return lw.math.silu(gate) * up * factor


def test_a_function_is_traced_once_and_runs_as_one_launch(device):
    traces = []

    @lw.fuse
    def affine(x, slope, bias):
        traces.append(x)
        return x * slope + bias

    affine(X, 0.5, X[0])
    before = lw.stats()
    assert_allclose(affine(X, 3, X[0]), X * 3 + X[0], rtol=1e-6, atol=1e-6)
    assert len(traces) == 1 and lw.stats() == before._replace(launches=before.launches + 1)


def test_each_result_has_its_own_layout_type_and_out(device):
    three = lw.fuse(lambda x: (x + 1, x > 0, x * 2))
    out = np.zeros((6, 10), np.int8)
    first, second, third = three(X, layout=("aB4b", "ba", None), dtype=("f16", None, None), out=(None, None, out))
    assert_array_equal(logical(first), (X + 1).astype(np.float16), strict=True)
    assert_array_equal(second, X > 0, strict=True)
    assert second.flags.f_contiguous and third is out and np.array_equal(out, np.rint(X * 2))


def test_arguments_may_come_by_name_or_by_default():
    expected = X / (1 + np.exp(-X)) * X[0]
    assert_allclose(swiglu(up=X[0], gate=X), expected, rtol=1e-5)
    assert_allclose(swiglu(X, X[0], factor=2.0), 2 * expected, rtol=1e-5)


def test_a_fused_function_keeps_its_name_and_can_be_pickled():
    assert (swiglu.__name__, swiglu.__doc__) == ("swiglu", "A gated activation.")
    assert all(pickle.loads(pickle.dumps(swiglu, protocol)) is swiglu for protocol in (2, 5))


def test_numpys_scalars_are_constants_like_pythons():
    x = np.array([3, 1 << 30 | 1])
    squares = lw.fuse(lambda x: x ** np.int64(2) + np.True_)(x)
    np.testing.assert_array_equal(squares, x * x + 1, strict=True)
    assert lw.fuse(lambda x: x * ml_dtypes.bfloat16(0.5))(x)[0] == 1.5


def test_one_fused_function_may_call_another():
    twice = lw.fuse(lambda x: swiglu(x, up=2.0) + 1)
    assert_allclose(twice(X), swiglu(X, 2.0) + 1, rtol=1e-6)


@pytest.mark.parametrize(
    "function", [lambda x: x if x > 0 else 0, math.exp, np.exp, lambda x: max(x, 0), lambda x: lw.eltwise("relu", x)]
)
def test_what_cannot_be_traced_points_to_lw_math(function):
    with pytest.raises(lw.LanewiseError, match=r"lw\.math"):
        lw.fuse(lambda x: function(x))(X)


@pytest.mark.parametrize(
    "call",
    [
        lambda: swiglu(X),
        lambda: swiglu(X, X, colour=1),
        lambda: swiglu(1.0, 2.0),
        lambda: swiglu(X, None),
        lambda: swiglu(X, X.T),
        lambda: swiglu(X, X, dtype=("f16", "f16")),
        lambda: lw.fuse(lambda x: (x, x))(X, out=X.copy()),
        lambda: lw.fuse(lambda x, out: x),
        lambda: lw.fuse(lambda self, x, factor=2: x * factor)(X, 3),
        lambda: lw.fuse(3),
        lambda: lw.fuse(max),
        lambda: swiglu(X, X, quantize="fp8_row", saturate=False),
        lambda: swiglu(X, X, quantize="fp8_row", saturate="no"),
        lambda: swiglu(1.0, 2.0, quantize="fp8_tensor", out=lw.quantize(np.ones(()), "fp8_tensor")),
    ],
)
def test_a_wrong_call_is_our_error(call):
    with pytest.raises(lw.LanewiseError):
        call()


NEGATIONS = [lambda x, y: -x, lambda x, y: x * -1, lambda x, y: y - (x + y), lambda x, y: abs(x)]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("negate", NEGATIONS)
def test_a_negated_integer_keeps_its_sign_among_several_extremes(device, negate, dtype):
    """NVIDIA's compiler drops the sign, if it can see it."""

    def extremes(math, x, y, z):
        choices = math.minimum, math.maximum, lambda a, b: math.where(a < b, b, a)
        return tuple(best(best(y, negate(x, y)), z) for best in choices)

    operands = np.random.default_rng(0).integers(-100, 100, (3, 4096)).astype(dtype)
    found = lw.fuse(lambda *each: extremes(lw.math, *each))(*operands, dtype="int32")
    assert_array_equal(found, extremes(np, *operands.astype(np.int32)))
