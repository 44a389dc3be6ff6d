"""From a piece of work and its tile to a kernel's spec and arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, islice, starmap
from math import prod
from operator import mul
from typing import Literal, NamedTuple

from lanewise import ir
from lanewise.core.dtypes import BF16, F16, F32, S32, S64, DType
from lanewise.core.errors import LimitError
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.formula.typed import IDENTITY
from lanewise.kernels.rows import tiling
from lanewise.kernels.rows.accesses import LONGEST_RUN, Accesses
from lanewise.kernels.rows.problem import WHOLE, Statistic, Table
from lanewise.kernels.rows.spec import Access, GroupSpec, Reduction, TableAccess, Write
from lanewise.kernels.rows.work import Work, frame_of, strides_of

_LEAST_SEAMED = 128  # elements in a line. The seams of shorter ones would touch most sectors again.
_MARGIN = 1 << 20  # a tile's indices reach less than this beyond an edge


class Relay(NamedTuple):
    """A statistic that counts as known, though the launch is yet to find it."""

    statistic: Statistic
    mode: int  # along which its groups lie
    arrivals: View  # a zero for each strip of tiles


class Draft:
    """A launch as it would be. Its planner looks at `walks` and the accesses, and may settle some things first."""

    def __init__(self, work: Work, known: Mapping[Statistic, View], traits: Traits, relay: Relay | None = None) -> None:
        self._work, self._known, self._traits, self._relay = work, known, traits, relay
        self._statistics = work.statistics(known)
        self._given = [statistic for statistic in self._statistics if statistic in known]
        self._views = [*work.inputs, *(output.view for output in work.outputs), *(known[each] for each in self._given)]
        arrays = len(work.inputs) + len(work.outputs)
        strides = [strides_of(view) for view in self._views[:arrays]]
        strides += [(0,) * len(work.shape) if each.is_of_tensor else strides_of(known[each]) for each in self._given]
        strides += [coordinate for table in work.tables() for coordinate in table.coordinates]
        self._frame = frame = frame_of(work, grouped_axes(self._statistics), strides)
        rows, columns, *_ = frame.modes
        self._extents = rows.extent, columns.extent
        spans = {each: frame.spans(each) for each in self._statistics if each not in known and not each.is_of_tensor}
        self.is_crossed = rows.extent > 1 < columns.extent and any(
            down == 1 and across not in (0, 1) for down, across in zip(rows.strides[:arrays], columns.strides)
        )
        widest = max(view.dtype.bytes for view in self._views[:arrays])
        is_light = (
            work.computation.formula == IDENTITY and work.inputs[0].dtype in (BF16, F16) and traits.has_paired_minimum
        )
        reads_columns = any(frame.spans(each) == (WHOLE, 1) for each in self._given)
        has_nibbles = any(output.view.dtype.bits == 4 for output in work.outputs)
        is_heavy = sum(view.dtype.bytes >= 4 and all(strides_of(view)) for view in work.inputs) > 1
        kinds = self.is_crossed, is_light, is_heavy, reads_columns, bool(relay and relay.mode), has_nibbles
        demand = tiling.Demand(self._extents, list(spans.values()), prod(work.shape), widest, *kinds)
        self._shape = tiling.choose_shape(demand, traits)
        self.accesses = Accesses(work, self._views, frame, self._shape, traits)
        # For each statistic whose groups do not fit the tile: the mode along which they do not, and their span.
        self.walks = {
            statistic: (mode, pair[mode])
            for statistic, pair in spans.items()
            for mode in (0, 1)
            if min(pair[mode] or self._extents[mode], self._extents[mode]) > self._shape.extents[mode]
        }
        self._is_tensor_pass = any(statistic.is_of_tensor for statistic, _ in work.goals)
        self.seams: dict[int, View] = {}  # by a result's column

    def seam_count(self, access: Access) -> int:
        """The lines of all tiles, if a 4-bit result that shares bytes can be staged and joined by seams; else 0."""
        traits, extents, mode = self._traits, self._shape.extents, int(access.pattern == "columns")
        staged = prod(extents) * sum(output.view.dtype.raw.bytes for output in self._work.outputs)
        can_stage = traits.kind == "gpu" and traits.has_shuffles and staged <= traits.shared_bytes // 2
        is_long = access.pattern != "scattered" and min(self._extents[mode], extents[mode]) >= _LEAST_SEAMED
        return prod(self._walk[0]) * extents[1 - mode] if can_stage and is_long else 0

    def is_too_long(self, statistic: Statistic) -> bool:
        """Whether a whole row or column is better reduced in parts."""
        mode, span = self.walks.get(statistic, (0, 1))
        return span == WHOLE and self._extents[mode] > 2 * tiling.PART_SPANS[mode]

    def is_awkward(self, statistic: Statistic) -> bool:
        """Whether a whole row or column is better reduced by a launch of its own."""
        if statistic not in self.walks or self.walks[statistic][1] != WHOLE:
            return False
        # Too few groups of threads would walk whole rows in the tiles that columns call for.
        is_tall = self.walks[statistic][0] == 1 and self._shape.rows > 1 and bool(self._work.outputs)
        return self.is_too_long(statistic) or self.has_conflict or is_tall

    @property
    def may_relay(self) -> bool:
        """Whether all that the tiles cannot hold is one magnitude of whole rows or columns, and a relay pays."""
        work, traits, (mode, _) = self._work, self._traits, self._direction
        is_alone = [(each.kind, span) for each, (_, span) in self.walks.items()] == [("amax", WHOLE)]
        if not (is_alone and work.outputs and traits.forward_progress and work.computation.register is F32):
            return False
        # Neighbouring strips are written far apart in time: odd rows took 2.05 times a copy's, and 1.74 read twice.
        row_major = [access for access in self.accesses.results() if access.pattern == "columns"]
        if mode == 0 and any(map(self.accesses.cuts_sectors, row_major)):
            return False
        strips, length = prod(self._walk[0][1:]), self._extents[mode]
        strip_bytes = length * self._shape.extents[1 - mode] * sum(view.dtype.bytes for view in work.inputs)
        return tiling.is_worth_relaying(mode, length, strips, strip_bytes, traits)

    @property
    def has_conflict(self) -> bool:
        return len(set(self.walks.values())) + self._is_tensor_pass > 1

    def _reduction(self, statistic: Statistic) -> Reduction:
        spans = self._frame.spans(statistic)
        down, across = (
            extent % (span or size) != 0 for span, extent, size in zip(spans, self._extents, self._shape.extents)
        )
        described = statistic.step, statistic.kind, spans, (down, across)
        if statistic in self._known:
            access = self.accesses.of(len(self._views) - len(self._given) + self._given.index(statistic))
            if self._relay and statistic == self._relay.statistic:
                return Reduction(*described, "relayed", access)
            return Reduction(*described, "parts" if statistic.is_of_tensor else "given", access)
        return Reduction(*described, "loop" if statistic in self.walks or statistic.is_of_tensor else "tile")

    def _tables(self) -> dict[int, Table]:
        """By the first of their columns of strides."""
        tables = self._work.tables()
        return dict(zip(accumulate([len(table.coordinates) for table in tables], initial=len(self._views)), tables))

    def _table_access(self, column: int, table: Table) -> TableAccess:
        shifts = tuple(tuple(place.bit_length() - 1 for place in _places(digits)) for digits in table.view.digits)
        return TableAccess(column, () if self._is_tensor_pass else shifts, table.is_padded)

    @property
    def _direction(self) -> tuple[int, int]:
        """The mode along which tiles are counted first, and the span of the groups that lie along it."""
        return next(iter(self.walks.values()), (self._relay.mode if self._relay else 1, 1))

    @cached_property
    def _walk(self) -> tuple[list[int], int, list[int]]:
        """The number of tiles along each mode, the number of groups, and the kernel's `walk`."""
        is_cpu = self._traits.kind == "cpu"
        down, across = (ceil_divide(extent, size) for extent, size in zip(self._extents, self._shape.extents))
        mode, span = self._direction
        tiles = [*((across, down) if mode else (down, across)), *(batch.extent for batch in self._frame.modes[2:])]
        trips = max(1, tiling.CPU_ELEMENTS // prod(self._shape.extents)) if is_cpu else 1
        if self.walks:
            trips = min(span // self._shape.extents[mode], tiles[0]) if span else tiles[0]
            tiles[0] = round_up(tiles[0], trips)
        total = prod(tiles)
        # A margin of 16 tiles took 1.28 times a copy's time, of 132 1.23, and of 400, which outran the cache, 1.64.
        lag = min(tiles[0] + self._traits.processors, total) if self._relay else 0
        if total + lag >= ir.MAX_BLOCKS - _MARGIN:
            raise LimitError(f"shape {self._work.shape} is too large for one call with groups; split its first axis")
        if self._relay:
            return tiles, total + lag, [1, -lag, 1, total, 1]
        if self._is_tensor_pass:
            groups = min(ceil_divide(total, trips), tiling.PARTS_PER_PROCESSOR * self._traits.processors)
            if not is_cpu:
                return tiles, groups, [1, 0, total, total, groups]
            trips = ceil_divide(total, groups)
        groups = ceil_divide(total, trips)
        # A second reading starts from the end, which the first has left in the cache.
        first = [-trips, (groups - 1) * trips] if self._given else [trips, 0]
        return tiles, groups, [*first, trips, total, 1]

    @property
    def groups(self) -> int:
        return self._walk[1]

    def launch(self) -> ir.Launch:
        work, extents = self._work, self._shape.extents
        views = self._views + [table.view for table in work.tables() for _ in table.coordinates]
        moved = sum(view.dtype.byte_count(view.size) for view in views[: len(work.inputs) + len(work.outputs)])
        detail = f"{' x '.join(str(mode.extent) for mode in self._frame.modes)} in tiles of {extents[0]} x {extents[1]}"
        return ir.Launch(self._spec(views), self.groups, self._arguments(views), work=2 * moved, detail=detail)

    def _spec(self, views: Sequence[View]) -> GroupSpec:
        work, place, is_gpu = self._work, self._statistics.index, self._traits.kind == "gpu"
        reads, results = self.accesses.reads(), self.accesses.results()
        tables = starmap(self._table_access, self._tables().items())
        writes = [
            Write(step, access, recipe, tuple(map(place, statistics)), tuple(islice(tables, len(statistics))))
            for (step, _, recipe, statistics, _), access in zip(work.outputs, results)
        ]
        reach = self._walk[0][self._loop() == "rows"] * self._shape.extents[1]
        has_row_runs = any(access.pattern == "rows" for access in reads + results)
        return GroupSpec(
            work.computation,
            self._shape,
            tuple(zip(work.computation.input_positions, reads)),
            tuple(map(self._reduction, self._statistics)),
            tuple((step, place(each)) for step, each in work.row_statistics().items() if each in self._statistics),
            tuple(writes),
            tuple((place(statistic), next(tables)) for statistic, _ in work.goals),
            len(views),
            len(self._frame.modes) - 2,
            self._index_type(len(views)),
            # A GPU's masks are nearly free, and it would rather have one kernel for all sizes.
            (is_gpu or self._loop() == "rows", is_gpu or reach > self._extents[1]),
            (has_row_runs and self._extents[0] % LONGEST_RUN != 0, self._extents[1] % self._shape.width != 0),
            self._loop(),
            self._direction[0] == 0,
        )

    def _index_type(self, columns: int) -> DType:
        modes, tables = self._frame.modes, self._work.tables()
        reaches = [sum(abs(mode.strides[column]) * mode.extent for mode in modes) for column in range(columns)]
        reaches += [*self._extents, self.groups * self._shape.threads, *(prod(table.view.padded) for table in tables)]
        # The loop that clears padding steps by all the launch's threads, and must not wrap.
        limit = 1 << 30 if any(table.is_padded for table in tables) else (1 << 31) - _MARGIN
        return S32 if max(reaches) < limit else S64

    def _loop(self) -> Literal["", "columns", "rows"]:
        if self.walks or self._is_tensor_pass or self._traits.kind == "cpu":
            return "columns" if self._direction[0] else "rows"
        return ""

    def _ahead(self, column: int) -> int:
        """How many elements on a tile prefetches: as far as the next group's, if groups read their tiles twice."""
        if self._loop() == "rows":
            return self._shape.extents[1]
        return self._frame.modes[0].strides[column] if self.walks else tiling.CPU_AHEAD

    def _arguments(self, views: list[View]) -> dict[str, Sequence[ir.Entry]]:
        work, (tiles, groups, walk) = self._work, self._walk
        arguments: dict[str, Sequence[ir.Entry]] = {
            "views": list(map(ir.Address.of, views)),
            "strides": [mode.strides[column] for column in range(len(views)) for mode in self._frame.modes],
            "extents": self._extents,
            "tiles": ir.pack_radices(tiles[:-1]),
            "walk": walk,
            "lead": [self._traits.processors // 2],  # on an H100, 33 and 132 tiles were up to 8 % slower than 66
            "ahead": [self._ahead(column) * view.dtype.bits // 8 for column, view in enumerate(views)],
            "row_length": [float(work.shape[-1])],
        }
        arguments |= {f"seams_{column}": [ir.Address.of(view)] for column, view in self.seams.items()}
        if self._relay:
            arguments |= {"arrivals": [ir.Address.of(self._relay.arrivals)], "strip": ir.pack_radices(tiles[:1])}
        arguments |= {f"number_{place}": [ir.Number(position)] for place, position in enumerate(work.numbers)}
        arguments |= {f"parts_{self._statistics.index(each)}": [self._known[each].size] for each in self._given}
        for column, table in self._tables().items():
            arguments[f"steps_{column}"] = [step for digits in table.view.digits for step in _steps(digits)]
            if table.is_padded:
                (rows, columns), padded = table.view.shape, table.view.padded
                extra, total = padded[1] - columns, prod(padded) - rows * columns
                threads = groups * self._shape.threads
                arguments[f"padding_{column}"] = [rows, columns, extra, rows * extra, total, threads]
        return arguments


def grouped_axes(statistics: Sequence[Statistic]) -> list[int]:
    return sorted({axis for statistic in statistics if not statistic.is_of_tensor for axis in statistic.axes})


def _places(digits: Sequence[tuple[int, int]]) -> list[int]:
    return list(accumulate([size for size, _ in digits[:-1]], mul, initial=1))


def _steps(digits: Sequence[tuple[int, int]]) -> list[int]:
    """What each quotient of an index adds to its offset, beyond what the digits below it have covered."""
    return [stride - size * below for (size, below), (_, stride) in zip([(0, 0), *digits], digits)]
