"""The kernel: a pass over the group's tiles for each reduction that spans them, then one that writes the results."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

from lanewise import ir
from lanewise.core.dtypes import F32, U32
from lanewise.core.integers import ceil_power_of_two
from lanewise.core.traits import Traits
from lanewise.kernels.rows import relay
from lanewise.kernels.rows.codes import Codes
from lanewise.kernels.rows.prefetching import prefetch
from lanewise.kernels.rows.recipes import encode
from lanewise.kernels.rows.reduction import Accumulator, Exchange, Reducer
from lanewise.kernels.rows.scales import Scales
from lanewise.kernels.rows.spec import GroupSpec
from lanewise.kernels.rows.steps import Steps
from lanewise.kernels.rows.tables import clear_padding, record_cells
from lanewise.kernels.rows.tile import Cells, Tile, pointer
from lanewise.kernels.rows.writing import writer


def build(spec: GroupSpec, traits: Traits) -> ir.Kernel:
    with ir.building("groups", traits, spec.shape.threads, spec.shape.resident) as builder:
        _Kernel(spec).emit()
    return builder.finish()


class _Kernel:
    def __init__(self, spec: GroupSpec) -> None:
        self._spec, self._exchange = spec, Exchange(spec.shape)
        self._reducers = [Reducer(reduction, spec.shape, self._exchange) for reduction in spec.reductions]
        self._held: dict[int, Cells] = {}
        self._first = ir.block_index() * ir.parameter("walk", U32, 5, 0) + ir.parameter("walk", U32, 5, 1)
        self._relayed = [index for index, reduction in enumerate(spec.reductions) if reduction.source == "relayed"]

    def emit(self) -> None:
        spec = self._spec
        if spec.loop:
            self._gather_parts()
        for index, reduction in enumerate(spec.reductions):
            if reduction.source == "loop":
                self._reduce_in_loop(index)
        if spec.goals:
            self._record_goals()
        elif self._relayed:
            self._relay(*self._relayed)
        else:
            self._write()
        for write in spec.writes:
            if write.recipe and write.tables[0].is_padded:
                clear_padding(spec, write.tables[0], write.recipe.scale_type)

    def _relay(self, index: int) -> None:
        """The first groups have no earlier tile to write, and the last have none to reduce."""
        reduction, reducer, total = self._spec.reductions[index], self._reducers[index], ir.parameter("walk", U32, 5, 3)
        with ir.when(ir.block_index() < total):
            steps = Steps(Tile(self._spec, ir.block_index()), [reduction.step], ())
            steps.reduce(self._reducers, self._held)
            relay.contribute(steps.tile, reduction, reducer, steps.within_thread(index, reducer))
        with ir.when(self._first < total):
            self._write()

    def _each_tile(self, visit: Callable[[Tile], None], is_reversed: bool = False, is_streamed: bool = False) -> None:
        if not self._spec.loop:
            visit(Tile(self._spec, self._first, is_streamed=is_streamed))
            return
        _, _, reach, total, step = ir.parameters("walk", U32, 5)
        stop = ir.minimum(self._first + reach, total)
        with ir.count(self._first, stop, step) as number:
            tile = Tile(self._spec, self._first + stop - 1 - number if is_reversed else number, is_streamed=is_streamed)
            if ir.traits().kind == "cpu" and any(self._spec.is_ragged):
                # The branches round each access would slow every tile: RMSNorm took 1.6 times as long on a Zen 3.
                with ir.when(~tile.crosses_edge()):
                    visit(tile.without_edges())
                with ir.when(tile.crosses_edge()):
                    visit(tile)
            else:
                visit(tile)
            if any(reduction.source == "tile" for reduction in self._spec.reductions):
                ir.barrier()  # the next tile's reductions use the same local memory

    def _gather_parts(self) -> None:
        spec, register = self._spec, self._spec.computation.register
        for index, reduction in enumerate(spec.reductions):
            if reduction.source == "parts" and reduction.access:
                total = Accumulator(reduction.kind, register)
                with ir.count(ir.thread_index(), ir.parameter(f"parts_{index}", U32), spec.shape.threads) as part:
                    total.add(ir.load(pointer(spec, reduction.access.view), part, register))
                result = self._exchange.reduce(
                    reduction.kind, total.result(), ceil_power_of_two(spec.shape.threads) - 1
                )
                self._held[index] = dict.fromkeys(spec.shape.cells, result)

    def _reduce_in_loop(self, index: int) -> None:
        spec, reduction, reducer = self._spec, self._spec.reductions[index], self._reducers[index]
        total = Accumulator(reduction.kind, spec.computation.register, reducer.width)

        def reduce(tile: Tile) -> None:
            steps = Steps(tile, [reduction.step], ())
            if not spec.writes:
                prefetch(steps.tile)
            steps.reduce(self._reducers, self._held)
            total.add(steps.within_thread(index, reducer))

        self._each_tile(reduce)
        self._held[index] = reducer.within_tile(total.result())

    def _record_goals(self) -> None:
        spec = self._spec
        of_tiles = {index: table for index, table in spec.goals if index not in self._held}

        def record(tile: Tile) -> None:
            results = Steps(tile, (), of_tiles).reduce(self._reducers, self._held)
            for index, table in of_tiles.items():
                record_cells(tile, table, spec.reductions[index].spans, results[index])

        if of_tiles:
            self._each_tile(record)
        for index, table in spec.goals:
            if not table.shifts:
                is_first = ir.thread_index().equal(0)
                ir.store(pointer(spec, table.view), ir.block_index(), self._held[index][0, 0], mask=is_first)
            elif index not in of_tiles:
                record_cells(Tile(spec, self._first), table, spec.reductions[index].spans, self._held[index])

    def _write(self) -> None:
        spec = self._spec
        scales = {
            write: Scales(spec, write, write.recipe, self._reducers[write.reductions[0]])
            for write in spec.writes
            if write.recipe
        }
        for each in scales.values():
            each.before_tiles(self._held)

        def write_tile(tile: Tile) -> None:
            needs = [index for each in scales.values() for index in each.needs]
            steps = Steps(tile, [write.step for write in spec.writes], needs)
            prefetch(tile)
            if not spec.loop:
                self._gather_parts()  # while the tile's loads are in flight
            if self._relayed:
                relay.await_strip(tile.number, spec.shape.threads)
            results = steps.reduce(self._reducers, self._held)
            scalings = {write: each.in_tile(steps, results) for write, each in scales.items()}
            writers = {write: writer(tile, write.access) for write in spec.writes}
            # All copies of a cell are made at once, which frees its registers.
            for (cell, evaluation), (write, store) in product(steps.evaluations.items(), writers.items()):
                if write.recipe:
                    store(cell, encode(write.recipe, scalings[write][cell], evaluation.real(write.step).to(F32)))
                else:
                    store(cell, Codes(evaluation.bits(write.step, write.access.dtype)))
            for each in scales.values():
                each.after_tile(tile, results)

        # A second reading starts from the end, which is likeliest to be in the cache. A CPU's holds it all.
        self._each_tile(write_tile, is_reversed=ir.traits().kind == "gpu", is_streamed=bool(self._relayed))
        for each in scales.values():
            each.after_tiles(Tile(spec, self._first), self._held)
