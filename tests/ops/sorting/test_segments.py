"""Ragged segments, and groups of equal high bits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.sorting import (
    DISTRIBUTIONS,
    INTEGERS,
    assert_same_bits,
    comparable,
    guarded_call,
    make_keys,
    segmented_order,
    stable_order,
)

import lanewise as lw

# OpenCL's compiler takes ten seconds over the kernels of one such call.
ON_EVERY_DEVICE = pytest.mark.parametrize(
    "device",
    [
        "cpu",
        "interpreter",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("opencl", marks=pytest.mark.large),
    ],
    indirect=True,
)


def check_segments(keys, offsets, descending=False):
    order, keywords = segmented_order(keys, offsets, descending), {"offsets": offsets, "descending": descending}
    values, indices = guarded_call(lw.sort_with_indices, keys, like=[keys, order], **keywords)
    assert_same_bits(indices, order)
    assert_same_bits(values, keys[order])
    (values,) = guarded_call(lw.sort, keys, like=[keys], **keywords)
    np.testing.assert_array_equal(comparable(values), comparable(keys[order]))


@ON_EVERY_DEVICE
def test_keys_outside_every_segment_are_copied(device):
    keys, offsets = np.array([3, 1, 9, 8, 5, 4], np.float32), np.array([0, 2, 2, 4])
    assert guarded_call(lw.sort, keys, offsets=offsets, like=[keys])[0].tolist() == [1, 3, 8, 9, 5, 4]


@given(st.lists(st.integers(0, 700), min_size=1, max_size=12))
def test_any_offsets(fast_device, offsets):
    check_segments(make_keys(700, "float32"), np.sort(offsets))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_lengths_from_none_to_many_in_one_call(fast_device, distribution):
    lengths = [5, 0, 0, 1, 150000, *(2**power + step for power in range(16) for step in (0, 1)), 0, *range(70)]
    offsets = np.cumsum(lengths)
    check_segments(make_keys(offsets[-1] + 9000, "float32", distribution), offsets)


@pytest.mark.parametrize(("dtype", "descending"), [("int64", True), ("float16", False)])
def test_pairs_in_place_with_strided_int32_offsets(fast_device, dtype, descending):
    offsets = np.repeat(np.cumsum([3, 40, 0, 700, 30000, 2]).astype(np.int32), 2)[::2]
    keys, payload = make_keys(31000, dtype, "clustered"), np.arange(31000, dtype=np.int32)
    order = segmented_order(keys, offsets, descending)
    expected = keys[order]
    lw.sort_pairs(keys, payload, descending=descending, offsets=offsets, out=(keys, payload))
    assert_same_bits(keys, expected)
    assert (payload == order).all()


def check_groups(keys, shift=0, num_groups=None, indices=True):
    found_keys, found_order, offsets = lw.sort_and_group(keys, shift=shift, num_groups=num_groups, indices=indices)
    order = stable_order(keys)
    assert_same_bits(found_keys, keys[order])
    assert found_order.tolist() == order.tolist() if indices else found_order is None
    groups = keys[order] >> keys.dtype.type(shift)
    if num_groups is None:
        expected = [*np.unique(groups, return_index=True)[1], len(keys)]
    else:
        expected = [np.count_nonzero(groups < group) for group in range(num_groups + 1)]
    assert_same_bits(offsets, np.array(expected, np.int64))


@ON_EVERY_DEVICE
@pytest.mark.parametrize("num_groups", [None, 8])
def test_tokens_by_expert(device, num_groups):
    check_groups(np.random.default_rng(0).choice([-3, 0, 1, 4, 7, 8, 100], 30).astype(np.int32), 0, num_groups)


@pytest.mark.parametrize("num_groups", [None, 0, 5])
def test_grouping_no_keys(device, num_groups):
    check_groups(np.empty(0, np.int32), 0, num_groups)


@pytest.mark.parametrize("length", [1, 2, 33, 4097, 8193, 40000, 300001])
def test_groups_of_high_bits(fast_device, length):
    keys = make_keys(length, "int32")
    check_groups(keys, 0)
    check_groups(keys, 20, indices=False)
    check_groups(keys, 26, 40)
    check_groups(keys & 63, 0, 64)


@pytest.mark.parametrize(
    "dtype", [pytest.param(dtype, marks=() if dtype in ("uint64", "int8") else pytest.mark.large) for dtype in INTEGERS]
)
def test_groups_of_every_integer_type(fast_device, dtype):
    keys = make_keys(6002, dtype)[::-2]
    check_groups(keys, 8 * keys.itemsize - 1)
    check_groups(keys, 8 * keys.itemsize - 5, 300)


def test_the_offsets_of_runs_carry_no_unwritten_memory():
    torch = pytest.importorskip("torch")
    offsets = lw.sort_and_group(torch.arange(1000) // 400)[2]
    assert offsets.tolist() == [0, 400, 800, 1000] and offsets.untyped_storage().nbytes() == offsets.nbytes
    assert lw.sort_and_group(np.arange(1000) // 400)[2].base is None
