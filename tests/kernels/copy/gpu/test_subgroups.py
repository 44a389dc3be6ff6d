"""The kernels that use sub-group block accesses, in the interpreter with the traits of Intel's GPUs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.layouts import pack
from support.schedules import Guarded, placed

import lanewise as lw
from lanewise.targets import registry
from lanewise.targets.interpreter import Interpreter
from lanewise.targets.opencl.traits import GEN9, XE_HPC

DEVICES = {traits.name: Interpreter(traits.name, traits) for traits in (GEN9, XE_HPC)}


@pytest.fixture(params=DEVICES, autouse=True)
def intel(request, monkeypatch):
    monkeypatch.setattr(registry, "device", lambda name: DEVICES[request.param])
    with lw.use(request.param):
        yield


def numbers(shape, dtype, seed=0):
    return placed(np.random.default_rng(seed).integers(1, 100, shape).astype(dtype))


def blocked(array, tag):
    return lw.Tensor(placed(pack(array, tag).data), array.shape, tag, array.dtype)


@given(st.sampled_from(["int16", "float16", "float32", "int64"]), st.integers(256, 3000))
def test_an_aligned_elementwise_map_of_any_length_takes_block_accesses(dtype, length):
    a, b, y = numbers(length, dtype), numbers(length, "int16", 1), Guarded(length, "float32")
    plan = lw.plan(lw.binary, "add", a, b, out=y.array)
    assert "sub-group block accesses" in str(plan)
    plan()
    np.testing.assert_array_equal(y.checked(), a + b)


@pytest.mark.parametrize("other_shape", [(3, 5, 1), (3, 1, 1104), (1104,), (1,)])
def test_broadcast_inputs_meet_block_accesses_in_place(other_shape):
    x, other = numbers((3, 5, 1120), "int8"), numbers(other_shape, "int8", 1)
    expected = np.concatenate([np.maximum(x[..., :1104], other), x[..., 1104:]], 2)
    plan = lw.plan(lw.binary, "max", x[..., :1104], other, out=x[..., :1104])
    assert "sub-group block accesses" in str(plan)
    plan()
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("x", [numbers(999, "f4")[1:], numbers((3, 401), "f4")[:, :400], numbers(999, "f4")[::2]])
def test_misaligned_and_stepped_maps_go_elsewhere(x):
    plan = lw.plan(lw.binary, "add", x, x)
    assert "sub-group" not in str(plan)
    np.testing.assert_array_equal(plan(), x + x)


@given(st.permutations(range(3)), st.sampled_from(["uint16", "float32", "int64"]), st.integers(1, 3))
def test_a_permutation_of_whole_squares_is_transposed_in_registers(axes, dtype, squares):
    x = numbers((16, 16 * squares, 32), dtype)
    plan = lw.plan(lw.permute, x, axes)
    assert ("in registers" in str(plan)) == (axes[-1] != 2)
    np.testing.assert_array_equal(plan(x), x.transpose(axes))


def test_a_transposed_input_meets_direct_and_broadcast_ones_in_place():
    a, b, bias = numbers((32, 48), "float32"), numbers((48, 32), "float16", 1), numbers((32, 1), "int8", 2)
    expected = a + 2 * b.T + bias
    plan = lw.plan(lw.binary, "add", a, b.T, scales=(None, 2.0), post=[lw.post.binary("add", bias)], out=a)
    assert "in registers" in str(plan)
    np.testing.assert_array_equal(plan(), expected)


@pytest.mark.parametrize(
    "x", [numbers((32, 33), "f4")[:, 1:], numbers((32, 36), "f4"), placed(numbers((16, 16), "f4"), 4)]
)
def test_ragged_and_misaligned_squares_go_elsewhere(x):
    plan = lw.plan(lw.permute, x, (1, 0))
    assert "in registers" not in str(plan)
    np.testing.assert_array_equal(plan(x), x.T)


@given(st.sampled_from([4, 8, 16, 32]), st.integers(1, 70), st.integers(1, 70), st.integers(1, 3), st.booleans())
def test_a_boundary_inside_a_layout_block_is_joined_by_shuffles(block, first, second, height, is_scaled):
    tag, scales = f"aBcd{block}b", [2.0, 3.0] if is_scaled else None
    pieces = [numbers((2, count, height, 4), "float32", count) for count in (first, second)]
    plan = lw.plan(lw.concat, [blocked(piece, tag) for piece in pieces], 1, scales=scales, layout=tag)
    assert ("shuffles" in str(plan)) == (first % block != 0)
    expected = np.concatenate([piece * scale for piece, scale in zip(pieces, scales or (1, 1))], 1)
    np.testing.assert_array_equal(plan().data, pack(expected, tag).data)


@given(
    st.one_of(st.integers(129, 256), st.integers(2049, 9000)),
    st.sampled_from(["uint64", "int32", "float32"]),
    st.booleans(),
    st.booleans(),
)
def test_plain_sorts_go_by_slabs(length, dtype, descending, in_place):
    x = placed((np.random.default_rng(length).normal(0, 1000, (2, length)).astype("int64")).astype(dtype))
    expected = np.sort(x)[:, ::-1] if descending else np.sort(x)
    plan = lw.plan(lw.sort, x, descending=descending, out=x if in_place else None)
    assert length <= 256 or "clean" in str(plan)
    np.testing.assert_array_equal(plan(), expected)
