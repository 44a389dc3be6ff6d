"""The CPU's sorts under the interpreter, which sees every stray access and race, and with other CPUs' vectors."""

import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from support.problems import sorting
from support.processors import PROCESSORS
from support.schedules import Guarded, run_schedule, traits_of, view_of
from support.sorting import (
    assert_same_bits,
    assert_sorted,
    check_topk,
    make_keys,
    numpy_type,
    segmented_order,
    stable_order,
)

import lanewise as lw
from lanewise.core.dtypes import F32, F64, S64
from lanewise.core.view import strided
from lanewise.kernels.plan import plan
from lanewise.kernels.sort.cpu import counting, long_rows, pieces, planner, quicksort, short_rows, whole_rows
from lanewise.kernels.sort.cpu.words import Words
from lanewise.targets.cpu import traits as target_traits
from lanewise.targets.cpu.compiler import compile_text
from lanewise.targets.cpu.printer import print_kernel
from lanewise.targets.cpu.traits import host_traits
from lanewise.targets.interpreter import Interpreter


def check(device, keys, offsets=None, is_stable=True):
    values, indices = Guarded(keys.shape, keys.dtype), Guarded(keys.shape, np.int64)
    inputs, outputs = [keys] if offsets is None else [keys, offsets], [values.array, indices.array][: 1 + is_stable]
    views = [view_of(array, slot) for slot, array in enumerate([*inputs, *outputs])]
    results = dict(zip(("keys", "indices"), views[len(inputs) :]), segments=None if offsets is None else views[1])
    schedule = plan(sorting(keys.ndim - 1, views[0], **results), traits_of(device))
    run_schedule(device, schedule, inputs, outputs)
    order = stable_order(keys) if offsets is None else segmented_order(keys, offsets)
    assert_sorted(values.checked(), np.take_along_axis(keys, order, -1))
    if is_stable:
        assert_same_bits(indices.checked(), order)
    return [type(launch.spec).__name__ for launch in schedule.launches]


@pytest.mark.parametrize(
    ("vector_bytes", "dtype", "is_stable"),
    [(16, "float32", False), (64, "float32", False), (16, "float32", True), (32, "int64", True)],
)
def test_no_stray_access_with_either_vector_width(monkeypatch, vector_bytes, dtype, is_stable):
    monkeypatch.setattr(pieces, "SLAB_BYTES", vector_bytes * 16)
    monkeypatch.setattr(short_rows, "LONGEST_ROW", 32)
    device = Interpreter("narrow", replace(host_traits(), vector_bytes=vector_bytes))
    for shape in ((5, 3), (3, 19), (1, 83 if is_stable else 283)):
        check(device, make_keys(shape, dtype), is_stable=is_stable)


@pytest.mark.parametrize("distribution", ["random", "equal", "few"])
def test_tasks_that_share_a_row_do_not_race(monkeypatch, distribution):
    monkeypatch.setattr(long_rows, "SHARED_LENGTH", 300)
    monkeypatch.setattr(long_rows, "LEAST_BUCKET_KEYS", 80)
    kernels = check("interpreter:cpu", make_keys((1, 401), "int32", distribution), is_stable=False)
    assert kernels == ["DrawSplitters", "SplitTiles", "SortBuckets"]


def test_long_segments_are_shared_without_a_race(monkeypatch):
    monkeypatch.setattr(long_rows, "SHARED_LENGTH", 90)
    monkeypatch.setattr(long_rows, "LEAST_BUCKET_KEYS", 60)
    offsets = np.array([95, 100, 290, 380, 383])
    kernels = check("interpreter:cpu", make_keys(480, "int32"), offsets, is_stable=False)
    assert kernels == ["RaggedSegments", "DrawSplitters", "SplitTiles", "SortBuckets"]


def test_buckets_that_outgrow_their_room_are_sorted_where_they_lie(monkeypatch):
    monkeypatch.setattr(long_rows, "BUCKET_ROOM", 1)
    keys = make_keys(70003, "float32")
    assert_same_bits(lw.argsort(keys, index_dtype="int32"), stable_order(keys).astype(np.int32))


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_narrow_segments_on_both_sides_of_counting(dtype):
    least = counting.COUNTED_LENGTH[8 * numpy_type(dtype).itemsize, False]
    offsets = np.cumsum([3, least - 1, 0, least, 40])
    keys = make_keys(offsets[-1] + 50, dtype)
    expected = keys[segmented_order(keys, offsets, descending=True)]
    assert_sorted(lw.sort(keys, offsets=offsets, descending=True, out=keys), expected)


@pytest.mark.parametrize("is_stable", [False, True])
def test_counted_parts_do_not_race(monkeypatch, is_stable):
    monkeypatch.setattr(counting, "LEAST_PART", {8: 500})
    monkeypatch.setitem(counting.COUNTED_LENGTH, (8, True), 1024)
    assert check("interpreter:cpu", make_keys((1, 1101), "int8"), is_stable=is_stable) == ["CountingSort"] * 2


def test_segments_filters_and_shortlists_stay_in_bounds(monkeypatch):
    monkeypatch.setattr(planner, "CACHED_LENGTH", 2000)
    check("interpreter:cpu", make_keys(300, "float32"), np.array([3, 3, 4, 30, 290]))
    with lw.use("interpreter:cpu"):
        check_topk(make_keys((2, 2103), "float32"), 2, lengths=np.array([403, 1]))
        check_topk(make_keys((3, 303), "float32"), 20, lengths=np.array([303, 19, 5]))
        check_topk(make_keys((5, 35), "float32"), 3)


def test_rows_too_long_for_a_task_are_sorted_in_a_result_and_in_scratch(monkeypatch):
    monkeypatch.setattr(whole_rows, "LOCAL_WORK_BYTES", 0)
    keys = make_keys((7, 4999), "int64")
    assert_same_bits(lw.argsort(keys), stable_order(keys))


@pytest.mark.parametrize("depth_limit", [0, 2])
@pytest.mark.parametrize("is_stable", [False, True])
def test_heapsort_finishes_what_is_cut_too_often(monkeypatch, depth_limit, is_stable):
    arguments = quicksort.quicksort_arguments
    shallow = lambda *given: {**arguments(*given), "depth_limit": [depth_limit]}  # noqa: E731
    monkeypatch.setattr("lanewise.kernels.sort.cpu.whole_rows.quicksort_arguments", shallow)
    assert check("cpu", make_keys((2, 30001), "float32"), is_stable=is_stable) == ["WholeRows"]


@pytest.mark.parametrize(
    ("dtype", "length"), [("uint8", 1023), ("uint8", 1024), ("bool", 300001), ("float16", 1 << 18)]
)
def test_both_sides_of_counting(dtype, length):
    for descending in (False, True):
        keys = make_keys((2, length), dtype)[:, ::-1]
        expected = np.take_along_axis(keys, stable_order(keys, -1, descending), -1)
        assert_sorted(lw.sort(keys, descending=descending), expected)


@pytest.mark.parametrize(("dtype", "shape"), [("float8_e5m2", (3, 2048)), ("float16", (1, 1 << 18))])
def test_counted_pairs_keep_their_order_and_bits_in_place(dtype, shape):
    keys, payload = make_keys(shape, dtype), make_keys(shape, "int32")
    expected = [np.take_along_axis(each, stable_order(keys, -1, True), -1) for each in (keys, payload)]
    for found, wanted in zip(lw.sort_pairs(keys, payload, descending=True, out=(keys, payload)), expected):
        assert_same_bits(found, wanted)


@pytest.mark.parametrize("length", [5, 600])
def test_64_bit_keys_on_both_sides_of_the_widest_span_that_doubles_hold(length):
    for gap in (0, *((1 << 54) + (step << 31) for step in range(-4, 14)), 1 << 60):
        for low in (-(1 << 63), gap - (1 << 63)):
            keys = np.random.default_rng(0).integers(low, low + (1 << 64) - gap, length)
            keys[:4] = low + (1 << 64) - gap - 1, low, low + 1, low + (1 << 63) - gap // 2
            assert_same_bits(lw.sort(keys), np.sort(keys))


@pytest.mark.parametrize("length", [2048, 5000])
def test_64_bit_keys_whose_first_digits_tie(length):
    rng = np.random.default_rng(length)
    for high_bits, low_bits in product((0, 1, 6, 11), (0, 3, 13, 14, 38, 39, 40, 52)):
        high = rng.integers(-(1 << 63), 1 << 63, 1 << high_bits)
        keys = rng.choice(high, length) ^ rng.choice(rng.integers(0, 1 << low_bits, 50), length)
        assert_same_bits(lw.argsort(keys), stable_order(keys))


@pytest.mark.parametrize("length", [1 << 16, (1 << 16) + 1])
def test_the_last_index_that_shares_a_32_bit_word(length):
    check("cpu", make_keys((1, length), "bfloat16", "reversed"))


@pytest.mark.parametrize("length", [(1 << 29) + 1, (1 << 32) + 1])
def test_the_widest_words_of_32_bit_keys(monkeypatch, length):
    """Rows this long are beyond a test's memory, so short ones are given their words."""
    narrowest = Words.narrowest
    monkeypatch.setattr(Words, "narrowest", lambda element, _, *others: narrowest(element, length, *others))
    check("cpu", make_keys((1, 70001), "float32"))


@pytest.mark.large
@pytest.mark.parametrize("name", PROCESSORS)
def test_the_kernels_compile_for_other_processors(name):
    processor = PROCESSORS[name]
    traits = target_traits.traits_of(processor)
    for shape, keys in (((64, 32), F32), ((1, 1 << 20), F64)):
        views = [strided(dtype, shape, slot=slot) for slot, dtype in enumerate((keys, keys, S64))]
        for launch in plan(sorting(1, views[0], **dict(zip(("keys", "indices"), views[1:]))), traits).launches:
            text = compile_text(print_kernel(launch.spec.build(traits), processor), processor, as_assembly=True)
            assert not re.search(rb"^\s*(callq?|bl)\s", text, re.MULTILINE), "nothing would provide a library function"
