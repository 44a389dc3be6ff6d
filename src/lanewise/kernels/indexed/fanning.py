"""Values that go to a few places each, as a token does to its experts: they are made once, and stored several times.

For tokens of shape (T, 1, D) and places of shape (T, k), the problem of shape (T, k, D) with one result becomes one of
shape (T, 1, D) with k results, whose indices are the columns of the places.
"""

from __future__ import annotations

from functools import partial
from math import prod

from lanewise.core.view import View
from lanewise.formula.tracing import repeated
from lanewise.problem import Problem, QuantisedStore
from lanewise.problem.maps import stores_of, terms_of, with_views

_MOST_STORES = 16
# On an H200, 4096 rows to eight places each in FP8 took 1.16 times a copy's time.
_LEAST_ELEMENTS = 1 << 20  # fewer leave the device idle as it is, and each number of places is a kernel


def fanned_out(problem: Problem) -> Problem:
    """Of a problem with plain inputs and stores, whose places may be written in any order."""
    written, axis = _written(problem), len(problem.shape) - 2
    if axis < 1 or prod(problem.shape) < _LEAST_ELEMENTS or not all(view.lookup for view in written):
        return problem
    while axis and not all(_is_repeated(view._replace(lookup=None), axis) for view in written):
        axis -= 1  # to the last axis of the indices
    count = problem.shape[axis]
    if not (axis and count > 1 and count * len(problem.outputs) <= _MOST_STORES and _has_same_values(problem, axis)):
        return problem
    parts = [partial(View.slice, axis=axis, start=place, stop=place + 1) for place in range(count)]
    outputs = [output for part in parts for output in with_views(problem, written=part).outputs]
    shape = (*problem.shape[:axis], 1, *problem.shape[axis + 1 :])
    once = with_views(problem, read=parts[0])
    return once._replace(shape=shape, formula=repeated(problem.formula, count), outputs=tuple(outputs))


def _written(problem: Problem) -> list[View]:
    stores = stores_of(problem)
    tables = [table for store in stores if isinstance(store, QuantisedStore) for table in store.tables]
    return [*(store.view for store in stores), *(each.indexed if each.view.lookup else each.view for each in tables)]


def _is_repeated(view: View, axis: int) -> bool:
    is_found_alike = not view.lookup or _is_repeated(view.lookup.indices, axis)
    return is_found_alike and not any(stride for _, stride in view.digits[axis])


def _has_same_values(problem: Problem, axis: int) -> bool:
    """All along the axis."""
    spans = [store.spans[axis] for store in stores_of(problem) if isinstance(store, QuantisedStore)]
    is_used = axis - len(problem.shape) in problem.axes_of_steps or problem.has_reduced_results
    return not is_used and set(spans) <= {1} and all(_is_repeated(view, axis) for view in terms_of(problem)[0])
