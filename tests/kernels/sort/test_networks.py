"""The zero-one principle: a network that sorts every list of zeros and ones of a kind sorts every list of that kind."""

import numpy as np
import pytest

from lanewise.kernels.sort import networks


def sorts(network, lists):
    columns = networks.apply(network, list(np.array(lists, bool).T), lambda a, b: (a & b, a | b))
    return np.array_equal(np.stack(columns, 1), np.sort(lists, 1))


def every_list(size):
    return (np.arange(1 << size)[:, None] >> np.arange(size) & 1).astype(bool)


def sorted_lists(size):
    return [[0] * zeros + [1] * (size - zeros) for zeros in range(size + 1)]


def sorted_pairs(left, right):
    return [first + second for first in sorted_lists(left) for second in sorted_lists(right)]


@pytest.mark.parametrize("size", range(1, 19))
def test_a_sorter_sorts_every_list(size):
    assert sorts(networks.sorter(size), every_list(size))


@pytest.mark.parametrize(
    ("size", "half"), [(19, 8), (20, 8), (24, 16), (32, 16), (33, 16), (40, 16), (48, 32), (64, 32)]
)
def test_a_long_sorter_is_two_shorter_ones_and_a_merger(size, half):
    second = tuple((low + half, high + half) for low, high in networks.sorter(size - half))
    assert networks.sorter(size) == networks.sorter(half) + second + networks.merger(half, size - half)
    assert sorts(networks.sorter(size), sorted_pairs(half, size - half))


def test_the_proof_notices_any_missing_comparator():
    network = networks.sorter(16)
    assert len(network) == 60
    assert not any(sorts(network[:gap] + network[gap + 1 :], every_list(16)) for gap in range(0, 60, 7))


def test_a_merger_merges_lists_of_any_lengths():
    for left in range(1, 18):
        for right in range(1, 18):
            assert sorts(networks.merger(left, right), sorted_pairs(left, right))


@pytest.mark.parametrize("left", [1, 2, 4, 8, 16, 32])
def test_a_flip_merger_takes_a_shorter_right_list(left):
    for right in range(1, left + 1):
        assert sorts(networks.flip_merger(left, right), sorted_pairs(left, right))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 40, 64])
def test_a_bitonic_merger_sorts_valleys_and_a_cyclic_one_peaks_too(size):
    places = np.arange(size)
    valleys = [(places < start) | (places >= stop) for start in range(size + 1) for stop in range(start, size + 1)]
    assert sorts(networks.bitonic_merger(size), valleys)
    assert sorts(networks.bitonic_merger(size), np.logical_not(valleys)) == (size & size - 1 == 0)
    assert sorts(networks.cyclic_merger(size), np.concatenate([valleys, np.logical_not(valleys)]))
