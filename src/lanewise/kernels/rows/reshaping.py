"""Column totals of short rows, which would fill few of a vector's elements and leave most vectors misaligned.

Neighbouring rows are reshaped into one long row, whose columns are summed at full speed. Rows of 3, four at a time:

    a b c  a b c  a b c  a b c
    a b c  a b c  a b c  a b c
    a b c                           left over, and summed apart
    --------------------------
    A B C  A B C  A B C  A B C      partial results, which a later launch adds up with those of the rows left over
"""

from __future__ import annotations

from math import prod

from lanewise.core.symbols import gcd
from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.kernels.rows.rewriting import with_axis
from lanewise.kernels.rows.subproblem import Subproblem, strides_of

_LONGEST = 127  # columns
_LONG_ROW_STEP = 256  # a long row is a multiple of so many columns, so that no lane idles
_GOOD_STEP = {"gpu": 8, "cpu": 32}  # rows that are a multiple of this fill their vectors as they are
_LEAST_ROWS = {"gpu": 1 << 17, "cpu": 1 << 14}  # to pay for two more launches


def rows_to_join(problem: Subproblem, down: int, traits: Traits) -> int:
    """How many rows to join into one, which is 1 where it is of no use."""
    order = [axis for axis in problem.order() if problem.shape[axis] > 1]
    columns = prod(problem.shape[axis] for axis in order[order.index(down) + 1 :])
    views = [*problem.inputs, *(output.view for output in problem.full_outputs)]
    if columns > _LONGEST or columns % _GOOD_STEP[traits.kind] == 0 or problem.shape[down] < _LEAST_ROWS[traits.kind]:
        return 1
    if any(
        view.lookup or not view.strides or view.strides[down] != columns * view.strides[order[-1]] for view in views
    ):
        return 1
    return 1 if any(output.recipe for output in problem.outputs) else _LONG_ROW_STEP // gcd(columns, _LONG_ROW_STEP)


def reshaped(problem: Subproblem, down: int, joined: int) -> list[Subproblem]:
    """The long rows, with a new first axis that counts the short rows in each; and any rows that are left over.

    The views of the reduced outputs have a row for each of those short rows, and then one for the rows left over.
    """
    axis, (rows, rest) = down + len(problem.shape), divmod(problem.shape[down], joined)

    def of_long_rows(view: View, total: bool) -> View:
        stride = strides_of(view)[down]
        return with_axis(with_axis(view, down, rows, 0 if total else stride * joined).insert_axis(0), 0, joined, stride)

    def of_rest(view: View, total: bool) -> View:
        return (
            with_axis(view.slice(axis, joined, joined + 1), down, rest, 0)
            if total
            else view.slice(axis, rows * joined, end)
        )

    end, problems = problem.shape[down], []
    for part in (of_long_rows, of_rest) if rest else (of_long_rows,):
        outputs = [each._replace(view=part(each.view, bool(each.axes))) for each in problem.outputs]
        inputs = tuple([part(view, False) for view in problem.inputs])
        problems.append(problem._replace(shape=outputs[0].view.shape, inputs=inputs, outputs=tuple(outputs)))
    return problems
