"""The GPU's plain sort of bytes."""

import numpy as np
import pytest
from support.row_arrays import row_array, rows_of
from support.schedules import Guarded, placed, run_schedule, traits_of
from support.sorting import KEY_TYPES, assert_sorted, make_keys, numpy_type, stable_order

from lanewise.kernels.sort.gpu import counting_sort
from lanewise.kernels.sort.problem import Sort


def check_counting_sort(device, keys, descending=False, misalignment=0, *, in_place=False):
    guard = Guarded(keys.shape, keys.dtype, misalignment)
    guard.array[...] = keys if in_place else guard.array
    values = row_array(guard.array, 1)
    sort = Sort(rows_of(keys), values if in_place else row_array(keys, 0), descending, values)
    schedule = counting_sort.plan_counting_sort(sort, traits_of(device))
    run_schedule(device, schedule, [keys], [guard.array], filled=not in_place)
    assert_sorted(guard.checked(), np.take_along_axis(keys, stable_order(keys, -1, descending), -1))
    return schedule


@pytest.mark.parametrize("dtype", [name for name in KEY_TYPES if numpy_type(name).itemsize == 1])
def test_bytes_are_counted_and_keep_their_bit_patterns(nvidia, dtype):
    check_counting_sort(nvidia, placed(make_keys((3, 4099), dtype), 5), False, 9)
    check_counting_sort(nvidia, make_keys((2, 4111), dtype, "few"), True, in_place=True)


@pytest.mark.parametrize("in_place", [False, True])
def test_the_spans_of_a_long_row_of_bytes_are_counted_together(gpu, in_place, monkeypatch):
    monkeypatch.setattr(counting_sort, "LONE_LENGTH", 0)
    keys = make_keys((2, 2 * counting_sort.SHORTEST_SPAN + 3), "float8_e4m3fn")
    assert len(check_counting_sort(gpu, keys, True, 1, in_place=in_place).launches) > 1


def test_positions_of_64_bits(nvidia, monkeypatch):
    monkeypatch.setattr("lanewise.blocks.rows.WIDE_LENGTH", 0)
    check_counting_sort(nvidia, make_keys(14001, "float8_e5m2"))
