"""What holds for the arrays of every library."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.layouts import unpack
from support.libraries import NAMES, open_library

import lanewise as lw

X = np.arange(2 * 19 * 6, dtype=np.float32).reshape(2, 19, 6)


@pytest.fixture(params=NAMES)
def library(request):
    return open_library(request.param)


def test_a_result_is_in_the_library_of_the_input(library):
    result = lw.permute(library.put(X), (2, 0, 1), dtype="float16")
    assert isinstance(result, library.kind)
    assert_array_equal(library.get(result), X.transpose(2, 0, 1).astype(np.float16), strict=True)


def test_a_plain_tag_keeps_the_shape_and_sets_the_strides(library):
    result = lw.reorder(library.put(X), "acb")
    if library.is_writable:
        assert_array_equal(library.get(result), X)
        assert_array_equal(library.get(lw.Tensor(result, (2, 6, 19), "abc", "f32").data).view("f"), X.mT.ravel())
    else:  # JAX has no strides
        assert_array_equal(unpack(library.get(result.data), X.shape, "acb", "f32"), X)


@pytest.mark.parametrize(("tag", "dtype"), [("aBc16b", "f32"), ("abc", "u4")])
def test_what_the_library_cannot_express_is_a_tensor(library, tag, dtype):
    tensor = lw.reorder(library.put(X % 16), tag, dtype=dtype)
    assert isinstance(tensor, lw.Tensor) and isinstance(tensor.data, library.kind)
    assert_array_equal(unpack(library.get(tensor.data), X.shape, tag, dtype).astype("f"), X % 16)
    assert_array_equal(library.get(lw.reorder(tensor, dtype="f32")), X % 16)


def test_compensation_is_viewed_in_the_library(library):
    weights = (X % 7).astype(np.int8)
    tensor = lw.reorder(library.put(weights), "aBc4b", compensation={"s8s8": (1,), "zp": (0,)})
    sums = {kind: library.get(array) for kind, array in tensor.compensation.items()}
    assert_array_equal(sums["s8s8"], -128 * np.append(weights.sum((0, 2)), 0))
    assert_array_equal(sums["zp"], -weights.sum((1, 2)))
    assert library.get(tensor.data).size == 2 * 20 * 6 + 4 * (20 + 2)


def test_sliced_views_are_read_where_they_lie(library):
    x = library.put(X)
    result = lw.binary("sub", x[1, 1:10, 1::2], x[0, 10:, :3])
    assert_array_equal(library.get(result), X[1, 1:10, 1::2] - X[0, 10:, :3])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 12])
def test_odd_ranks_and_empty_arrays(library, shape):
    x = np.full(shape, 3, np.int32)
    assert_array_equal(library.get(lw.binary("mul", library.put(x), 2)), x * 2, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int64", "float64"])
def test_results_have_the_type_asked_for(library, dtype):
    assert_array_equal(library.get(lw.reorder(library.put(X), dtype=dtype)), X.astype(dtype), strict=True)


def test_out_is_written_and_returned(library):
    x = library.put(X)
    if not library.is_writable:
        with pytest.raises(lw.ArgumentError, match="read-only"):
            lw.eltwise("square", x, out=x)
        return
    even = x[:, :, ::2]
    assert lw.binary("add", even, x[:, :, 1::2], out=even) is even
    expected = X.copy()
    expected[:, :, ::2] += X[:, :, 1::2]
    with pytest.raises(lw.OverlapError):
        lw.reorder(x[:, 1:], out=x[:, :-1])
    assert_array_equal(library.get(x), expected)


def test_empty_follows_like(library):
    tensor = lw.empty((2, 19, 6), "aBx8b", "bf16", like=library.put(X))
    assert isinstance(tensor.data, library.kind) and tensor.data.shape == (2 * 24 * 6 * 2,)


def test_scratch_comes_from_the_library(library):
    odd = (X[0, :, :3] % 8).astype(np.uint8)
    tensor = lw.concat([library.put(odd), library.put(odd)], 1, dtype="u4")
    assert_array_equal(library.get(lw.reorder(tensor, dtype="u8")), np.concatenate([odd, odd], 1))


def test_a_list_joins_the_library_and_the_device_of_the_other_arrays(request, library):
    if "dlpack" in request.node.callspec.id:
        pytest.skip("DLPack cannot make an array")
    x = library.put(np.int64([3, 1, 2, 0]))
    assert library.get(lw.sort(x, offsets=[0, 2, 4])).tolist() == [1, 3, 0, 2]
    joined = lw.concat([[7], x])
    assert isinstance(joined, library.kind) and library.get(joined).tolist() == [7, 3, 1, 2, 0]


def test_a_plan_takes_other_arrays(library):
    plan = lw.plan(lw.binary, "add", library.put(X), library.put(X))
    assert_array_equal(library.get(plan(library.put(2 * X))), 3 * X)


def test_all_arrays_share_a_device(request, library):
    if request.node.callspec.id in ("numpy", "torch", "jax", "dlpack"):
        assert_array_equal(library.get(lw.binary("add", library.put(X), X)), 2 * X)
        assert isinstance(lw.where(library.put(X), 0.0, X), np.ndarray)
    else:
        with pytest.raises(lw.DeviceError, match="one device"):
            lw.binary("add", library.put(X), X)


def test_a_result_too_large_for_memory_is_our_error(library):
    with pytest.raises(lw.OutOfMemoryError):
        lw.empty((1 << 47,), "a", "u8", like=library.put(X))
