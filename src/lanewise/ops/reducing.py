"""sum, mean, max, min, argmax, argmin and cumsum: each is a formula of one step."""

from __future__ import annotations

from functools import lru_cache

from lanewise.formula.reductions import reduction
from lanewise.formula.shapes import Broadcast, resolve
from lanewise.formula.tracing import Formula, trace
from lanewise.ops.chain import default_types
from lanewise.ops.job import Job, Operand, array, states
from lanewise.problem import Problem, Store


@states
def reduce(
    job: Job, name: str, axes: tuple[int, ...] | None, keepdims: bool, dtype: object, x: Operand, out: Operand
) -> Problem:
    x = array(x, "x")
    formula, (reduced,) = resolve(_formula(name, axes), Broadcast.of(x.shape, [x.shape]))
    (default,), rank = default_types(job, formula, [x]), len(x.shape)
    shape = [1 if axis in reduced else x.shape[axis] for axis in range(-rank, 0) if keepdims or axis not in reduced]
    view = job.result(out, shape, default, dtype=dtype, in_place=() if reduced else [x])
    leading = len(view.shape) - len(shape)  # that the values broadcast against
    for axis in () if keepdims else reduced:
        view = view.insert_axis(leading + axis + rank)
    return Problem(x.shape, formula, (x,), (Store(view, default, axes=reduced),), job.typing)


@lru_cache(maxsize=256)
def _formula(name: str, axes: tuple[int, ...] | None) -> Formula:
    return trace(lambda x: reduction(name, x, axes), 1)
