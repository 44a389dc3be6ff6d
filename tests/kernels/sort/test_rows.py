"""The GPU's row kernels, in shapes small enough for the interpreter, which also finds races and stray accesses."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.schedules import traits_of
from support.sorting import make_keys
from support.strips import (
    CUDA,
    EIGHT_LANES,
    MODELS,
    check_sort,
    draw_call,
    draw_keys,
    in_shape,
    plan_whole,
    strip,
)

from lanewise.core.dtypes import U32
from lanewise.ir import Address
from lanewise.kernels.sort.problem import Rows, Sort
from lanewise.kernels.sort.rows import planner, shapes
from lanewise.kernels.sort.rows.buckets import plan_buckets
from lanewise.kernels.sort.rows.launches import Shape
from lanewise.kernels.sort.rows.merges import plan_merges
from lanewise.kernels.sort.slabs import Block
from lanewise.targets.cuda.traits import H100
from lanewise.targets.opencl.traits import PORTABLE


@pytest.fixture(params=["interpreter", "opencl", CUDA])
def gpu(request):
    return request.param


@pytest.fixture(autouse=True)
def busy_device(monkeypatch):
    """Few keys would else get only the shapes for an idle device, which the tests of the public calls meet."""
    monkeypatch.setattr(shapes, "IDLE_KEYS", 0)


@st.composite
def blocks(draw):
    height = draw(st.sampled_from([1, 2, 4, 8, 12, 16]))
    chunk = draw(st.sampled_from([chunk for chunk in (1, 2, 4) if height % chunk == 0]))
    row_threads, shuffled = (draw(st.sampled_from([1, 2, 4, 8, 16, 32, 64, 128])) for _ in range(2))
    return Block(height, row_threads, chunk, shuffled, draw(st.integers(0, 6)))


@pytest.mark.parametrize("model", MODELS, ids=["H100", "portable", "eight lanes"])
@given(block=blocks(), data=st.data())
def test_any_block_sorts_any_rows_that_fit(model, block, data):
    shape = Shape(block, max(block.row_threads, 64 if block.height < 8 else 32))
    length = data.draw(st.sampled_from([block.capacity, block.capacity // 2 + 1, max(block.capacity - 4, 1)]))
    outer = data.draw(st.sampled_from([(), (shape.rows + 1,), (3, 2), (2, 3, 5)]))
    assume(16 * block.capacity <= traits_of(model).shared_bytes)
    check_sort(model, in_shape(plan_whole, shape), draw_keys(data, (*outer, length)), *draw_call(data))


@given(block=blocks(), dtype=st.sampled_from(["bfloat16", "int16", "uint8", "float8_e4m3fn"]), data=st.data())
def test_narrow_keys_of_two_rows_share_a_word(block, dtype, data):
    shape = Shape(replace(block, is_paired=True), max(block.row_threads, 32))
    length = data.draw(st.sampled_from([block.capacity, block.capacity // 2 + 1]))
    keys = make_keys((data.draw(st.integers(1, shape.rows + 1)), length), dtype)
    check_sort("interpreter", in_shape(plan_whole, shape), keys, *draw_call(data, [None]))


@pytest.mark.parametrize(
    ("model", "block"),
    [("interpreter", Block(4, 8)), ("interpreter", Block(2, 64)), ("interpreter:portable", Block(4, 8))],
    ids=["lanes", "group", "portable"],
)
@pytest.mark.parametrize("descending", [False, True])
def test_small_integers_end_their_passes_early_unless_one_is_large(model, block, descending):
    shape = Shape(block, 128)
    keys = np.random.default_rng(0).integers(0, 9, (3 * shape.rows, block.capacity - 3))
    keys[shape.rows, -1], keys[-1, 0] = 1 << 30, -1 << 60
    check_sort(model, in_shape(plan_whole, shape), keys, descending, "int64")


@pytest.mark.parametrize("carry", [None, "int64"])
@pytest.mark.parametrize("length", [1, 3, 17, 32, 33, 100, 128, 129, 1024, 1025, 3000, 8192, 8193])
@pytest.mark.parametrize("gpu", ["interpreter", CUDA])
def test_the_planned_shapes_sort(gpu, length, carry):
    keys = make_keys((130 if length < 200 else 3 if length < 8000 else 1, length), "float32", "clustered")
    check_sort(gpu, planner.plan_rows, keys, carry=carry)


@pytest.mark.parametrize(
    ("length", "dtype", "carry"), [(30, "int32", "int64"), (200, "float16", None), (600, "uint64", None)]
)
def test_compiled_kernels_sort(gpu, length, dtype, carry):
    check_sort(gpu, planner.plan_rows, make_keys((5, length), dtype), True, carry)


@pytest.mark.parametrize("traits", [H100, PORTABLE, EIGHT_LANES.traits], ids=lambda traits: traits.name)
def test_lengths_fall_into_few_classes_with_little_padding(traits):
    needs = shapes.Needs(traits, (U32,))
    fitted = {length: needs.fit(length, needs.heights(length, 1 << 30)) for length in range(9, 2049)}
    assert len(set(fitted.values())) <= 24
    assert all(shape.block.capacity < 1.5 * length for length, shape in fitted.items())


@pytest.mark.parametrize("traits", [H100, PORTABLE, EIGHT_LANES.traits], ids=lambda traits: traits.name)
@pytest.mark.parametrize(
    ("dtype", "carry"), [("float32", None), ("int64", None), ("int8", "int32"), ("int32", "uint64")]
)
def test_no_plan_asks_for_more_than_the_device_has(traits, dtype, carry):
    keys, carried = (strip(np.zeros((2, 2), kind), 0) for kind in (dtype, carry or "int8"))
    for length in (size * 2**power for power in range(3, 15) for size in (3, 4, 5)):
        for strides, step in (((length,), 1), ((1,), 4096)):
            source, extra = (each._replace(strides=strides, step=step) for each in (keys, carried))
            sort = Sort(Rows(length, (4096,)), source, values=source._replace(address=Address(1)))
            if carry:
                sort = sort._replace(
                    **{"indices": extra} if carry[0] == "i" else {"payload": extra, "sorted_payload": extra}
                )
            schedule = planner.plan_rows(sort, traits)
            if schedule and len(schedule.launches) == 1:
                sorting = schedule.launches[0].spec.sorting
                assert sum(sorting.shelf_sizes) <= traits.shared_bytes
                assert sorting.threads <= traits.block_threads
                assert not schedule.scratch_bytes
            assert schedule or length > 512


@given(length=st.integers(1, 3000), rows=st.sampled_from([(), (3,), (2, 2)]), data=st.data())
def test_merges_sort_any_count_with_no_scratch(length, rows, data):
    plan = in_shape(plan_merges, Shape(Block(2, 32), 32))
    check_sort("interpreter", plan, draw_keys(data, (*rows, length)), *draw_call(data, [None]))
    assert not plan(Sort(Rows(length), *(strip(np.zeros(1), 0), False, strip(np.zeros(1), 0))), H100).scratch_bytes


@pytest.mark.parametrize("length", [64 * 16, 64 * 16 + 1, 64 * 32 + 65, 64 * 256 + 1])
def test_half_merges_join_in_at_long_spans(gpu, length):
    check_sort(gpu, in_shape(plan_merges, Shape(Block(2, 32), 32)), make_keys(length, "uint64"), layouts=["rows"])


@settings(max_examples=16)
@given(length=st.integers(129, 700), rows=st.sampled_from([(), (3,), (2, 2)]), data=st.data())
def test_buckets_fit_whatever_the_keys(length, rows, data):
    plan = in_shape(
        partial(
            plan_buckets,
            bucket=Shape(Block(data.draw(st.sampled_from([2, 8])), 32), 32),
            waits=data.draw(st.booleans()),
        ),
        Shape(Block(4, 32), 32),
    )
    check_sort("interpreter", plan, draw_keys(data, (*rows, length)), *draw_call(data))


@pytest.mark.parametrize("distribution", ["few", "reversed"])
def test_buckets_of_as_many_runs_as_there_are_lanes(distribution):
    plan = in_shape(partial(plan_buckets, bucket=Shape(Block(4, 64), 64)), Shape(Block(8, 32), 32))
    check_sort("interpreter", plan, make_keys(32 * 256, "float32", distribution), carry="int64")
