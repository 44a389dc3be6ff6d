"""What the operations ask of a map with reductions."""

from __future__ import annotations

from typing import Literal, NamedTuple

from lanewise.core.integers import ceil_divide
from lanewise.core.view import View
from lanewise.formula.typed import TypedFormula
from lanewise.kernels.rows.recipes import Recipe

WHOLE = 0  # a span of a whole axis
MAX_SPAN = 256  # the longest side of a format's group that is not a whole axis
_LONGEST_LONE_ROW = 1 << 15
Kind = Literal["sum", "max", "amax"]


class Statistic(NamedTuple):
    """A reduction of one of the formula's steps."""

    step: int
    kind: Kind
    spans: tuple[int, ...]  # for each axis, how many neighbours a group takes: 1, a power of two, or WHOLE

    @property
    def axes(self) -> list[int]:
        return [axis for axis, span in enumerate(self.spans) if span != 1]

    @property
    def is_of_tensor(self) -> bool:
        return all(span == WHOLE for span in self.spans)

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """How many groups lie along each axis."""
        return tuple(ceil_divide(extent, span) if span else 1 for extent, span in zip(shape, self.spans))


class Table(NamedTuple):
    """An array with an entry for each group. Its inner digits are powers of two, and its padding gets zeros."""

    view: View
    # For each axis of the view, how far its index moves with a group's index along each axis of the problem.
    coordinates: tuple[tuple[int, ...], ...]

    @property
    def is_padded(self) -> bool:
        """Whether the layout has padding at all, so that sizes which need none share the kernel."""
        return len(self.coordinates) > 1

    @classmethod
    def of(cls, view: View, rank: int) -> Table:
        """An ordinary array whose shape is the grid of groups, or that has one element."""
        strides = view.strides if len(view.shape) == rank else (0,) * rank
        assert strides is not None
        return cls(view._replace(shape=(1,), digits=(((1, 1),),), padded=(1,), starts=(0,)), (strides,))


class Output(NamedTuple):
    """One of the formula's steps, converted to the view's type. With a recipe it is quantised."""

    step: int
    view: View
    recipe: Recipe | None = None
    statistics: tuple[Statistic, ...] = ()  # that the recipe takes: the group's, and perhaps the tensor's
    scales: tuple[Table, ...] = ()  # one for each of those

    def with_leading_axis(self) -> Output:
        # As a row, a vector takes one launch but a single group of threads. A long one is better off as a tensor.
        span = 1 if 1 < self.view.size <= _LONGEST_LONE_ROW else WHOLE
        statistics = [each._replace(spans=(span if each.is_of_tensor else 1, *each.spans)) for each in self.statistics]
        tables = [table._replace(coordinates=tuple((0, *each) for each in table.coordinates)) for table in self.scales]
        return self._replace(view=self.view.insert_axis(0), statistics=tuple(statistics), scales=tuple(tables))


class GroupProblem(NamedTuple):
    """As a map's `Problem`. The formula's row statistics are over the last axis."""

    computation: TypedFormula
    inputs: tuple[View, ...]
    outputs: tuple[Output, ...]
    numbers: tuple[int, ...] = ()

    def with_leading_axis(self) -> GroupProblem:
        inputs = tuple(view.insert_axis(0) for view in self.inputs)
        return self._replace(inputs=inputs, outputs=tuple(output.with_leading_axis() for output in self.outputs))
