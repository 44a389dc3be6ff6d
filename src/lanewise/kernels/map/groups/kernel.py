"""The kernel: a pass over the group's tiles for each reduction that spans them, then one that writes the results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from lanewise import ir
from lanewise.core.dtypes import F32, U32
from lanewise.core.traits import Traits
from lanewise.ir import Value
from lanewise.kernels.map.groups.recipes import Scaling, encode, scaling, stored_scale
from lanewise.kernels.map.groups.reduction import NEUTRAL, Exchange, Reducer, combine
from lanewise.kernels.map.groups.spec import Cell, GroupSpec, TableAccess, Write
from lanewise.kernels.map.groups.steps import Steps
from lanewise.kernels.map.groups.tables import clear_padding, record, record_cells
from lanewise.kernels.map.groups.tile import Cells, Tile, pointer
from lanewise.kernels.map.groups.writing import writer


def build(spec: GroupSpec, traits: Traits) -> ir.Kernel:
    with ir.building("groups", traits, spec.shape.threads, spec.shape.resident) as builder:
        _Kernel(spec).emit()
    return builder.finish()


class _Kernel:
    def __init__(self, spec: GroupSpec) -> None:
        self._spec, self._exchange = spec, Exchange(spec.shape.threads)
        self._reducers = [Reducer(reduction, spec.shape, self._exchange) for reduction in spec.reductions]
        self._held: dict[int, Cells] = {}
        self._first = ir.group_index() * ir.parameter("walk", U32, 5, 0) + ir.parameter("walk", U32, 5, 1)

    def emit(self) -> None:
        spec = self._spec
        if spec.loop:
            self._gather_parts()
        for index, reduction in enumerate(spec.reductions):
            if reduction.source == "loop":
                self._reduce_in_loop(index)
        if spec.goal:
            self._record_goal(*spec.goal)
        else:
            self._write()
        for write in spec.writes:
            self._store_scales(write, Tile(spec, self._first), self._held, ("loop", "parts"))
            if write.recipe and write.tables[0].is_padded:
                clear_padding(spec, write.tables[0], write.recipe.scale_type)

    @contextmanager
    def _tiles(self) -> Iterator[Value]:
        if not self._spec.loop:
            yield self._first
            return
        _, _, reach, total, step = ir.parameters("walk", U32, 5)
        with ir.count(self._first, ir.minimum(self._first + reach, total), step) as number:
            yield number
            if any(reduction.source == "tile" for reduction in self._spec.reductions):
                ir.barrier()  # the next tile's reductions use the same local memory

    def _prefetch(self, tile: Tile) -> None:
        if ir.traits().kind == "cpu":
            for access in [access for _, access in self._spec.reads] + [write.access for write in self._spec.writes]:
                tile.prefetch(access)

    def _gather_parts(self) -> None:
        spec, register = self._spec, self._spec.computation.register
        for index, reduction in enumerate(spec.reductions):
            if reduction.source == "parts" and reduction.access:
                total = ir.Variable(ir.constant(NEUTRAL[reduction.kind], register))
                with ir.count(ir.thread_index(), ir.parameter(f"parts_{index}", U32), spec.shape.threads) as part:
                    found = ir.load(pointer(spec, reduction.access.view), part, register)
                    total.set(combine(reduction.kind, total.get(), found))
                result = self._exchange.reduce(reduction.kind, total.get(), spec.shape.threads - 1)
                self._held[index] = dict.fromkeys(spec.shape.cells, result)

    def _reduce_in_loop(self, index: int) -> None:
        spec, reduction, reducer = self._spec, self._spec.reductions[index], self._reducers[index]
        neutral = ir.constant(NEUTRAL[reduction.kind], spec.computation.register, reducer.width)
        totals = [ir.Variable(neutral) for _ in reducer.leaders]
        with self._tiles() as number:
            steps = Steps(spec, number, [reduction.step], ())
            if not spec.writes:
                self._prefetch(steps.tile)
            steps.reduce(self._reducers, self._held)
            for total, value in zip(totals, steps.within_thread(index, reducer)):
                total.set(combine(reduction.kind, total.get(), value))
        self._held[index] = reducer.within_tile([total.get() for total in totals])

    def _record_goal(self, index: int, table: TableAccess) -> None:
        spec, spans = self._spec, self._spec.reductions[index].spans
        if not table.shifts:
            ir.store(
                pointer(spec, table.view), ir.group_index(), self._held[index][0, 0], mask=ir.thread_index().equal(0)
            )
        elif index in self._held:
            record_cells(Tile(spec, self._first), table, spans, self._held[index])
        else:
            with self._tiles() as number:
                steps = Steps(spec, number, (), [index])
                record_cells(steps.tile, table, spans, steps.reduce(self._reducers, self._held)[index])

    def _write(self) -> None:
        spec = self._spec
        with self._tiles() as number:
            wanted = [index for write in spec.writes if not self._is_dealt(write) for index in write.reductions]
            steps = Steps(spec, number, [write.step for write in spec.writes], wanted)
            self._prefetch(steps.tile)
            if not spec.loop:
                self._gather_parts()  # while the tile's loads are in flight
            results = steps.reduce(self._reducers, self._held)
            scalings = [self._scalings(write, steps, results) if write.recipe else {} for write in spec.writes]
            writers = [writer(steps.tile, write.access) for write in spec.writes]
            for (
                cell,
                evaluation,
            ) in steps.evaluations.items():  # all copies of a cell at once, which frees its registers
                for write, found, store in zip(spec.writes, scalings, writers):
                    if write.recipe:
                        store(cell, encode(write.recipe, found[cell], evaluation.real(write.step).to(F32)))
                    else:
                        store(cell, evaluation.bits(write.step, write.access.dtype))

    def _is_dealt(self, write: Write) -> bool:
        sources = [self._spec.reductions[index].source for index in write.reductions]
        return sources in (["tile"], ["tile", "parts"]) and self._reducers[write.reductions[0]].is_worth_dealing

    def _scalings(self, write: Write, steps: Steps, results: Mapping[int, Cells]) -> dict[Cell, Scaling]:
        """Each cell's. The scales of groups that lie within the tile are stored."""
        assert write.recipe
        if self._is_dealt(write):
            return self._dealt_scalings(write, steps)
        self._store_scales(write, steps.tile, results, ("tile", "given"))
        return {cell: scaling(write.recipe, *_amaxes(write, results, cell)) for cell in self._spec.shape.cells}

    def _store_scales(self, write: Write, tile: Tile, results: Mapping[int, Cells], sources: Sequence[str]) -> None:
        spec = self._spec
        for level, (index, table) in enumerate(zip(write.reductions, write.tables)):
            reduction = spec.reductions[index]
            if reduction.source not in sources:
                continue
            assert write.recipe
            bits = {cell: stored_scale(write.recipe, *_amaxes(write, results, cell, level)) for cell in tile.cells}
            if reduction.source == "parts":
                ir.store(pointer(spec, table.view), 0, bits[0, 0], mask=(ir.group_index() | ir.thread_index()).equal(0))
            else:
                record_cells(tile, table, reduction.spans, bits)

    def _dealt_scalings(self, write: Write, steps: Steps) -> dict[Cell, Scaling]:
        """One thread makes and stores each scale, and hands its terms to the others."""
        index, made = write.reductions[0], list[Scaling]()

        def finish(amax: Value, row: Value, column: Value) -> Sequence[Value]:
            assert write.recipe
            made.append(scaling(write.recipe, amax, *_amaxes(write, self._held, (0, 0), 1)))
            inside = (row < steps.tile.extents[0]) & (column < steps.tile.extents[1])
            record(
                steps.tile, write.tables[0], self._spec.reductions[index].spans, (row, column), made[-1].bits, inside
            )
            return made[-1].terms

        reducer = self._reducers[index]
        terms = reducer.dealt(steps.tile, steps.within_thread(index, reducer), finish)
        return {cell: made[0]._replace(terms=tuple(term[cell] for term in terms)) for cell in self._spec.shape.cells}


def _amaxes(write: Write, results: Mapping[int, Cells], cell: Cell, level: int = 0) -> list[Value]:
    """The largest magnitudes that the scale at a level is made of: the group's is level 0, and the tensor's 1."""
    return [results[index][cell].to(F32) for index in write.reductions[level:]]
