"""The GPU's row kernels, in shapes small enough for the interpreter, which also finds races and stray accesses."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import sorting
from support.schedules import Guarded, run_schedule, traits_of
from support.sorting import DISTRIBUTIONS, KEY_TYPES, assert_same_bits, assert_sorted, make_keys

from lanewise.core.dtypes import U32, named
from lanewise.ir import Address, Schedule
from lanewise.kernels.sort.problem import Rows, Segments, Sort, Strip, TopK
from lanewise.kernels.sort.rows import planner, shapes
from lanewise.kernels.sort.rows.buckets import plan_buckets
from lanewise.kernels.sort.rows.launches import Shape, sort_rows
from lanewise.kernels.sort.rows.merges import plan_merges
from lanewise.kernels.sort.segments.planner import plan_in_shapes, plan_segments
from lanewise.kernels.sort.slabs import Block
from lanewise.targets.cuda.traits import H100
from lanewise.targets.interpreter import Interpreter
from lanewise.targets.opencl.traits import PORTABLE

EIGHT_LANES = Interpreter("eight", replace(PORTABLE, name="eight", lanes=8, has_shuffles=True, local_bytes=16 << 10))
WAITING = Interpreter("waiting", H100, waiting_groups=3)
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
MODELS = ("interpreter", "interpreter:portable", EIGHT_LANES)
CARRIES = (None, "int64", "int32", "uint8", "uint64")  # signed for indices, unsigned for a payload
LAYOUTS = ("rows", "misaligned", "columns", "stepped")


@pytest.fixture(params=["interpreter", "opencl", CUDA])
def gpu(request):
    return request.param


@pytest.fixture(autouse=True)
def busy_device(monkeypatch):
    """Few keys would else get only the shapes for an idle device, which the tests of the public calls meet."""
    monkeypatch.setattr(shapes, "IDLE_KEYS", 0)


class Output:
    """A guarded array in one of the layouts."""

    def __init__(self, shape, dtype, layout):
        whole = {"columns": shape[::-1], "stepped": (*shape, 2)}.get(layout, shape)
        self._guarded = Guarded(whole, dtype, np.dtype(dtype).itemsize * (layout == "misaligned"))
        array = self._guarded.array
        self.array = array.T if layout == "columns" else array[..., 0] if layout == "stepped" else array
        self._between = array[..., 1] if layout == "stepped" else np.zeros(0)
        self._before = self._between.tobytes()

    def checked(self):
        self._guarded.checked()
        assert self._between.tobytes() == self._before
        return self.array


def laid_out(array, layout):
    output = Output(array.shape, array.dtype, layout)
    output.array[...] = array
    return output


def run_sort(device, plan, keys, descending=False, carry=None, layouts=("rows", "rows"), offsets=None):
    """The sorted keys, what they carried, and the payload. With one layout the sort is in place."""
    payload = make_keys(keys.shape, carry or "uint8", seed=1)
    inputs = [laid_out(array, layouts[0]) for array in (keys, payload)]
    outputs = (
        inputs if len(layouts) == 1 else [Output(keys.shape, array.dtype, layouts[1]) for array in (keys, payload)]
    )
    arrays = [operand.array for operand in (*inputs, *outputs)]
    strips = [strip(array, slot) for slot, array in enumerate(arrays, 1)]
    strips = strips[2:] * 2 if outputs is inputs else strips
    sort = Sort(rows_of(keys), strips[0], descending, strips[2])
    if carry:
        carried = {"indices": strips[3]} if carry[0] == "i" else {"payload": strips[1], "sorted_payload": strips[3]}
        sort = sort._replace(**carried)
    if offsets is not None:
        sort = sort._replace(segments=Segments(strip(offsets, 0), len(offsets) - 1))
    given = [np.zeros(1) if offsets is None else offsets, *arrays[:2]]
    run_schedule(device, plan(sort, traits_of(device)), given, arrays[2:], filled=False)
    return *(output.checked() for output in outputs), payload


def strip(array, slot):
    step, *strides = (stride // array.itemsize for stride in array.strides[::-1])
    return Strip(named(array.dtype.name), Address(slot), step, tuple(strides), array.ctypes.data % 16)


def rows_of(keys):
    return Rows(keys.shape[-1], keys.shape[:-1][::-1])


def check_sort(device, plan, keys, descending=False, carry=None, layouts=("rows", "rows"), offsets=None):
    values, carried, payload = run_sort(device, plan, keys, descending, carry, layouts, offsets)
    if offsets is None:
        order = sorting.stable_order(keys, -1, descending)
    else:
        order = sorting.segmented_order(keys, offsets, descending)
    (assert_same_bits if carry else assert_sorted)(values, np.take_along_axis(keys, order, -1))
    if carry:
        assert np.array_equal(carried, order if carry[0] == "i" else np.take_along_axis(payload, order, -1))


def in_shape(plan, shape):
    return lambda sort, _: plan(sort, shape)


def plan_whole(sort, shape):
    return Schedule((sort_rows(sort, shape),))


def draw_keys(data, shape):
    return make_keys(shape, data.draw(st.sampled_from(KEY_TYPES)), data.draw(st.sampled_from(DISTRIBUTIONS)))


def draw_call(data, carries=CARRIES):
    layouts = st.lists(st.sampled_from(LAYOUTS), min_size=1, max_size=2)
    return data.draw(st.tuples(st.booleans(), st.sampled_from(carries), layouts))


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
    assume(16 * block.capacity <= traits_of(model).local_bytes)
    check_sort(model, in_shape(plan_whole, shape), draw_keys(data, (*outer, length)), *draw_call(data))


@given(block=blocks(), dtype=st.sampled_from(["bfloat16", "int16", "uint8", "float8_e4m3fn"]), data=st.data())
def test_narrow_keys_of_two_rows_share_a_word(block, dtype, data):
    shape = Shape(replace(block, is_paired=True), max(block.row_threads, 32))
    length = data.draw(st.sampled_from([block.capacity, block.capacity // 2 + 1]))
    keys = make_keys((data.draw(st.integers(1, shape.rows + 1)), length), dtype)
    check_sort("interpreter", in_shape(plan_whole, shape), keys, *draw_call(data, [None]))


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
                assert sum(sorting.shelf_sizes) <= traits.local_bytes
                assert sorting.threads <= traits.group_threads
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


@given(length=st.integers(129, 700), rows=st.sampled_from([(), (3,), (2, 2)]), data=st.data())
def test_buckets_fit_whatever_the_keys(length, rows, data):
    plan = in_shape(
        partial(
            plan_buckets,
            bucket=Shape(Block(data.draw(st.sampled_from([2, 16])), 32), 32),
            waits=data.draw(st.booleans()),
        ),
        Shape(Block(4, 32), 32),
    )
    check_sort("interpreter", plan, draw_keys(data, (*rows, length)), *draw_call(data))


@pytest.mark.parametrize("distribution", ["few", "reversed"])
def test_buckets_of_as_many_runs_as_there_are_lanes(distribution):
    plan = in_shape(partial(plan_buckets, bucket=Shape(Block(4, 64), 64)), Shape(Block(8, 32), 32))
    check_sort("interpreter", plan, make_keys(32 * 256, "float32", distribution), carry="int64")


def plan_tiny_segments(sort, traits):
    """One processor gives a group several segments."""
    return plan_in_shapes(sort, Shape(Block(2, 8, 2), 64), Shape(Block(4, 64), 64), replace(traits, processors=1))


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


def test_long_segments_that_overflow_their_table_are_left_out():
    """Offsets out of order name the same keys again and again. All are equal, so their writes agree."""
    keys = np.ones(5000, "int8")
    values, *_ = run_sort("interpreter", plan_tiny_segments, keys, offsets=np.array([0, 5000, 0, 300] * 12))
    assert np.array_equal(values, keys)


@pytest.mark.parametrize("traits", [H100, PORTABLE], ids=lambda traits: traits.name)
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "int64"])
def test_segments_take_a_copy_of_the_keys_and_little_more(traits, dtype):
    keys, indices, offsets = (
        strip(np.zeros(1, kind), slot) for slot, kind in enumerate((sorting.numpy_type(dtype), "i8", "i8"))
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


def test_overlapping_segments_overfill_no_list():
    # Rival writes of equal keys are no race, which leaves the interpreter to look for stray accesses alone.
    keys, offsets = make_keys(100, "int32", "equal"), np.tile([0, 100, 30, 37], 200)
    values, *_ = run_sort("interpreter", plan_tiny_segments, keys, offsets=offsets)
    assert np.array_equal(values, keys)


def check_topk(device, keys, k, largest=True, index_dtype="int64", layouts=("rows", "rows"), lengths=None):
    source = laid_out(keys, layouts[0]).array
    values, indices = (Output((*keys.shape[:-1], k), dtype, layouts[-1]) for dtype in (keys.dtype, index_dtype))
    strips = [strip(array, slot) for slot, array in ((0, source), (2, values.array), (3, indices.array))]
    problem = TopK(rows_of(keys), strips[0], k, *strips[1:], largest)
    if lengths is not None:
        problem = problem._replace(lengths=strip(lengths[..., None], 1))
    schedule, given = planner.plan_short_topk(problem, traits_of(device)), np.zeros(1) if lengths is None else lengths
    run_schedule(device, schedule, [source, given], [values.array, indices.array], filled=False)
    expected = sorting.expected_topk(keys, k, -1, largest, None if lengths is None else np.maximum(lengths, 0))
    assert_same_bits(values.checked(), expected[0])
    assert np.array_equal(indices.checked(), expected[1])


@pytest.mark.parametrize("model", MODELS, ids=["H100", "portable", "eight lanes"])
@given(
    length=st.sampled_from([1, 5, 16, 24, 60, 200, 256, 700]), rows=st.sampled_from([(), (19,), (3, 2)]), data=st.data()
)
def test_topk_is_the_head_of_the_stable_order(model, length, rows, data):
    k = min(length, data.draw(st.sampled_from([1, 2, 3, 8, 16, 17, 32, 33, length])))
    largest, index_dtype, layouts = draw_call(data, ["int32", "int64"])
    lengths = np.random.default_rng(k).integers(-2, length + 3, rows, index_dtype) if data.draw(st.booleans()) else None
    check_topk(model, draw_keys(data, (*rows, length)), k, largest, index_dtype, layouts, lengths)


@pytest.mark.parametrize(
    ("length", "dtype", "k"), [(1025, "float32", 32), (5000, "int64", 5), (3000, "int8", 300), (4000, "uint64", 100)]
)
def test_topk_of_a_row_that_spans_several_sets_of_lanes(length, dtype, k):
    check_topk("interpreter", make_keys((3, length), dtype, "few"), k, lengths=np.array([length, 3, length - 900]))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_compiled_topk_breaks_ties_by_position(gpu, distribution):
    check_topk(gpu, make_keys((40, 256), "float32", distribution), 8, lengths=np.arange(40) * 7)
