"""The GPU's top-k of long rows, called directly so that short rows reach every path."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.row_arrays import LONG_ROW_MODELS as MODELS
from support.row_arrays import row_array, rows_of
from support.schedules import Guarded, placed, run_schedule, traits_of
from support.sorting import DISTRIBUTIONS, KEY_TYPES, assert_same_bits, expected_topk, make_keys, stable_order

from lanewise.blocks.rows import RowArray, Rows
from lanewise.core import dtypes
from lanewise.ir import Address
from lanewise.kernels.sort.gpu.topk import bounds, ranking
from lanewise.kernels.sort.gpu.topk import planner as topk
from lanewise.kernels.sort.problem import TopK
from lanewise.targets.cuda.traits import H100
from lanewise.targets.interpreter import Interpreter, counting


def check_topk(device, keys, k, largest=True, *, is_sorted=True, lengths=None, index_dtype="int64"):
    guards = [Guarded((*keys.shape[:-1], k), dtype) for dtype in (keys.dtype, index_dtype)]
    values, indices = (guard.array for guard in guards)
    problem = TopK(
        rows_of(keys), row_array(keys, 0), k, row_array(values, 2), row_array(indices, 3), largest, is_sorted
    )
    if lengths is not None:
        problem = problem._replace(lengths=row_array(lengths[..., None], 1))
    schedule = topk.plan_long_topk(problem, traits_of(device))
    run_schedule(device, schedule, [keys, keys if lengths is None else lengths], [values, indices])
    found = [guard.checked() for guard in guards]
    expected = expected_topk(keys, k, -1, largest, None if lengths is None else np.maximum(lengths, 0))
    if not is_sorted:
        assert np.array_equal(found[1] < 0, expected[1] < 0)
        found, expected = (
            [np.take_along_axis(array, np.argsort(pair[1], -1), -1) for array in pair] for pair in (found, expected)
        )
    assert_same_bits(found[1], expected[1].astype(index_dtype))
    assert_same_bits(found[0], expected[0])
    return schedule


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_topk_of_skewed_keys_through_candidates(nvidia, distribution):
    assert len(check_topk(nvidia, make_keys(40001, "float32", distribution), 600).launches) > 1


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_a_few_of_a_vocabulary_take_one_launch_and_one_read(nvidia, distribution):
    keys = make_keys(70001, "float32", distribution)
    with counting() as traffic:
        schedule = check_topk(nvidia, keys, 50)
    assert (len(schedule.launches), schedule.scratch_bytes) == (1, 0)
    assert traffic.bytes_read < 1.2 * keys.nbytes


@pytest.mark.parametrize("dtype", KEY_TYPES)
def test_a_shortlist_of_every_type_in_misaligned_rows(nvidia, dtype):
    keys = make_keys((3, 4001), dtype)
    keys[1:] = keys[0][stable_order(keys[0])][np.random.default_rng(0).integers(0, [[1500], [3500]], (2, 4001))]
    for largest in (False, True):
        schedule = check_topk(nvidia, placed(keys, keys.itemsize), 20, largest)
        assert schedule.launches[0].spec.shortlists


def test_shortlists_of_several_stretches(gpu, monkeypatch):
    monkeypatch.setattr(topk, "LONE_SHORTLIST", 0)
    check_topk(gpu, make_keys(70001, "float16"), 33, lengths=np.array(69990))


def test_a_shortlist_that_overflows_drops_no_candidate(nvidia):
    """The best keys have the period of the threads, so a few threads have them all."""
    keys = np.random.default_rng(0).permutation(1 << 17).astype("float32")
    keys.reshape(8, 32, 4, 32, 4)[:, :9] += 1 << 18
    check_topk(nvidia, placed(keys), 320)


@pytest.mark.parametrize("dtype", KEY_TYPES)
def test_topk_of_every_type(nvidia, dtype):
    check_topk(nvidia, make_keys((2, 9001), dtype), 1500, dtype in KEY_TYPES[::2], index_dtype="int32")


@pytest.mark.parametrize(("k", "is_sorted"), [(1, True), (65, False), (300, True)])
def test_topk_with_lengths(gpu, k, is_sorted):
    lengths = np.array([[-5, 40], [36000, 1 << 30]], "int32")
    check_topk(gpu, make_keys((2, 2, 40001), "bfloat16")[..., ::-1], k, is_sorted=is_sorted, lengths=lengths)


@pytest.mark.parametrize("k", [4096, 4097, 9000])
def test_topk_of_any_size(nvidia, k):
    check_topk(nvidia, make_keys((3, 9000), "float16"), k, lengths=np.array([0, 4500, 9000]))


@pytest.mark.parametrize("deviations", [-3, 1000], ids=["too few", "too many"])
@pytest.mark.parametrize(("distribution", "k"), [("random", 700), ("few", 700), ("few", 5000)])
def test_a_misleading_sample_drops_no_candidate(deviations, distribution, k, monkeypatch):
    monkeypatch.setattr(bounds, "DEVIATIONS", deviations)
    check_topk(Interpreter("uncached", H100), make_keys(20001, "float32", distribution), k)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_large_k_sorts_only_what_passes_a_filter(gpu, dtype):
    check_topk(gpu, make_keys((3, 15001), dtype), 4500, lengths=np.array([3, 15001, 4600]), index_dtype="int32")


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("crowd", [ranking.FULLEST_BUCKET, ranking.FULLEST_BUCKET + 1, 500])
def test_winners_may_crowd_into_one_bucket(nvidia, crowd, is_sorted):
    """An outlier makes the buckets so wide that the k-th key shares one with all its crowd."""
    keys = np.arange(1000, dtype="int32")[::-1] + (1 << 30)
    keys[:crowd], keys[-1] = np.random.default_rng(0).permutation(crowd) + (1 << 29), 0
    for k in (2, 99):
        check_topk(nvidia, keys, k, False, is_sorted=is_sorted)


def test_positions_of_64_bits(nvidia, monkeypatch):
    monkeypatch.setattr("lanewise.blocks.rows.WIDE_LENGTH", 0)
    keys = make_keys(14001, "float8_e5m2")
    for k in (20, 4500):
        check_topk(nvidia, keys, k)


def test_topk_pitfalls(nvidia):
    check_topk(nvidia, np.random.default_rng(0).uniform(1, 1.245, (3, 16385)).astype("float32"), 2048)
    sparse = np.full(40000, -np.inf, "float32")
    sparse[[39999, 17]] = 1
    check_topk(nvidia, sparse, 4)


@settings(max_examples=12)
@given(st.data(), st.integers(1, 50000), st.sampled_from(DISTRIBUTIONS), st.booleans())
def test_topk_is_the_head_of_the_stable_order(data, length, distribution, largest):
    k = data.draw(st.integers(1, min(length, 3000)))
    check_topk(MODELS["h100"], make_keys(length, "float16", distribution, k), k, largest)


def test_eight_lanes_and_little_shared_memory():
    check_topk(MODELS["narrow"], make_keys(9000, "float16"), 100)


@pytest.mark.parametrize("k", [50, 4096, 5000, 1 << 27])
def test_scratch_of_topk_is_within_two_copies_of_keys_and_indices(k):
    keys, values, indices = (
        RowArray(dtype, Address(slot)) for slot, dtype in enumerate((dtypes.F32, dtypes.F32, dtypes.S32))
    )
    schedule = topk.plan_long_topk(TopK(Rows(1 << 28), keys, k, values, indices), H100)
    bytes_a_key = 1.05 * 2 * (4 + 4) if k > 4096 else 0.05 * 4  # candidates are a small part of the keys
    assert schedule.scratch_bytes <= bytes_a_key * (1 << 28) + (16 << 20)
