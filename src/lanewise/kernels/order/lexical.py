"""`lexsort`: a stable sort for each key, from the least significant on. Each carries the indices so far along."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.core.dtypes import S32, S64
from lanewise.core.traits import Traits
from lanewise.core.view import Indexing, View
from lanewise.ir import Schedule
from lanewise.kernels.copy.planner import plan_copy
from lanewise.kernels.indexed.planner import Router
from lanewise.kernels.temporaries import Temporaries
from lanewise.problem import Selected
from lanewise.problem.maps import as_bits, copying, selecting
from lanewise.problem.ordering import Lexical


def plan_lexical(keys: Sequence[View], output: Lexical, traits: Traits, plan: Router) -> Schedule:
    (result, axis), (first, *later) = output, keys
    if not result.size:
        return Schedule()
    if not later:
        return plan(selecting([first], Selected(axis, False, indices=result)), traits)
    temporaries, shape = Temporaries(plan_copy, traits), result.shape
    layout, index_type = sorted(range(len(shape)), key=lambda each: each == axis), S32 if shape[axis] < 1 << 31 else S64
    orders = [temporaries.array(index_type, shape, "the order by the keys so far", layout) for _ in range(2)]
    gathered = {
        raw: temporaries.array(raw, shape, "a key in that order", layout)
        for raw in dict.fromkeys(key.dtype.raw for key in later)
    }
    problems = [selecting([first], Selected(axis, False, indices=orders[0]))]
    for key in later:
        bits, key_in_order = as_bits(key), gathered[key.dtype.raw]
        bits = temporaries.copy_of(bits, "a plain copy of a key") if bits.strides is None else bits
        problems.append(copying(bits.along(axis, orders[0], Indexing((axis,), is_along=True)), key_in_order))
        pairs = [key_in_order._replace(dtype=key.dtype), orders[0]]
        problems.append(selecting(pairs, Selected(axis, False, values=orders[1])))
        orders.reverse()
    problems.append(copying(orders[0], result))
    return temporaries.around(Schedule.chain([plan(problem, traits) for problem in problems]))
