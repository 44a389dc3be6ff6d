"""From views to strips. What no strip can describe, or only a slow one, is copied through scratch by the map family."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod

from lanewise.core.dtypes import U4, UNPACKED, DType
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.space import Space, normalise
from lanewise.core.traits import Traits
from lanewise.core.view import ALIGNMENT, SCRATCH, View, strided
from lanewise.ir import Address, Entry, Launch, Schedule
from lanewise.kernels.copy.planner import plan_copy
from lanewise.kernels.sort.problem import MAX_MODES, Rows, Strip
from lanewise.kernels.sort.scratch import SPACING

# Rows this long that cross the cache lines are transposed first, as a kernel would use one element of each line.
TRANSPOSED_LENGTH = {"cpu": 65, "gpu": 8193}
_PART_MULTIPLE = 32  # rows, so that parts are as well aligned as the whole
_TEMPORARY = 1 << 30  # the slot of temporaries, until it is known how much scratch the kernels take


class Stage:
    """Collects the copies before and after a sort along one axis."""

    def __init__(self, axis: int, traits: Traits) -> None:
        self.axis, self.traits = axis, traits
        self._before = self._after = Schedule()
        self._size = 0

    def temporary(self, dtype: DType, shape: Sequence[int], is_axis_last: bool = True) -> View:
        """A dense array. Its 4-bit elements have a byte each."""
        dtype = UNPACKED[U4] if dtype.bits == 4 else dtype
        order = sorted(range(len(shape)), key=lambda axis: is_axis_last and axis == self.axis)
        view = strided(dtype, [shape[axis] for axis in order], slot=_TEMPORARY, offset=self._size // dtype.bytes)
        self._size += round_up(prod(shape) * dtype.bytes, SPACING)
        return view.permute([order.index(axis) for axis in range(len(shape))])

    def copy_of(self, view: View, is_axis_last: bool = True) -> View:
        copy = self.temporary(view.dtype, view.shape, is_axis_last)
        self._before = self._before.then(plan_copy(view, copy, self.traits))
        return copy

    def stand_in_for(self, view: View, dtype: DType | None = None, is_axis_last: bool = True) -> View:
        """A temporary that is converted into `view` afterwards."""
        stand_in = self.temporary(dtype or view.dtype, view.shape, is_axis_last)
        self._after = plan_copy(stand_in, view, self.traits).then(self._after)
        return stand_in

    def plain(self, view: View) -> View:
        return view if _is_plain(view) else self.copy_of(view)

    def strips(
        self, inputs: Sequence[View | None], outputs: Sequence[View | None]
    ) -> tuple[Rows, list[Strip | None], list[Strip | None]]:
        """The rows that all views share, which follow the first input's order and have its length."""
        staged = self._staged([*inputs, *outputs], len(inputs), self._is_awkward)
        if len(self._space(staged).modes) > MAX_MODES:
            staged = self._staged(staged, len(inputs), lambda view: not self._has_dense_rows(view))
        present, space = [view for view in staged if view], self._space(staged)
        modes = tuple(mode for mode in space.modes if mode.extent > 1)
        made = (
            _strip(view, base, self.axis, tuple(mode.strides[column] for mode in modes))
            for column, (view, base) in enumerate(zip(present, space.bases))
        )
        strips = [view and next(made) for view in staged]
        rows = Rows(present[0].shape[self.axis], tuple(mode.extent for mode in modes))
        return rows, strips[: len(inputs)], strips[len(inputs) :]

    def around(self, schedule: Schedule) -> Schedule:
        """The copies in, the schedule, and the copies out, with the temporaries behind all other scratch."""
        if not self._size:
            return schedule
        whole = self._before.then(schedule).then(self._after)
        base = round_up(whole.scratch_bytes, SPACING)
        return Schedule(tuple(_placed(launch, base) for launch in whole.launches), base + self._size)

    def _staged(self, views: Sequence[View | None], inputs: int, needs: Callable[[View], bool]) -> list[View | None]:
        return [
            (self.copy_of(view) if place < inputs else self.stand_in_for(view)) if view and needs(view) else view
            for place, view in enumerate(views)
        ]

    def _space(self, views: Sequence[View | None]) -> Space:
        return normalise([self._first_elements(view) for view in views if view])

    def _has_dense_rows(self, view: View) -> bool:
        """Whether its rows lie evenly and in row-major order, as a temporary's do."""
        first = self._first_elements(view)
        return len(normalise([strided(view.dtype, first.shape), first]).modes) == 1

    def _first_elements(self, view: View) -> View:
        assert view.strides is not None
        shape = [1 if axis == self.axis else extent for axis, extent in enumerate(view.shape)]
        return strided(view.dtype, shape, view.strides, offset=view.offset)

    def _is_awkward(self, view: View) -> bool:
        if view.strides is None or not _is_plain(view):
            return True
        step = abs(view.strides[self.axis])
        is_crossing = any(extent > 1 and 0 < abs(stride) < step for extent, stride in zip(view.shape, view.strides))
        return is_crossing and view.shape[self.axis] >= TRANSPOSED_LENGTH[self.traits.kind]


def in_parts(plan: Callable[..., Schedule], views: Sequence[View | None], axis: int, most_bytes: int) -> Schedule:
    """`plan(*views)`, for some of the rows at a time if their copies would else take more scratch than `most_bytes`."""
    whole, present = plan(*views), [view for view in views if view]
    extents = [1 if each == axis else extent for each, extent in enumerate(present[0].shape)]
    if whole.scratch_bytes <= most_bytes or max(extents) == 1 or any(view.dtype.bits < 8 for view in present):
        return whole
    count = min(ceil_divide(whole.scratch_bytes, most_bytes), max(extents))
    # The outermost axis that can be cut leaves the longest stretches of memory whole.
    cut, extent = next((each, extent) for each, extent in enumerate(extents) if extent >= count)
    size = extent // count
    size = size - size % _PART_MULTIPLE or size
    parts = (
        [view and view.slice(cut, start, min(start + size, extent)) for view in views]
        for start in range(0, extent, size)
    )
    return reduce(Schedule.then, (in_parts(plan, part, axis, most_bytes) for part in parts))


def lone_strip(view: View) -> Strip:
    """The strip of a plain view of one axis."""
    return _strip(view, view.offset, 0, ())


def _is_plain(view: View) -> bool:
    return view.strides is not None and view.padded == view.shape and view.dtype.bits >= 8


def _strip(view: View, base: int, axis: int, strides: tuple[int, ...]) -> Strip:
    address, step = Address.of(view, base), view.digits[axis][0][1] if view.shape[axis] > 1 else 1
    dtype = view.dtype.raw if view.dtype.holds else view.dtype
    return Strip(dtype, address, step, strides, (view.misalignment + address.offset) % ALIGNMENT)


def _placed(launch: Launch, base: int) -> Launch:
    def place(entry: Entry) -> Entry:
        if isinstance(entry, Address) and entry.slot == _TEMPORARY:
            return Address(SCRATCH, base + entry.offset)
        return entry

    return launch._replace(arguments={name: list(map(place, entries)) for name, entries in launch.arguments.items()})
