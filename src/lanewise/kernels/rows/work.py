"""What one launch is to do, and the rows, columns and batch that it sees its axes as."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lanewise.core.space import Mode, fuse
from lanewise.core.view import View
from lanewise.formula.tracing import STATISTICS
from lanewise.formula.typed import TypedFormula
from lanewise.kernels.rows.problem import WHOLE, Output, Statistic, Table


class Work(NamedTuple):
    computation: TypedFormula
    inputs: tuple[View, ...]
    numbers: tuple[int, ...]
    shape: tuple[int, ...]
    outputs: tuple[Output, ...] = ()
    # Statistics that are themselves the results. The tensor's is left as a part for each group of threads.
    goals: tuple[tuple[Statistic, Table], ...] = ()

    def towards(self, goals: Mapping[Statistic, View]) -> Work:
        """The work of leaving these statistics in these arrays."""
        tables = [Table.of(view, len(self.shape)) for view in goals.values()]
        return self._replace(outputs=(), goals=tuple(zip(goals, tables)))

    def row_statistics(self) -> dict[int, Statistic]:
        """The formula's own, by their step."""
        spans = (*[1] * (len(self.shape) - 1), WHOLE)
        return {
            place: Statistic(step.operands[0], "max" if step.operation == "row_max" else "sum", spans)
            for place, step in enumerate(self.computation.formula.steps)
            if step.operation in STATISTICS
        }

    def statistics(self, known: Mapping[Statistic, View]) -> list[Statistic]:
        """All that the results need, each after those that it is made of."""
        found = {statistic for output in self.outputs for statistic in output.statistics}
        found.update(statistic for statistic, _ in self.goals)
        places = set(
            self.computation.formula.needed_by([each.step for each in self.outputs] + [each.step for each in found])
        )
        for place, statistic in reversed(self.row_statistics().items()):
            if place in places:
                found.add(statistic)
                places.update(() if statistic in known else self.computation.formula.needed_by([statistic.step]))
        return sorted(found)

    def tables(self) -> list[Table]:
        return [table for output in self.outputs for table in output.scales] + [table for _, table in self.goals]


class Frame(NamedTuple):
    """The modes of a launch: rows, columns, and the batch. Their strides have a column for each array of strides."""

    modes: tuple[Mode, ...]
    axes: tuple[int | None, int | None]  # the axes that the rows and the columns are, if groups lie along them

    def spans(self, statistic: Statistic) -> tuple[int, int]:
        if statistic.is_of_tensor:
            return WHOLE, WHOLE
        rows, columns = (1 if axis is None else statistic.spans[axis] for axis in self.axes)
        return rows, columns


def strides_of(view: View) -> tuple[int, ...]:
    assert view.strides is not None
    return view.strides


def frame_of(work: Work, grouped: Sequence[int], strides: Sequence[Sequence[int]]) -> Frame:
    """`strides` starts with the inputs' and then the outputs'. The columns follow the input that weighs most."""

    def weight(column: int) -> int:
        view = views[column]
        return view.dtype.bits * all(stride or extent == 1 for stride, extent in zip(strides[column], work.shape))

    def pace(mode: Mode) -> tuple[bool, int]:
        return mode.extent == 1 or not mode.strides[leader], abs(mode.strides[leader])

    views = [*work.inputs, *(output.view for output in work.outputs)]
    leader = max(range(len(views)), key=lambda column: (weight(column) > 0, column < len(work.inputs), weight(column)))
    modes = [Mode(extent, tuple([column[axis] for column in strides])) for axis, extent in enumerate(work.shape)]
    free = list(
        fuse(sorted([mode for axis, mode in enumerate(modes) if axis not in grouped and mode.extent > 1], key=pace))
    )
    chosen: list[tuple[Mode, int | None]] = [(modes[axis], axis) for axis in grouped]
    while len(chosen) < 2:
        # The leader's own run comes first, then one that another array has, and then the longest.
        fastest = min([mode for mode, _ in chosen] + free, key=pace, default=None)
        mode = max(
            free,
            key=lambda mode: (mode is fastest, 1 in mode.strides[: len(views)], mode.extent),
            default=Mode(1, (0,) * len(strides)),
        )
        free = [other for other in free if other is not mode]
        chosen.append((mode, None))
    (columns, column_axis), (rows, row_axis) = sorted(chosen, key=lambda pair: pace(pair[0]))
    return Frame((rows, columns, *free), (row_axis, column_axis))
