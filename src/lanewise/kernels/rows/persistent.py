"""From a subproblem with running totals to its launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Literal

from lanewise import ir
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.kernels.rows import persistent_tiling
from lanewise.kernels.rows.launch import Candidate, Grid
from lanewise.kernels.rows.lookups import aligned_columns
from lanewise.kernels.rows.persistent_kernel import WIDEST_CPU_PANEL, PersistentKernel
from lanewise.kernels.rows.spec import Access, Reduction, RowsSpec, TileShape
from lanewise.kernels.rows.statistics import Statistic
from lanewise.kernels.rows.subproblem import Matrices, Subproblem
from lanewise.kernels.rows.tiling import Demand
from lanewise.problem.scaling import WHOLE

_FEW_ELEMENTS = 1 << 17  # a single row of no more is taken to be ragged, which costs little and spares a kernel


class PersistentCandidate(Candidate):
    """The statistics along the axis `down` are running totals. Without that axis, the problem is one long row."""

    def __init__(self, problem: Subproblem, down: int | None, traits: Traits) -> None:
        self._down = None if down is None else down % len(problem.shape)
        super().__init__(problem, {}, traits)

    def _is_running(self, statistic: Statistic) -> bool:
        lies_down = bool(statistic.axes) if self._down is None else self._down in statistic.axes
        return lies_down and statistic.kind != "amax"

    def _as_matrices(self, strides: Sequence[Sequence[int]]) -> Matrices:
        (rows, columns, *batch), axes = matrices = super()._as_matrices(strides)
        is_turned = self._down is not None and axes[1] == self._down
        return Matrices((columns, rows, *batch), axes[::-1]) if is_turned else matrices

    def _choose_shape(self, demand: Demand) -> TileShape:
        problem, running = self.problem, filter(self._is_running, self._statistics)
        has_columns = any(self._matrices.spans(each)[1] == 1 for each in running)
        aligned_bytes = aligned_columns(problem, self._matrices) * demand.widest_bytes
        gathers = bool(self._indexed) and aligned_bytes >= ir.VECTOR_BYTES
        work = persistent_tiling.Work(bool(problem.full_outputs), has_columns, bool(self._indexed), gathers)
        shape = persistent_tiling.choose_shape(demand, work, self._traits)
        self.shares = persistent_tiling.share(demand, work, shape, self._traits)
        self._loops_across = persistent_tiling.loops_across(demand, work, self._traits)
        return shape

    @property
    def is_possible(self) -> bool:
        """Whether the blocks can do all else that is asked of them beside their totals."""
        is_cpu, accesses = self._traits.kind == "cpu", zip(self.problem.outputs, self.accesses.results())
        holds_rows = not self.looped or (is_cpu and self._extents[1] <= WIDEST_CPU_PANEL)
        return holds_rows and all(
            output.axes or (access.alignment and access.pattern != "scattered") for output, access in accesses
        )

    @property
    def only_runs(self) -> bool:
        """Whether it has no reductions besides its totals."""
        return all(map(self._is_running, self._statistics))

    @cached_property
    def grid(self) -> Grid:
        down, across = (ceil_divide(extent, size) for extent, size in zip(self._extents, self._shape.extents))
        (panels, parts), batch = self.shares, [mode.extent for mode in self._matrices.modes[2:]]
        reach = ceil_divide(across, panels)
        self._check_count(panels * reach * down * prod(batch))
        return Grid([panels * reach, down, *batch], panels * parts * prod(batch), reach=reach)

    def _kernel(self, spec: RowsSpec) -> ir.Spec:
        if self._down is None:  # one kernel serves many lengths, since they follow from row counts
            is_ragged = spec.is_ragged[1] or self.problem.size <= _FEW_ELEMENTS
            spec = replace(spec, is_ragged=(False, is_ragged), overhangs=(False, True))
        spec = replace(spec, overhangs=(self._shape.extents[0] > 1, spec.overhangs[1]))
        if preloaded := self._preloaded(spec):  # on an H100, LayerNorm's backward pass took 1.08, and 1.15 with both
            spec = replace(spec, shape=spec.shape._replace(prefetches=False))
        return PersistentKernel(spec, preloaded, self._staged(spec))

    def _preloaded(self, spec: RowsSpec) -> tuple[Access, ...]:
        """Only a load that nothing need be done to can stay in flight while the tile before it is computed."""
        if spec.loop or spec.is_ragged[1] or not spec.writes:
            return ()
        rows = self._matrices.modes[0]
        whole = [access for _, access in spec.reads if access.pattern == "columns" and rows.strides[access.view]]
        is_plain = all(
            access.alignment >= ir.VECTOR_BYTES
            and spec.shape.width * access.dtype.bits >= 32
            and not self._views[access.view].lookup
            for access in whole
        )
        # A word for each row, such as a saved statistic, would else be the one load that a tile waits for.
        single = [
            access
            for _, access in spec.reads
            if (access.pattern, access.dtype.bits) == ("same", 32) and rows.strides[access.view]
        ]
        is_single = not (spec.grouped or spec.indexed)
        return (*whole, *single * is_single) if is_plain and whole else ()

    def _staged(self, spec: RowsSpec) -> tuple[Access, ...]:
        """The inputs that are the same in every row, such as a weight.

        A thread waits for its global loads in a few groups, so loading one in each tile may wait for the preloads too.
        On an H200, LayerNorm's backward pass then took 1.43.
        """
        if spec.loop or spec.grouped or spec.indexed or self._traits.kind == "cpu" or not spec.writes:
            return ()
        return tuple(
            access
            for _, access in spec.reads
            if access.pattern == "columns"
            and not self._matrices.modes[0].strides[access.view]
            and access.dtype.bits >= 8
            and spec.shape.width * access.dtype.bits >= 32
        )

    def _reduction(self, statistic: Statistic) -> Reduction:
        reduction = super()._reduction(statistic)
        if not self._is_running(statistic):
            return reduction
        # One kernel serves any number of rows. A panel may reach beyond the last column by whole tiles.
        is_cut = self._shape.extents[0] > 1, reduction.spans[1] == WHOLE
        return reduction._replace(source="running", is_cut=is_cut)

    def _loop(self) -> Literal["", "columns", "rows"]:
        return "columns" if self._loops_across else ""

    def _arguments(self, views: list[View]) -> dict[str, Sequence[ir.Entry]]:
        """A GPU's blocks take turns, so that all are at about the same place in memory. A CPU's task takes a run."""
        (across, down, *_), parts = self.grid.tiles, self.shares.parts
        trips = ceil_divide(down, parts)
        return super()._arguments(views) | {
            "blocks": ir.pack_radices(self.shares),
            "trips": [across, down, *((trips, trips, 1) if self._traits.kind == "cpu" else (1, down, parts))],
            "lead": [persistent_tiling.LEAD * parts * across],
        }
