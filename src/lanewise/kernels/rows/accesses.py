"""How a launch's tiles meet each of its arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from lanewise.core.symbols import gcd
from lanewise.core.traits import GPU_LINE_BYTES, SECTOR_BITS, Traits
from lanewise.core.view import ALIGNMENT, COORDINATE, Digit, View, strided
from lanewise.ir import VECTOR_BYTES
from lanewise.kernels.copy.cpu.loop import outgrows_cache
from lanewise.kernels.rows.lookups import gathers_by_panels, pair_of
from lanewise.kernels.rows.spec import Access, GroupedAxis, Indexed, TileShape
from lanewise.kernels.rows.subproblem import Matrices, Subproblem

_SHORTEST_STREAMED_ROW = 1024  # bytes. The lines at the ends of a row are written in part
LONGEST_RUN = 32  # along the rows: 16 bytes of 4-bit elements


class Accesses:
    """The views are the inputs, the results, and then the given statistics. Each has a column of strides."""

    def __init__(
        self,
        problem: Subproblem,
        views: Sequence[View],
        grouped: Mapping[GroupedAxis, Sequence[Digit]],
        matrices: Matrices,
        shape: TileShape,
        traits: Traits,
    ) -> None:
        self._problem, self._views, self._grouped = problem, views, grouped
        self._matrices, self._shape, self._traits = matrices, shape, traits

    def of(self, column: int) -> Access:
        view, (rows, columns, *_) = self._views[column], self._matrices.modes
        if view.slot == COORDINATE:
            step = columns.strides[column] if columns.strides[column] in (0, 1) else None
            return Access(column, view.dtype, "coordinate", view.dtype.bytes, is_late=True, step=step)
        pattern: Literal["columns", "rows", "same", "scattered", "pairs"] = "scattered"
        is_output = 0 <= column - len(self._problem.inputs) < len(self._problem.outputs)
        grouped = {axis.coordinate: digits for axis, digits in self._grouped.items() if axis.view == column}
        if view.lookup and self._varies(view.lookup.indices)[1]:
            step = None if columns.strides[column] or grouped else 0
            return Access(column, view.dtype, "scattered", view.dtype.bytes if view.dtype.bits > 4 else 0, step=step)
        if pair := pair_of(self._problem, column, columns):
            pattern, along, length, view = "pairs", columns, 2 * self._shape.width, self._views[pair[0]]
        elif columns.strides[column] == 1 or (columns.extent == 1 and is_output):
            pattern, along, length = "columns", columns, self._shape.width
        elif columns.strides[column] == 0:
            sizes = [digits[0][0] for coordinate, digits in grouped.items() if columns.strides[coordinate]]
            is_same = all(size % self._shape.width == 0 for size in sizes)  # no vector lies in two groups
            return Access(column, view.dtype, "same" if is_same else "scattered", view.dtype.bytes)
        elif rows.strides[column] == 1 and self._shape.is_tall and not view.lookup:
            pattern, along, length = "rows", rows, LONGEST_RUN
        else:
            return Access(column, view.dtype, pattern, view.dtype.bytes if view.dtype.bits > 4 else 0)
        others = [mode.strides[column] for mode in self._matrices.modes if mode is not along and mode.extent > 1]
        others += [digits[1][1] for digits in grouped.values()]
        others += [stride for _, stride in view.lookup.digits] if view.lookup else []
        bits = gcd(
            8 * ALIGNMENT, 8 * view.misalignment + view.offset * view.dtype.bits, view.dtype.bits * gcd(length, *others)
        )
        if view.dtype.bits == 4 and along.extent % 2:
            bits = 4
        if is_output and pattern != "rows" and bits >= 8 * VECTOR_BYTES and self._is_streamed(view):
            return Access(column, view.dtype, pattern, VECTOR_BYTES, pair=pair, is_streamed=True)
        # A CPU does not mind misalignment, so it needs no kernel for each kind. 0 means that bytes would be shared.
        alignment = min(bits // 8, view.dtype.bytes if self._traits.kind == "cpu" else bits)
        return Access(column, view.dtype, pattern, alignment, pair=pair)

    def _is_streamed(self, result: View) -> bool:
        """Whether a result should pass the caches by: on a CPU, one of a gather or a scatter that is large."""
        problem, columns = self._problem, self._matrices.modes[1].extent
        if self._traits.kind != "cpu":
            # It would push the panel out of L2. On an H100 such a gather took 0.95 times a copy's time, not 1.02.
            return gathers_by_panels(problem, self._matrices, self._traits)
        if not any(view.lookup for view in self._views) or columns % self._shape.width:
            return False
        is_in_long_runs = not result.lookup or result.dtype.byte_count(columns) >= _SHORTEST_STREAMED_ROW
        read = [strided(view.dtype, view.shape) if view.lookup else view for view in problem.arrays]
        return is_in_long_runs and outgrows_cache(read, [each.view for each in problem.outputs], self._traits)

    def indexed(self, column: int, view: View, indices: View) -> Indexed:
        assert view.lookup
        access = self.of(self._problem.inputs.index(indices))
        return Indexed(column, access, len(view.lookup.digits), self._varies(indices))

    def _varies(self, indices: View) -> tuple[bool, bool]:
        """Along the rows, and along the columns."""
        column = self._problem.inputs.index(indices)
        own = [column, *(axis.coordinate for axis in self._grouped if axis.view == column)]
        down, across = (any(mode.strides[each] for each in own) for mode in self._matrices.modes[:2])
        return down, across

    def results(self) -> list[Access]:
        return [self.of(column) for column, _ in enumerate(self._problem.outputs, len(self._problem.inputs))]

    def reads(self) -> list[Access]:
        return [self._read(column) for column, _ in enumerate(self._problem.inputs)]

    def cuts_sectors(self, access: Access) -> bool:
        """Whether a tile's rows are short runs in a view, and some start inside a sector."""
        view, (rows, _, *batch) = self._views[access.view], self._matrices.modes
        starts = gcd(view.offset, *(mode.strides[access.view] for mode in (rows, *batch) if mode.extent > 1))
        is_short = access.pattern == "columns" and view.dtype.byte_count(self._shape.extents[1]) <= GPU_LINE_BYTES
        return is_short and gcd(starts * view.dtype.bits, 8 * view.misalignment) % SECTOR_BITS != 0

    def _read(self, column: int) -> Access:
        """An input that many rows share is in the cache, so it need not hold registers while a row is reduced.

        On an H100, RMSNorm on rows of 8496 then took 1.07 times a copy's time, not 1.32.
        """
        access, rows = self.of(column), self._matrices.modes[0]
        is_shared = access.pattern == "columns" and not rows.strides[column] and rows.extent > self._traits.processors
        may_wait = (
            self._traits.kind == "gpu" and self._shape.rows == 1 and self._problem.computation.formula.has_statistics
        )
        return access._replace(is_late=access.is_late or (is_shared and may_wait))
