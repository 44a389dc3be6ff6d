"""Copies through temporaries, before and after a schedule."""

import numpy as np
import pytest
from support.schedules import Guarded, run_schedule, traits_of, view_of

from lanewise.core.dtypes import F32, U4
from lanewise.core.view import strided
from lanewise.ir import Pass, Schedule, Temporary
from lanewise.kernels.copy.planner import plan_copy
from lanewise.kernels.temporaries import Temporaries


def test_nested_temporaries_keep_apart_and_are_counted():
    traits = traits_of("interpreter")
    inputs = [np.arange(35, dtype=np.int16).reshape(5, 7) * factor for factor in (1, -3)]
    outputs = [Guarded((5, 7), np.int16) for _ in inputs]
    a, b, new_a, new_b = (view_of(array, slot) for slot, array in enumerate(inputs + [each.array for each in outputs]))
    outer, inner = Temporaries(plan_copy, traits), Temporaries(plan_copy, traits)
    copies = [
        plan_copy(
            inner.copy_of(b, "b"), inner.stand_in_for(outer.stand_in_for(new_b, "new b"), "wide", dtype=F32), traits
        ),
        plan_copy(outer.copy_of(a, "a by columns", order=(1, 0)), new_a, traits),
    ]
    schedule = outer.around(inner.around(Schedule.chain(copies)))
    run_schedule("interpreter", schedule, inputs, [each.array for each in outputs])
    assert all(np.array_equal(output.checked(), array) for output, array in zip(outputs, inputs))
    sizes = {"new b": 70, "a by columns": 70, "b": 70, "wide": 140}
    assert schedule.temporaries == tuple(Temporary(*each) for each in sizes.items())
    assert schedule.passes == tuple(Pass(size, size) for size in sizes.values())


def test_a_schedule_that_needs_none_is_left_alone():
    schedule = Schedule(scratch_bytes=5)
    assert Temporaries(plan_copy, traits_of("interpreter")).around(schedule) is schedule


@pytest.mark.parametrize("count", [7, 8])
def test_a_stand_in_for_4_bit_elements_is_packed_without_a_second_temporary(count):
    temporaries = Temporaries(plan_copy, traits_of("interpreter"))
    temporaries.stand_in_for(strided(U4, (3, count)), "a byte an element")
    schedule = temporaries.around(Schedule())
    assert (len(schedule.launches), len(schedule.temporaries)) == (1, 1)
