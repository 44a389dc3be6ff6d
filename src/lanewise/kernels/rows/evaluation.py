"""The formula on one tile, with the reductions that it waits for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from lanewise import ir
from lanewise.core.dtypes import U32
from lanewise.formula.evaluation import Evaluation
from lanewise.ir import Value
from lanewise.kernels.rows.online import OnlineSoftmax, online_pairs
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


def _disguised(value: Value) -> Value:
    """The same bits. The compiler cannot tell, so it computes from them again rather than keep earlier results."""
    is_packed = value.dtype.bits < 32 <= value.width * value.dtype.bits
    return (value.bits_as(U32) * ir.parameter("one", U32)).bits_as(value.dtype) if is_packed else value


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
        self._numbers = {
            position: ir.parameter(f"number_{place}", dtype)
            for place, (position, dtype) in enumerate(zip(typed.number_positions, typed.number_types))
        }
        self._supplied: dict[int, Fragment] = {}
        self._start()

    def _start(self) -> None:
        self.cells: dict[Cell, Evaluation] = {}
        for cell in self.tile.cells:
            loaded = self._numbers | {position: fragment[cell] for position, fragment in self._arrays.items()}
            self.cells[cell] = Evaluation(self._spec.computation, _Arguments(self.tile, cell, loaded))
            for place, results in self._supplied.items():
                self.cells[cell].supply(place, results[cell])

    def _forget(self) -> None:
        """Drop all that was computed from the elements, so that only their stored bits hold registers."""
        if self._spec.shape.recomputes:
            for position, fragment in self._arrays.items():
                self._arrays[position] = {cell: _disguised(value) for cell, value in fragment.items()}
            self._start()

    def _fresh_terms(self, index: int) -> Fragment:
        terms = self.terms(index)
        self._forget()
        return terms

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

    def terms(self, index: int) -> Fragment:
        """Of one of the formula's own statistics."""
        return {cell: each.statistic_term(self._spec.reductions[index].step) for cell, each in self.cells.items()}

    def supply_terms(self, index: int, terms: Fragment) -> None:
        """Spare the formula from computing them again."""
        for cell, value in terms.items():
            self.cells[cell].supply(self._terms[index], value)

    def within_thread(self, index: int) -> Value:
        """The thread's own share of a reduction."""
        spec, reducer = self._spec, self._reducers[index]
        step, kind, *_ = spec.reductions[index]
        if kind != "amax":
            return reducer.within_thread(self.tile, self.terms(index))
        operation, _, attribute, _ = spec.computation.formula.steps[step]
        if operation == "argument" and attribute in self._arrays:
            dtype = dict(spec.reads)[int(attribute)].dtype
            if is_compared_as_bits(dtype):
                return reducer.within_thread(self.tile, self._arrays[int(attribute)], dtype)
        return reducer.within_thread(self.tile, {cell: each.real(step) for cell, each in self.cells.items()})

    def reduce(self, held: Mapping[int, Fragment]) -> dict[int, Fragment]:
        """The results of the needed reductions, with those that are `held` from earlier."""
        results, pairs = dict(held), online_pairs(self._spec)
        for index in self._reductions:
            reduction = self._spec.reductions[index]
            if reduction.source == "tile" and pairs.get(index) in self._reductions:
                softmax = OnlineSoftmax(self._reducers[index], self._reducers[pairs[index]])
                results[index], results[pairs[index]] = softmax.of_tile(self.tile, partial(self._fresh_terms, index))
            elif reduction.source == "tile" and index not in results:
                results[index] = self._reducers[index].within_tile(self.within_thread(index))
                self._forget()
            elif reduction.source in ("given", "atomic") and reduction.access:
                results[index] = self.tile.read_statistic(reduction.access, reduction.spans)
            if reduction.kind != "amax":
                self._supply(reduction.step, results[index])
        return results

    def _supply(self, place: int, results: Fragment) -> None:
        if self._spec.computation.formula.steps[place].operation == "mean":
            dtype = self._spec.computation.statistic_type(place)
            results = {cell: total / ir.parameter(f"count_{place}", dtype) for cell, total in results.items()}
        self._supplied[place] = results
        for cell, value in results.items():
            self.cells[cell].supply(place, value)
