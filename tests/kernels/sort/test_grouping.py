"""The offsets of groups: by the hook of each kernel that has one, and by launches of their own."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.row_arrays import CUDA
from support.schedules import Guarded, run_schedule, traits_of
from support.sorting import DISTRIBUTIONS, INTEGERS, assert_same_bits, make_keys, stable_order

import lanewise as lw
from lanewise.blocks.rows import RowArray, Rows
from lanewise.core.dtypes import S32, S64, named
from lanewise.ir import Address, Schedule
from lanewise.kernels.sort.gpu import planner as gpu
from lanewise.kernels.sort.gpu.block.buckets import plan_buckets
from lanewise.kernels.sort.gpu.block.launches import BlockShape, sort_rows
from lanewise.kernels.sort.gpu.block.merges import plan_merges
from lanewise.kernels.sort.gpu.planner import with_offsets
from lanewise.kernels.sort.gpu.slabs import SlabLayout
from lanewise.kernels.sort.problem import Grouping, Sort
from lanewise.targets.cuda.traits import H100


def check_grouping(device, plan, keys, shift, group_count, has_indices=True):
    order = stable_order(keys)
    groups = keys[order] >> shift
    expected = np.array([np.sum(groups < g) for g in range(group_count + 1)])
    guards = [Guarded(*size) for size in ((len(keys), keys.dtype), (len(keys), "int64"), (group_count + 1, "int64"))]
    arrays = [keys, *(guard.array for guard in guards)]
    source, values, indices, offsets = (
        RowArray(named(array.dtype.name), Address(slot), misalignment=array.ctypes.data % 16)
        for slot, array in enumerate(arrays)
    )
    sort = Sort(Rows(len(keys)), source, False, values, indices if has_indices else None)
    problem = Grouping(sort, shift, offsets, group_count)
    run_schedule(device, plan(problem, traits_of(device)), [keys], arrays[1:], filled=False)
    values, indices, offsets = (guard.checked() for guard in guards)
    assert_same_bits(values, keys[order])
    assert not has_indices or np.array_equal(indices, order)
    assert_same_bits(offsets, expected)


def in_one_block(problem, traits):
    return with_offsets(problem, Schedule((sort_rows(problem.sort, BlockShape(SlabLayout(8, 64), 128)),)), traits)


def in_buckets(problem, traits):
    return with_offsets(problem, plan_buckets(problem.sort, *[BlockShape(SlabLayout(4, 32), 32)] * 2), traits)


@pytest.mark.parametrize("plan", [in_one_block, in_buckets])
@settings(max_examples=12)
@given(
    model=st.sampled_from(["interpreter", "interpreter:portable"]),
    length=st.sampled_from([129, 256, 333, 512]),
    dtype=st.sampled_from(INTEGERS),
    group_count=st.sampled_from([0, 1, 20, 300]),
    data=st.data(),
)
def test_the_kernel_that_ends_a_sort_finds_its_groups(plan, model, length, dtype, group_count, data):
    keys = make_keys(length, dtype, data.draw(st.sampled_from(DISTRIBUTIONS)))
    bits = 8 * keys.itemsize
    shift = data.draw(st.sampled_from([0, bits - 8, bits - 3, bits - 1]))
    check_grouping(model, plan, keys, shift, group_count, data.draw(st.booleans()))


@pytest.mark.parametrize("device", ["interpreter", "interpreter:portable", CUDA])
@pytest.mark.parametrize(("dtype", "shift", "group_count"), [("int16", 0, 300), ("uint64", 62, 4), ("int8", 2, 20)])
def test_sorted_keys_are_read_again_where_no_kernel_can_run_the_hook(device, dtype, shift, group_count):
    def plan(problem, traits):
        pieces = plan_merges(Sort(*problem.sort[:4]), BlockShape(SlabLayout(8, 128), 128))
        return with_offsets(problem, pieces, replace(traits, processors=1))

    check_grouping(device, plan, make_keys(9000, dtype, "clustered"), shift, group_count, has_indices=False)


@pytest.mark.parametrize("device", ["interpreter", CUDA])
@pytest.mark.parametrize(("length", "group_count"), [(1, 2), (33, 3), (2049, 5), (9000, 8), (300, 9000)])
def test_the_planned_shapes_group(device, length, group_count):
    check_grouping(device, gpu.plan_grouping, make_keys(length, "int16"), 12, group_count)


@pytest.mark.parametrize("length", [1, 100, 160, 5000, 8192, 8193, 65536])
@pytest.mark.parametrize("has_indices", [False, True])
def test_offsets_by_group_take_no_launch_of_their_own(length, has_indices):
    keys, values, indices, offsets = (RowArray(dtype, Address(slot)) for slot, dtype in enumerate((S32, S32, S64, S64)))
    sort = Sort(Rows(length), keys, False, values, indices if has_indices else None)
    assert len(gpu.plan_grouping(Grouping(sort, 0, offsets, 256), H100).launches) == len(
        gpu.plan_sort(sort, H100).launches
    )


@pytest.mark.parametrize("device", ["interpreter", "interpreter:portable", "cpu", CUDA])
@pytest.mark.parametrize("length", [2048, 2049])
@pytest.mark.parametrize("shift", [0, 10, 15])
def test_runs_may_start_on_either_side_of_a_tile(device, length, shift):
    """The keys are all the numbers up to the length, so with a shift of 10 a run starts just where a tile does."""
    keys = np.random.default_rng(0).permutation(length).astype("uint16")
    with lw.use(device):
        offsets = lw.sort_and_group(keys, shift=shift, indices=False)[2]
    assert offsets.tolist() == [*range(0, length, 1 << shift), length]
