"""From a quantised output's reductions to its stored scales, and to what each of a thread's cells is scaled by."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lanewise import ir
from lanewise.core.dtypes import F32
from lanewise.ir import Value
from lanewise.kernels.rows.evaluation import TileEvaluation
from lanewise.kernels.rows.recipes import Scaling, scaling, tensor_scale, usable_scale, within_reach
from lanewise.kernels.rows.reduction import Reducer
from lanewise.kernels.rows.spec import Cell, RowsSpec, Write
from lanewise.kernels.rows.tables import record, record_cells
from lanewise.kernels.rows.tile import Fragment, Tile, pointer
from lanewise.problem.scaling import Recipe


class Scales:
    """A write's reductions are its groups' amax and perhaps the tensor's; with a zero point, each sign's amax."""

    def __init__(self, spec: RowsSpec, write: Write, recipe: Recipe, reducers: Sequence[Reducer]) -> None:
        self._spec, self._write, self._recipe, self._reducers = spec, write, recipe, reducers
        self._reducer = reducers[write.reductions[0]]
        self._reductions = [spec.reductions[index] for index in write.reductions]
        sources = [reduction.source for reduction in self._reductions]
        is_simple = sources in (["tile"], ["tile", "partials"]) and not write.tensor_scale
        self._is_scattered = is_simple and self._reducer.is_worth_scattering
        self.needs = () if self._is_scattered else write.reductions  # whose results `in_tile` is to be given
        # Whether all of a block's tiles share the groups, so that their scales are stored once they are done.
        self._is_shared = set(sources[: 1 + recipe.has_zero_point]) <= {"loop", "partials"}
        self._given: Fragment = {}  # the caller's tensor scale, in the present tile

    def before_tiles(self, held: Mapping[int, Fragment]) -> None:
        """Scalings that all tiles share are made outside their loop, where the tiles will find them again."""
        if all(index in held for index in self._write.reductions) and not self._write.tensor_scale:
            self._scalings(held)

    def in_tile(self, evaluation: TileEvaluation, results: Mapping[int, Fragment]) -> dict[Cell, Scaling]:
        """Each cell's scaling."""
        self._read_given(evaluation)
        if self._is_scattered:
            return self._made_once(evaluation, [each[0, 0] for each in self._tensor_scales(results)])
        return self._scalings(results)

    def after_tile(self, tile: Tile, results: Mapping[int, Fragment]) -> None:
        """Store the scales of groups that start in the tile. Done before the elements, it cost RMSNorm 6 registers."""
        if not (self._is_scattered or self._is_shared):
            self._store_for_groups(tile, results)
        if self._write.tensor_scale:
            record_cells(tile, self._write.tables[1], self._write.tensor_scale.spans, self._given)
        elif self._recipe.has_tensor_scale and self._reductions[1].source not in ("loop", "partials"):
            self._store(tile, 1, *self._tensor_scales(results))  # a short vector's, which counts as a row

    def after_tiles(self, first: Tile, held: Mapping[int, Fragment]) -> None:
        """Store the scales that belong to no one tile."""
        if self._is_shared and self._write.tensor_scale:
            self._read_given(TileEvaluation(first, self._reducers, steps=[self._write.tensor_scale.step]))
        if self._is_shared:
            self._store_for_groups(first, held)
        if self._recipe.has_tensor_scale and self._write.reductions[-1] in held and not self._write.tensor_scale:
            self._store(first, 1, *self._tensor_scales(held))

    def _read_given(self, evaluation: TileEvaluation) -> None:
        if given := self._write.tensor_scale:
            self._given = {cell: usable_scale(each.real(given.step, F32)) for cell, each in evaluation.cells.items()}

    def _tensor_scales(self, results: Mapping[int, Fragment]) -> list[Fragment]:
        """One, or none if the recipe has none."""
        if self._write.tensor_scale or not self._recipe.has_tensor_scale:
            return [self._given] if self._write.tensor_scale else []
        amaxes = results[self._write.reductions[1]]
        return [{cell: tensor_scale(self._recipe, amax.to(F32)) for cell, amax in amaxes.items()}]

    def _scalings(self, results: Mapping[int, Fragment]) -> dict[Cell, Scaling]:
        """All the thread's scales are made in one vector, which costs a CPU no more than a single one."""
        own = [results[index] for index in self._write.reductions[: 1 + self._recipe.has_zero_point]]
        fragments = [*own, *self._tensor_scales(results)]
        figures = {cell: tuple(each[cell] for each in fragments) for cell in self._spec.shape.cells}
        distinct, width = list(dict.fromkeys(figures.values())), figures[0, 0][0].width

        def joined(level: Sequence[Value]) -> Value:
            is_one = len(set(level)) == 1 and (level[0].width == 1 or len(distinct) == 1)
            return (level[0] if is_one else ir.join([ir.fit(x, x.dtype, width) for x in level])).to(F32)

        amax, *others = map(joined, zip(*distinct))
        amax = within_reach(self._recipe, amax, others[0]) if self._write.tensor_scale else amax
        bits, terms, apply, zero_point = scaling(self._recipe, amax, *others)
        parts = {key: slice(place * width, (place + 1) * width) for place, key in enumerate(distinct)}

        def of(part: slice) -> Scaling:
            point = None if zero_point is None else zero_point[part]
            return Scaling(bits[part], tuple(term[part] for term in terms), apply, point)

        return {cell: of(parts[key]) for cell, key in figures.items()}

    def _store_for_groups(self, tile: Tile, results: Mapping[int, Fragment]) -> None:
        scalings = self._scalings(results).items()
        self._store(tile, 0, {cell: found.bits for cell, found in scalings})
        if zero_points := {cell: found.zero_point for cell, found in scalings if found.zero_point is not None}:
            self._store(tile, 1, zero_points)

    def _store(self, tile: Tile, level: int, stored: Fragment) -> None:
        table, reduction = self._write.tables[level], self._reductions[level]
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
