"""The indices of a launch's indexed views. They are inputs like the formula's own, and follow those."""

from __future__ import annotations

from collections.abc import Iterator

from lanewise.core.space import Mode
from lanewise.core.view import COORDINATE, View
from lanewise.kernels.rows.subproblem import Subproblem


def indices_by_column(problem: Subproblem, first_table: int) -> Iterator[tuple[int, View, View]]:
    """Each indexed view, with its column of strides and its indices in the problem's shape."""
    views = [*problem.inputs, *(output.view for output in problem.outputs)]
    for column, view in enumerate(views):
        if view.lookup:
            yield column, view, view.lookup.indices
    column = first_table
    for output in problem.outputs:
        for table in output.scales:
            if table.view.lookup:
                yield column, table.view, table.view.lookup.indices.spread(problem.shape, output.statistics[0].spans)
            column += len(table.coordinates)


def pair_of(problem: Subproblem, column: int, columns: Mode) -> tuple[int, int] | None:
    """The view and the one that it alternates with along the columns, in their order. See `indexed/pairs.py`."""
    views, inputs = [*problem.inputs, *(output.view for output in problem.outputs)], len(problem.inputs)
    if column >= len(views) or columns.strides[column] != 2 or views[column].slot == COORDINATE:
        return None
    view = views[column]
    for other in range(inputs) if column < inputs else range(inputs, len(views)):
        if not view.lookup and views[other] == view._replace(offset=view.offset + 1):
            return column, other
        if not view.lookup and views[other] == view._replace(offset=view.offset - 1):
            return other, column
    return None


def with_indices(problem: Subproblem) -> Subproblem:
    for _, _, indices in list(indices_by_column(problem, 0)):
        if indices not in problem.inputs:
            problem = problem._replace(inputs=(*problem.inputs, indices))
    return problem
