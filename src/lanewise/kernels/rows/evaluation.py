"""The formula on one tile, with the reductions that it waits for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from lanewise import ir
from lanewise.formula.evaluation import Evaluation
from lanewise.ir import Value
from lanewise.kernels.rows.reduction import Reducer, is_compared_as_bits
from lanewise.kernels.rows.spec import Cell
from lanewise.kernels.rows.subproblem import argument_positions, reduced_step
from lanewise.kernels.rows.tile import Fragment, Tile


class _Arguments(dict[int, Value]):
    """The formula's for one cell. Those that were not loaded at the start are loaded when they are first used."""

    def __init__(self, tile: Tile, cell: Cell, loaded: Mapping[int, Value]) -> None:
        super().__init__(loaded)
        self._tile, self._cell = tile, cell

    def __missing__(self, position: int) -> Value:
        access = dict(self._tile.spec.reads)[position]
        return self.setdefault(position, self._tile.read(access, [self._cell])[self._cell])


class TileEvaluation:
    """Loads at once all that is needed for these steps, and for the terms or the results of these reductions."""

    def __init__(
        self,
        tile: Tile,
        reducers: Sequence[Reducer],
        steps: Iterable[int] = (),
        terms_of: Iterable[int] = (),
        results_of: Iterable[int] = (),
    ) -> None:
        spec, typed = tile.spec, tile.spec.computation
        self._spec, self.tile, self._reducers = spec, tile, reducers
        self._terms = [reduced_step(typed.formula, each.step, each.kind) for each in spec.reductions]
        self._reductions, positions = self._needs([*steps, *(self._terms[index] for index in terms_of)], {*results_of})
        early = [(position, access) for position, access in spec.reads if position in positions and not access.is_late]
        self._arrays = {position: tile.read(access, tile.cells) for position, access in early}
        numbers = {
            position: ir.parameter(f"number_{place}", dtype)
            for place, (position, dtype) in enumerate(zip(typed.number_positions, typed.number_types))
        }
        self.cells: dict[Cell, Evaluation] = {}
        for cell in tile.cells:
            loaded = numbers | {position: fragment[cell] for position, fragment in self._arrays.items()}
            self.cells[cell] = Evaluation(typed, _Arguments(tile, cell, loaded))

    def _needs(self, steps: Iterable[int], reductions: set[int]) -> tuple[list[int], set[int | str]]:
        """The reductions, in order, and the positions of the arguments."""
        formula = self._spec.computation.formula
        places = set(formula.needed_by(steps))
        for index, reduction in reversed(list(enumerate(self._spec.reductions))):
            if reduction.kind != "amax" and reduction.step in places:
                reductions.add(index)
            if index in reductions and reduction.source == "tile":
                places.update(formula.needed_by([self._terms[index]]))
        return sorted(reductions), argument_positions(formula, places)

    def within_thread(self, index: int) -> Value:
        """The thread's own share of a reduction."""
        spec, reducer = self._spec, self._reducers[index]
        step, kind, *_ = spec.reductions[index]
        if kind != "amax":
            return reducer.within_thread(
                self.tile, {cell: each.statistic_term(step) for cell, each in self.cells.items()}
            )
        operation, _, attribute, _ = spec.computation.formula.steps[step]
        if operation == "argument" and attribute in self._arrays:
            dtype = dict(spec.reads)[int(attribute)].dtype
            if is_compared_as_bits(dtype):
                return reducer.within_thread(self.tile, self._arrays[int(attribute)], dtype)
        return reducer.within_thread(self.tile, {cell: each.real(step) for cell, each in self.cells.items()})

    def reduce(self, held: Mapping[int, Fragment]) -> dict[int, Fragment]:
        """The results of the needed reductions, with those that are `held` from earlier."""
        results = dict(held)
        for index in self._reductions:
            reduction = self._spec.reductions[index]
            if reduction.source == "tile":
                results[index] = self._reducers[index].within_tile(self.within_thread(index))
            elif reduction.source in ("given", "atomic") and reduction.access:
                results[index] = self.tile.read_statistic(reduction.access, reduction.spans)
            if reduction.kind != "amax":
                self._supply(reduction.step, results[index])
        return results

    def _supply(self, place: int, results: Fragment) -> None:
        if self._spec.computation.formula.steps[place].operation == "mean":
            dtype = self._spec.computation.statistic_type(place)
            results = {cell: total / ir.parameter(f"count_{place}", dtype) for cell, total in results.items()}
        for cell, value in results.items():
            self.cells[cell].supply(place, value)
