"""Concat and split on a GPU, by whichever kernel the planner picks, in the interpreter."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.schedules import Guarded, placed, run_schedule, view_of
from support.views import check_random_concat, pick

import lanewise as lw
from lanewise.formula.typed import move
from lanewise.kernels.concat.planner import plan_concat
from lanewise.problem.maps import Map
from lanewise.targets.cuda.traits import H100
from lanewise.targets.interpreter.device import Interpreter

# With one multiprocessor to fill, small problems get the tiles that large ones get on the whole GPU.
ONE_PROCESSOR = Interpreter("one processor", dataclasses.replace(H100, processors=1))
seeds = st.integers(0, 2**32)


@settings(max_examples=100)
@given(seeds)
def test_any_pieces_join_and_split_rightly(seed):
    check_random_concat(ONE_PROCESSOR, seed, 40_000)


def check_concat(arrays, dtype):
    expected = np.concatenate(arrays, 1).astype(dtype)
    result = Guarded(expected.shape, dtype)
    whole, ends = view_of(result.array, len(arrays)), np.cumsum([array.shape[1] for array in arrays]).tolist()
    pieces = [
        Map(move(view.dtype, whole.dtype), (view,), (whole.slice(1, end - view.shape[1], end),))
        for view, end in zip(map(view_of, arrays, range(len(arrays))), ends)
    ]
    schedule = plan_concat(pieces, whole, 1, ONE_PROCESSOR.traits)
    run_schedule(ONE_PROCESSOR, schedule, arrays, [result.array])
    np.testing.assert_array_equal(result.checked(), expected)
    return schedule


@pytest.mark.parametrize(
    ("rows", "lengths", "launches"),
    [
        (9, [1 + piece % 7 for piece in range(400)], 1),
        (9, [1 + piece % 7 for piece in range(1100)], 3),
        (1, [20_480, 30_001, 17_000, 16_384, 50_003], 1),
        (20, [2048, 3001, 1600, 4096], 1),
        (9001, [1, 1, 1], 1),
        (777, [31, 19, 70], 1),
        (3, [16, 1001, 17, 333], 1),
    ],
    ids=["hundreds", "beyond the table", "long", "wide", "planes", "narrow", "few rows"],
)
def test_like_inputs_share_a_launch(rows, lengths, launches):
    random = np.random.default_rng(rows)
    arrays = [placed(random.integers(0, 255, (rows, length), np.uint8), length % 5) for length in lengths]
    assert len(check_concat(arrays, np.uint8).launches) == launches


@settings(max_examples=25)
@given(seeds)
def test_a_few_rows_of_misaligned_pieces_share_a_launch(seed):
    random = np.random.default_rng(seed)
    source, target = (pick(random, ("uint8", "uint16", "uint32")) for _ in range(2))
    rows, lengths = pick(random, (1, 2, 7, 15)), [521, *random.integers(16, 90, random.integers(1, 12)).tolist()]
    arrays = [placed(random.integers(0, 255, (rows, n)).astype(source), n % 4 * 4) for n in lengths]
    assert len(check_concat(arrays, target).launches) == 1


@pytest.mark.parametrize(("rows", "last", "is_direct"), [(2, 670, False), (3, 670, True), (3, 671, False)])
def test_wide_pieces_need_a_few_rows_to_pay_for_a_search(rows, last, is_direct):
    arrays = [placed(np.arange(rows * n, dtype=np.uint32).reshape(rows, n)) for n in (521, 333, last)]
    (launch,) = check_concat(arrays, "uint32").launches
    assert ("in units" in str(launch.detail)) == is_direct


def test_wide_strides_give_the_same_results(monkeypatch):
    monkeypatch.setattr("lanewise.kernels.copy.gpu.plan.NARROW_REACH", 0)
    monkeypatch.setattr("lanewise.kernels.concat.gpu.direct_plan.NARROW_SPAN", 0)
    for seed in range(15):
        check_random_concat(ONE_PROCESSOR, seed, 20_000)


@pytest.mark.parametrize(("count", "dtype"), [(4, "u1"), (2, "u1"), (4, "f2"), (2, "f4")])
@pytest.mark.parametrize("misalignment", [0, 4])
def test_planes_that_make_a_word_are_packed(count, dtype, misalignment):
    planes = list(np.random.default_rng(0).integers(0, 256, (count, 37, 101)).astype(dtype))
    planes[1] = np.broadcast_to(planes[1][:, :1], planes[1].shape)
    out = Guarded((37, 101, count), dtype, misalignment)
    with lw.use("interpreter"):
        plan = lw.plan(lw.stack, planes, -1, out=out.array)
    plan()
    assert ("pieces" in str(plan)) == bool(misalignment % (count * out.array.itemsize))
    np.testing.assert_array_equal(out.checked(), np.stack(planes, -1))
