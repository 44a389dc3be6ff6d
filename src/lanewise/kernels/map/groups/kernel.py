"""The kernel: a pass over the group's tiles for each reduction that spans them, then one that writes the results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from lanewise import ir
from lanewise.core.dtypes import F32, U32
from lanewise.core.traits import Traits
from lanewise.ir import Value
from lanewise.kernels.map.evaluation import Evaluation
from lanewise.kernels.map.groups import writing
from lanewise.kernels.map.groups.recipes import encode, scaling, tensor_scale
from lanewise.kernels.map.groups.reduction import NEUTRAL, Reducer, across_threads, combine
from lanewise.kernels.map.groups.spec import GroupSpec, Record, Write
from lanewise.kernels.map.groups.tile import Cell, Cells, Tile, pointer, table_offset


def build(spec: GroupSpec, traits: Traits) -> ir.Kernel:
    with ir.building("groups", traits, spec.shape.threads, spec.shape.resident) as builder:
        _Kernel(spec).emit()
    return builder.finish()


class _Pass:
    """The formula on one tile. All that the wanted steps and reductions need is loaded at once, and then reduced."""

    def __init__(self, spec: GroupSpec, number: Value, steps: Iterable[int], reductions: Iterable[int]) -> None:
        self._spec, self.tile, typed = spec, Tile(spec, number), spec.computation
        self._reductions, positions = self._needs(steps, set(reductions))
        arrays = {position: self.tile.read(access) for position, access in spec.reads if position in positions}
        numbers = {
            position: ir.parameter(f"number_{place}", dtype)
            for place, (position, dtype) in enumerate(zip(typed.number_positions, typed.number_types))
        }
        self.evaluations = {
            cell: Evaluation(typed, {**numbers, **{position: cells[cell] for position, cells in arrays.items()}})
            for cell in self.tile.cells
        }

    def _needs(self, steps: Iterable[int], reductions: set[int]) -> tuple[list[int], set[int | str]]:
        """The reductions, in order, and the positions of the arguments."""
        spec, formula = self._spec, self._spec.computation.formula
        places = set(formula.needed_by(steps))
        for index, reduction in reversed(list(enumerate(spec.reductions))):
            if any(place in places for place, other in spec.statistics if other == index):
                reductions.add(index)
            if index in reductions and reduction.source == "tile":
                places.update(formula.needed_by([reduction.step]))
        arguments = [formula.steps[place] for place in places if formula.steps[place].operation == "argument"]
        return sorted(reductions), {step.attribute for step in arguments}

    def values(self, step: int) -> Cells:
        return {cell: evaluation.real(step) for cell, evaluation in self.evaluations.items()}

    def reduce(self, held: dict[int, Cells]) -> dict[int, Cells]:
        """The results of the needed reductions, with those that are `held` from earlier."""
        spec, results = self._spec, dict(held)
        for index in self._reductions:
            reduction = spec.reductions[index]
            if reduction.source == "tile":
                reducer = Reducer(reduction, spec.shape)
                results[index] = reducer.within_tile(reducer.within_thread(self.tile, self.values(reduction.step)))
            elif reduction.source == "given" and reduction.access:
                loaded = self.tile.read(reduction.access)
                results[index] = {cell: bits.bits_as(reduction.access.dtype) for cell, bits in loaded.items()}
            for place in [place for place, other in spec.statistics if other == index]:
                self._supply(place, results[index])
        return results

    def _supply(self, place: int, cells: Cells) -> None:
        is_mean = self._spec.computation.formula.steps[place].operation == "row_mean"
        for cell, value in cells.items():
            self.evaluations[cell].supply(place, value / ir.parameter("row_length", value.dtype) if is_mean else value)


class _Kernel:
    def __init__(self, spec: GroupSpec) -> None:
        self._spec = spec
        self._held: dict[int, Cells] = {}
        self._cells = [(row, chunk) for row in range(spec.shape.rows) for chunk in range(spec.shape.chunks)]
        self._first = ir.group_index() * ir.parameter("walk", U32, 5, 0) + ir.parameter("walk", U32, 5, 1)

    def emit(self) -> None:
        spec = self._spec
        records: dict[str, list[Record]] = {source: [] for source in ("tile", "given", "loop", "parts")}
        for record in spec.records:
            records[spec.reductions[record.reductions[0]].source].append(record)
        if spec.loop:
            self._gather_parts()
        for index, reduction in enumerate(spec.reductions):
            if reduction.source == "loop":
                self._reduce_in_loop(index)
        if spec.writes or records["tile"] or records["given"]:
            self._write(records["tile"] + records["given"])
        for record in records["loop"]:
            self._record(Tile(spec, self._first), record, self._held)
        for record in records["parts"]:
            is_first = (ir.group_index() | ir.thread_index()).equal(0)
            ir.store(pointer(spec, record.view), 0, self._recorded(record, self._held, (0, 0)), mask=is_first)
        for record in spec.records:
            if record.is_padded:
                self._clear_padding(record)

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
                result = across_threads(reduction.kind, total.get(), spec.shape.threads - 1, spec.shape.threads)
                self._held[index] = dict.fromkeys(self._cells, result)

    def _reduce_in_loop(self, index: int) -> None:
        spec, reduction = self._spec, self._spec.reductions[index]
        reducer = Reducer(reduction, spec.shape)
        neutral = ir.constant(NEUTRAL[reduction.kind], spec.computation.register, reducer.width)
        totals = {leader: ir.Variable(neutral) for leader in dict.fromkeys(map(reducer.leader, self._cells))}
        with self._tiles() as number:
            current = _Pass(spec, number, [reduction.step], ())
            if not spec.writes:
                self._prefetch(current.tile)
            current.reduce(self._held)
            for leader, value in reducer.within_thread(current.tile, current.values(reduction.step)).items():
                totals[leader].set(combine(reduction.kind, totals[leader].get(), value))
        self._held[index] = reducer.within_tile({leader: total.get() for leader, total in totals.items()})

    def _write(self, records: list[Record]) -> None:
        spec = self._spec
        with self._tiles() as number:
            wanted = [index for write in spec.writes for index in write.reductions]
            wanted += [index for record in records for index in record.reductions]
            current = _Pass(spec, number, [write.step for write in spec.writes], wanted)
            if not spec.loop:
                self._gather_parts()  # while the tile's loads are in flight
            self._prefetch(current.tile)
            results = current.reduce(self._held)
            for write in spec.writes:
                cells = {cell: self._bits(write, current, results, cell) for cell in self._cells}
                writing.write(current.tile, write.access, cells)
            for record in records:
                self._record(current.tile, record, results)

    def _bits(self, write: Write, current: _Pass, results: dict[int, Cells], cell: Cell) -> Value:
        evaluation = current.evaluations[cell]
        if write.recipe is None:
            return evaluation.bits(write.step, write.access.dtype)
        found = scaling(write.recipe, *[results[index][cell].to(F32) for index in write.reductions])
        return encode(write.recipe, found, evaluation.real(write.step).to(F32))

    def _recorded(self, record: Record, results: dict[int, Cells], cell: Cell) -> Value:
        values = [results[index][cell] for index in record.reductions]
        if record.recipe is None:
            return values[0]
        if record.recipe.has_tensor_scale and len(values) == 1:
            return tensor_scale(record.recipe, values[0].to(F32))
        return scaling(record.recipe, *[value.to(F32) for value in values]).bits

    def _record(self, tile: Tile, record: Record, results: dict[int, Cells]) -> None:
        cells = {cell: self._recorded(record, results, cell) for cell in self._cells}
        if record.shifts:
            tile.record(record, self._spec.reductions[record.reductions[0]].spans, cells)
        else:
            ir.store(pointer(self._spec, record.view), ir.group_index(), cells[0, 0], mask=ir.thread_index().equal(0))

    def _clear_padding(self, record: Record) -> None:
        """All threads of the launch share the strip beside a matrix of scales and the strip below it."""
        assert record.recipe is not None
        spec, index_type = self._spec, self._spec.index_type
        rows, columns, extra_columns, beside, total, threads = ir.parameters(f"padding_{record.view}", index_type, 6)
        start = ir.group_index().to(index_type) * spec.shape.threads + ir.thread_index().to(index_type)
        with ir.count(start, total, threads) as entry:
            is_beside = entry < beside
            place = ir.select(is_beside, entry, entry - beside)
            width = ir.select(is_beside, extra_columns, columns + extra_columns)
            indices = [place // width + ir.select(is_beside, 0, rows), place % width + ir.select(is_beside, columns, 0)]
            zero = ir.constant(0, record.recipe.scale_type.raw)
            ir.store(pointer(spec, record.view), table_offset(spec, record, indices), zero)
