"""The indices of a launch's indexed views. They are inputs like the formula's own, and follow those."""

from __future__ import annotations

from collections.abc import Iterator

from lanewise.core.space import Mode
from lanewise.core.symbols import gcd
from lanewise.core.traits import Traits
from lanewise.core.view import ALIGNMENT, COORDINATE, View
from lanewise.kernels.rows.subproblem import Matrices, Subproblem

_KEPT_SHARE = 0.25  # of L2, that keeps an array while a result streams through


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


def gathers_by_panels(problem: Subproblem, matrices: Matrices, traits: Traits) -> bool:
    """Whether tiles are best counted down the rows, since those repeat the rows of an array that L2 does not hold.

    It does hold a tile's width of them, so the array is then read from memory once. On an H100, 4096 rows of 7168 bf16
    gathered eight times each took 1.18 times a copy's time, not 1.64.
    """
    if traits.kind == "cpu" or problem.computation.formula.has_statistics:
        return False
    rows, columns, *_ = matrices.modes
    return any(
        view.lookup
        and columns.strides[column] == 1
        and 2 * view.lookup.extent <= rows.extent
        and view.dtype.byte_count(view.lookup.extent * columns.extent) > traits.cache_bytes * _KEPT_SHARE
        for column, view in enumerate(problem.inputs)
    )


def aligned_columns(problem: Subproblem, matrices: Matrices) -> int:
    """The most columns, up to 16, that divide a row and are aligned in each array that runs along it.

    It is 0 if not even one pair of alternating arrays is aligned.
    """
    views, (rows, columns, *batch) = [*problem.inputs, *(output.view for output in problem.outputs)], matrices.modes
    count = gcd(columns.extent, ALIGNMENT)
    for column, view in enumerate(views):
        pair = pair_of(problem, column, columns)
        if view.slot != COORDINATE and (columns.strides[column] == 1 or (pair and pair[0] == column)):
            strides = [mode.strides[column] for mode in (rows, *batch) if mode.extent > 1]
            strides += [stride for _, stride in view.lookup.digits] if view.lookup else []
            start = gcd(2 * ALIGNMENT, view.misalignment // view.dtype.bytes + view.offset, *strides)
            count = min(count, start // columns.strides[column])
    return count


def with_indices(problem: Subproblem) -> Subproblem:
    for _, _, indices in list(indices_by_column(problem, 0)):
        if indices not in problem.inputs:
            problem = problem._replace(inputs=(*problem.inputs, indices))
    return problem
