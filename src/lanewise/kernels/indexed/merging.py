"""Two axes as one, where some inputs are broadcast along the inner one.

A launch takes one axis as its rows and the others as a batch. For a table of shape (T, 1, D) beside heads (T, H, D),
either choice is slow: a tile of T rows reads short pieces far apart, and the whole table once for each head, while H
rows leave much of a tile empty. As T * H rows, of which groups of H share a row of the table, all is read in order.
"""

from __future__ import annotations

from lanewise.core.view import View
from lanewise.problem import Output, Problem, QuantisedStore, Store
from lanewise.problem.maps import stores_of, with_views
from lanewise.problem.scaling import Table

_MOST_ROWS = 1 << 31  # that can be divided into groups


def with_merged_rows(problem: Problem) -> Problem:
    """Of a problem with plain inputs and stores."""
    for axis in reversed(range(len(problem.shape) - 2)):
        problem = _merged(problem, axis) or problem
    return problem


def _merged(problem: Problem, axis: int) -> Problem | None:
    """With this axis and the next as one."""
    shape, stores = problem.shape, stores_of(problem)
    outer, inner = shape[axis : axis + 2]
    if outer == 1 or inner == 1 or outer * inner >= _MOST_ROWS or _is_reduced_up_to(problem, axis + 1):
        return None
    is_grouped = is_refused = False

    def merge(view: View, may_group: bool = True) -> View:
        nonlocal is_grouped, is_refused
        pair = view.digits[axis : axis + 2]
        if view.shape != shape or view.padded != shape or len(pair[0]) + len(pair[1]) > 2:
            is_refused = True
            return view
        (_, down), (_, across) = pair[0][0], pair[1][0]
        digits = ((outer * inner, across),) if down == inner * across else ((inner, across), (outer, down))
        is_grouped |= len(digits) > 1
        is_refused |= len(digits) > 1 and not (may_group and across == 0)
        return view._replace(
            shape=_joined(shape, axis, outer * inner),
            digits=(*view.digits[:axis], digits, *view.digits[axis + 2 :]),
            padded=_joined(shape, axis, outer * inner),
            starts=_joined(view.starts, axis, 0),
            lookup=view.lookup and view.lookup.following(merge),
        )

    def merge_table(table: Table, spans: tuple[int, ...]) -> Table:
        nonlocal is_refused
        is_refused |= any(steps[axis] != inner * steps[axis + 1] for steps in table.coordinates)
        coordinates = tuple([_joined(steps, axis, steps[axis + 1]) for steps in table.coordinates])
        lookup = table.view.lookup and table.view.lookup.following(lambda indices: merge(indices.spread(shape, spans)))
        return Table(table.view._replace(lookup=lookup), coordinates)

    def merge_store(store: Store | QuantisedStore) -> Output:
        nonlocal is_refused
        view = merge(store.view, may_group=False)
        if isinstance(store, Store):
            return store._replace(view=view)
        is_refused |= store.spans[axis : axis + 2] != (1, 1) or bool(getattr(store.tensor_scale, "shape", ()))
        tables = tuple([merge_table(table, store.spans) for table in store.tables])
        return store._replace(view=view, spans=_joined(store.spans, axis, 1), tables=tables)

    merged = with_views(problem, read=merge)._replace(
        shape=_joined(shape, axis, outer * inner), outputs=tuple(map(merge_store, stores))
    )
    return merged if is_grouped and not is_refused else None


def _is_reduced_up_to(problem: Problem, axis: int) -> bool:
    """Steps count their axes from the end, so only later ones keep their numbers."""
    return any(each + len(problem.shape) <= axis for each in problem.axes_of_steps)


def _joined(values: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 2 :])
