"""The axes along which a call may be cut into calls on pieces, and which axis of each array follows them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from lanewise.core.view import View
from lanewise.problem import Joined, Moved, Permuted, QuantisedStore, Sampled, Scalar, Scales, Selected, Split, Store
from lanewise.problem.movements import Flip, Pad, Roll
from lanewise.problem.ordering import Lexical, Quantiles, Routed
from lanewise.runtime.prepared import Prepared

Followed: TypeAlias = Sequence[int | None]  # for each axis of an array, that of the problem, counted from the end


def followed_axes(prepared: Prepared, options: dict[str, Any]) -> list[Followed]:
    """By slot, the results' too. None stands for an axis that stays whole.

    Along the axes of its own steps, a formula is cut by `integrations.passes`.
    """
    return _Cuts(prepared, options).found()


class _Cuts:
    def __init__(self, prepared: Prepared, options: dict[str, Any]) -> None:
        self._prepared, self._problem, self._options = prepared, prepared.problem, options
        self._shapes = [view.shape for view in prepared.views()]
        self._rank = len(self._problem.shape)
        self._all = range(-self._rank, 0)
        self._whole: set[int] = set()
        self._followed: list[Followed] = [range(-len(shape), 0) for shape in self._shapes]

    def found(self) -> list[Followed]:
        prepared, problem = self._prepared, self._problem
        are_plain = all(new.wrap in (None, prepared.library.weaken) for new in prepared.new)
        if not are_plain or any(argument.geometry for argument in prepared.arguments) or problem.copies:
            return [[None] * (1 if geometry else len(shape)) for shape, geometry in self._as_held()]
        for given in problem.inputs:
            self._read(given)
        for output in problem.outputs:
            self._write(output)
        for view in problem.indexed_inputs:
            self._look_up(view)
        pairs = [list(zip(axes, shape)) for axes, shape in zip(self._followed, self._shapes)]
        for axis, extent in [pair for own in pairs for pair in own if pair[0] in self._all]:
            if axis is not None and extent not in (1, problem.shape[axis]):  # neighbours share a value
                self._whole.add(axis)
        free = set(self._all) - self._whole
        return [[axis if axis in free and extent > 1 else None for axis, extent in own] for own in pairs]

    def _as_held(self) -> Iterable[tuple[tuple[int, ...], bool]]:
        """Each slot's shape, and whether the library holds it as bytes."""
        prepared = self._prepared
        are_bytes = [bool(argument.geometry) for argument in prepared.arguments]
        return zip(self._shapes, are_bytes + [new.wrap not in (None, prepared.library.weaken) for new in prepared.new])

    def _keep_whole(self, axes: Iterable[int]) -> None:
        """They count from the start."""
        self._whole.update([axis - self._rank for axis in axes])

    def _without(self, slot: int, axes: Iterable[int]) -> None:
        """The array lacks these axes, which count from the start."""
        self._followed[slot] = [axis for axis in self._all if axis + self._rank not in axes]

    def _read(self, given: object) -> None:
        rank = self._rank
        if isinstance(given, Permuted):
            self._followed[given.view.slot] = [given.axes.index(axis) - rank for axis in range(rank)]
        elif isinstance(given, Joined):
            self._keep_whole([given.axis])
            for piece in given.pieces if given.is_stack else ():
                self._without(piece.slot, [given.axis])
        elif isinstance(given, Scales):
            self._groups(given.spans, not given.table.is_padded and len(self._shapes[given.table.view.slot]) == rank)
            for slot in range(len(self._prepared.arguments)):
                self._groups(given.spans, len(self._shapes[slot]) in (0, rank))
        elif isinstance(given, Moved):
            self._move(given)
        elif not isinstance(given, View | Scalar):
            self._keep_whole(range(rank))
        if isinstance(given, Permuted | Joined) and self._problem.is_indexed:
            self._keep_whole(range(rank))

    def _groups(self, spans: Sequence[int], is_plain: bool) -> None:
        self._keep_whole([axis for axis, span in enumerate(spans) if span != 1 or not is_plain])

    def _move(self, moved: Moved) -> None:
        movement, source, shape = moved.movement, moved.sources[0].shape, self._problem.shape
        if isinstance(movement, Flip):
            self._keep_whole(movement.axes)
        elif isinstance(movement, Roll):
            self._keep_whole([axis for axis in range(self._rank) if movement.is_flat or movement.shifts[axis]])
        elif isinstance(movement, Pad):
            self._keep_whole([axis for axis, widths in enumerate(movement.widths) if sum(widths)])
        else:  # only a first axis that the pattern leaves alone, and whose size the call does not state
            stays = source[:1] == shape[:1] == movement.split[:1] and movement.axes[:1] == (0,) and not moved.is_list
            is_free = stays and all((size,) != shape[:1] for _, size in self._options["sizes"])
            self._keep_whole(range(is_free, self._rank))
            for view in moved.sources:
                self._followed[view.slot] = [None if axis else -self._rank for axis in range(len(source))]

    def _write(self, output: object) -> None:
        rank = self._rank
        if isinstance(output, Store):
            if len(self._shapes[output.view.slot]) < rank:
                self._without(output.view.slot, [axis + rank for axis in output.axes])
        elif isinstance(output, QuantisedStore):
            is_plain = not output.recipe.has_tensor_scale and not any(table.is_padded for table in output.tables)
            self._groups(output.spans, is_plain)
            self._whole |= self._problem.axes_of_steps
        elif isinstance(output, Split):
            self._keep_whole([output.axis])
        elif isinstance(output, Selected) and not (output.flattens or output.segments or output.runs):
            self._keep_whole([output.axis])
            if output.lengths:
                self._without(output.lengths.slot, [output.axis])
        elif isinstance(output, Lexical):
            self._keep_whole([output.axis])
        elif isinstance(output, Quantiles):
            self._keep_whole(output.axes)
            leading, slot = len(output.view.shape) - rank, output.view.slot
            self._without(slot, output.axes if len(self._shapes[slot]) < leading + rank else ())
            self._followed[slot] = [*[None] * leading, *self._followed[slot]]
            if isinstance(output.q, View):
                self._followed[output.q.slot] = [None] * leading
        elif isinstance(output, Routed | Sampled):
            self._keep_whole([1])
            for slot, shape in enumerate(self._shapes):
                if isinstance(output, Sampled) and len(shape) == 1:
                    self._followed[slot] = [-2]
        else:
            self._keep_whole(range(rank))

    def _look_up(self, view: View) -> None:
        assert view.lookup and view.lookup.indexing.axes
        axes, indices = view.lookup.indexing.axes, view.lookup.indices.slot
        if view.lookup.indexing.is_along:
            self._followed[view.slot] = [None if axis + self._rank in axes else axis for axis in self._all]
            return
        read = range(-(len(self._shapes[view.slot]) - len(axes) + len(self._shapes[indices])), 0)
        first, stop = axes[0], axes[0] + len(self._shapes[indices])
        self._followed[view.slot] = [*read[:first], *[None] * len(axes), *read[stop:]]
        self._followed[indices] = read[first:stop]
