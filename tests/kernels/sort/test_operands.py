"""Copies through scratch, which are made for some of the rows at a time where they would take too much."""

import numpy as np
import pytest
from support.problems import sorting
from support.schedules import Guarded, run_schedule, traits_of, view_of
from support.sorting import assert_same_bits, make_keys, stable_order

from lanewise.kernels.plan import plan
from lanewise.kernels.sort.operands import in_parts


@pytest.mark.parametrize("shape", [(100, 70), (3, 100, 5)])
def test_rows_are_sorted_in_parts_that_keep_the_limit(shape):
    keys, axis, traits = make_keys(shape, "float32"), len(shape) - 2, traits_of("cpu")
    values, indices = Guarded(shape, "float32"), Guarded(shape, "int64")
    views = [view_of(array, slot) for slot, array in enumerate((keys, values.array, indices.array))]

    def plan_part(keys, values, indices):
        return plan(sorting(axis, keys, keys=values, indices=indices), traits)

    limit = plan_part(*views).scratch_bytes // 2
    schedule = in_parts(plan_part, views, axis, limit)
    assert 0 < schedule.scratch_bytes <= limit
    run_schedule("cpu", schedule, [keys], [values.array, indices.array])
    order = stable_order(keys, axis)
    assert_same_bits(indices.checked(), order)
    assert_same_bits(values.checked(), np.take_along_axis(keys, order, axis))
