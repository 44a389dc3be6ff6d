"""The GPU's sorts of ragged segments."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import sorting
from support.row_arrays import CUDA, MODELS, check_sort, draw_call, draw_keys, row_array, run_sort
from support.sorting import make_keys

from lanewise.blocks.rows import Rows
from lanewise.ir import Address
from lanewise.kernels.sort.gpu.block.launches import BlockShape
from lanewise.kernels.sort.gpu.segments.planner import plan_in_shapes, plan_segments
from lanewise.kernels.sort.gpu.slabs import SlabLayout
from lanewise.kernels.sort.problem import Segments, Sort
from lanewise.targets.cuda.traits import H100
from lanewise.targets.interpreter import Interpreter
from lanewise.targets.opencl.traits import PORTABLE

WAITING = Interpreter("waiting", H100, waiting_blocks=3)


def plan_tiny_segments(sort, traits):
    """One processor gives a block several segments."""
    return plan_in_shapes(
        sort, BlockShape(SlabLayout(2, 8, 2), 64), BlockShape(SlabLayout(4, 64), 64), replace(traits, processors=1)
    )


@pytest.mark.parametrize("model", MODELS[:2])
@given(st.lists(st.sampled_from([0, 1, 2, 3, 8, 9, 16, 33, 128, 129, 256]), min_size=3, max_size=60), st.data())
def test_segments_sort_and_the_rest_is_copied(model, lengths, data):
    offsets = np.cumsum(lengths[:-1]).astype(data.draw(st.sampled_from(["int32", "int64"])))
    keys = draw_keys(data, sum(lengths) + 1)
    check_sort(model, plan_tiny_segments, keys, *draw_call(data), offsets)


@pytest.mark.parametrize("carry", [None, "int64"])
@pytest.mark.parametrize("gpu", ["interpreter", CUDA])
def test_segments_of_every_class_in_one_call(gpu, carry):
    offsets = np.cumsum([5, 0, 1, 8, 9, 100, 128, 129, 1024, 0, 1025, 8192, 8193, 40])
    check_sort(gpu, plan_segments, make_keys(offsets[-1] + 7, "float32"), False, carry, offsets=offsets)


@pytest.mark.parametrize("model", [WAITING, "interpreter:portable", CUDA], ids=["H100", "portable", "cuda"])
def test_long_segments_of_one_span_and_of_many(model):
    keys, offsets = make_keys(14000, "int16"), np.array([3, 1003, 1260, 10000, 10000, 10010, 13999])
    check_sort(model, plan_tiny_segments, keys, carry="int64", offsets=offsets)


@pytest.mark.parametrize("traits", [H100, PORTABLE], ids=lambda traits: traits.name)
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "int64"])
def test_segments_take_a_copy_of_the_keys_and_little_more(traits, dtype):
    keys, indices, offsets = (
        row_array(np.zeros(1, kind), slot) for slot, kind in enumerate((sorting.numpy_type(dtype), "i8", "i8"))
    )
    for power, length, is_in_place, is_stable in product(
        (22, 26, 29, 32), (1, 2, 129, 8193, 1 << 20), *[(False, True)] * 2
    ):
        values = keys if is_in_place else keys._replace(address=Address(3))
        sort = Sort(Rows(1 << power), keys, False, values, indices if is_stable else None)
        schedule = plan_segments(sort._replace(segments=Segments(offsets, (1 << power) // length)), traits)
        allowed = (2 * (keys.dtype.bytes + 8) if is_stable else keys.dtype.bytes) << power
        assert schedule.scratch_bytes <= 1.05 * allowed + (16 << 20)
        assert len(schedule.launches) <= 4 or not traits.forward_progress


def test_offsets_out_of_range_are_clamped():
    keys, plan = make_keys(200, "int32"), plan_tiny_segments
    values, *_ = run_sort("interpreter", plan, keys, offsets=np.array([-(2**40), -1, 50, 201, 2**40]))
    assert np.array_equal(values, keys[sorting.segmented_order(keys, [0, 50, 200])])


@pytest.mark.parametrize("model", [*MODELS, CUDA], ids=["H100", "portable", "eight lanes", "cuda"])
@pytest.mark.parametrize("layouts", [("rows",), ("rows", "stepped")], ids=["in place", "apart"])
@pytest.mark.parametrize("offsets", [[0, 60, 20, 80], [90, 10], [0, 700, 0, 300] * 3, [*range(0, 690, 10), 679]])
def test_offsets_that_decrease_sort_nothing_and_lose_nothing(model, layouts, offsets):
    keys = make_keys(700, "int16")
    values, carried, payload = run_sort(model, plan_tiny_segments, keys, False, "uint8", layouts, np.array(offsets))
    assert np.array_equal(values, keys) and np.array_equal(carried, payload)
