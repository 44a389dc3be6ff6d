"""From a quantised output's reductions to its stored scales, and to what each of a thread's cells is scaled by."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lanewise import ir
from lanewise.core.dtypes import F32
from lanewise.ir import Value
from lanewise.kernels.rows.evaluation import TileEvaluation
from lanewise.kernels.rows.recipes import Scaling, scaling, tensor_scale
from lanewise.kernels.rows.reduction import Reducer
from lanewise.kernels.rows.spec import Cell, RowsSpec, Write
from lanewise.kernels.rows.tables import record, record_cells
from lanewise.kernels.rows.tile import Fragment, Tile, pointer
from lanewise.problem.scaling import Recipe


class Scales:
    """The first of a write's reductions is its groups'. A second is the tensor's."""

    def __init__(self, spec: RowsSpec, write: Write, recipe: Recipe, reducer: Reducer) -> None:
        self._spec, self._write, self._recipe, self._reducer = spec, write, recipe, reducer
        self._reductions = [spec.reductions[index] for index in write.reductions]
        sources = [reduction.source for reduction in self._reductions]
        self._is_scattered = sources in (["tile"], ["tile", "partials"]) and reducer.is_worth_scattering
        self.needs = () if self._is_scattered else write.reductions  # whose results `in_tile` is to be given

    def before_tiles(self, held: Mapping[int, Fragment]) -> None:
        """Scalings that all tiles share are made outside their loop, where the tiles will find them again."""
        if all(index in held for index in self._write.reductions):
            self._scalings(held)

    def in_tile(self, evaluation: TileEvaluation, results: Mapping[int, Fragment]) -> dict[Cell, Scaling]:
        """Each cell's scaling."""
        if self._is_scattered:
            return self._made_once(evaluation, [results[index][0, 0].to(F32) for index in self._write.reductions[1:]])
        return self._scalings(results)

    def after_tile(self, tile: Tile, results: Mapping[int, Fragment]) -> None:
        """Store the scales of groups that start in the tile. Done before the elements, it cost RMSNorm 6 registers."""
        if not self._is_scattered:
            self._store(tile, results, ("tile", "given", "atomic"))

    def after_tiles(self, first: Tile, held: Mapping[int, Fragment]) -> None:
        """Store the scales that belong to no one tile."""
        self._store(first, held, ("loop", "partials"))

    def _scalings(self, results: Mapping[int, Fragment]) -> dict[Cell, Scaling]:
        """All the thread's scales are made in one vector, which costs a CPU no more than a single one."""
        amaxes = {
            cell: tuple(results[index][cell] for index in self._write.reductions) for cell in self._spec.shape.cells
        }
        distinct, width = list(dict.fromkeys(amaxes.values())), amaxes[0, 0][0].width
        joined = [
            level[0] if len(set(level)) == 1 else ir.join([ir.fit(amax, amax.dtype, width) for amax in level])
            for level in zip(*distinct)
        ]
        bits, terms, apply = scaling(self._recipe, *[amax.to(F32) for amax in joined])
        parts = {key: slice(place * width, (place + 1) * width) for place, key in enumerate(distinct)}
        return {
            cell: Scaling(bits[parts[key]], tuple(term[parts[key]] for term in terms), apply)
            for cell, key in amaxes.items()
        }

    def _store(self, tile: Tile, results: Mapping[int, Fragment], sources: Sequence[str]) -> None:
        for level, (index, table) in enumerate(zip(self._write.reductions, self._write.tables)):
            reduction = self._reductions[level]
            if reduction.source not in sources:
                continue
            if level:
                stored = {cell: tensor_scale(self._recipe, amax.to(F32)) for cell, amax in results[index].items()}
            else:
                stored = {cell: found.bits for cell, found in self._scalings(results).items()}
            if reduction.source == "partials":
                is_first = (tile.number | ir.thread_index()).equal(0)
                offset = tile.looked_up(table.view, ir.constant(0, self._spec.index_type), *tile.origin)
                is_first = tile.where_found(table.view, *tile.origin, is_first)
                ir.store(pointer(self._spec, table.view), offset, stored[0, 0], mask=is_first)
            else:
                record_cells(tile, table, reduction.spans, stored)

    def _made_once(self, evaluation: TileEvaluation, outer: Sequence[Value]) -> dict[Cell, Scaling]:
        """One thread makes and stores each scale, and hands its terms to the others."""
        tile, made = evaluation.tile, list[Scaling]()

        def finish(amax: Value, row: Value, column: Value) -> Sequence[Value]:
            made.append(scaling(self._recipe, amax, *outer))
            inside = (row < tile.extents[0]) & (column < tile.extents[1])
            record(tile, self._write.tables[0], self._reductions[0].spans, (row, column), made[-1].bits, inside)
            return made[-1].terms

        terms = self._reducer.finished_once(tile, evaluation.within_thread(self._write.reductions[0]), finish)
        return {cell: made[0]._replace(terms=tuple(term[cell] for term in terms)) for cell in tile.cells}
