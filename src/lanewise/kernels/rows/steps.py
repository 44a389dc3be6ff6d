"""The formula on one tile, with the reductions that it waits for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from lanewise import ir
from lanewise.formula.evaluation import Evaluation
from lanewise.ir import Value
from lanewise.kernels.rows.reduction import Reducer, is_compared_as_bits
from lanewise.kernels.rows.spec import Cell
from lanewise.kernels.rows.tile import Cells, Tile


class _Arguments(dict[int, Value]):
    """The formula's for one cell. Those that were not loaded at the start are loaded when they are first used."""

    def __init__(self, tile: Tile, cell: Cell, loaded: Mapping[int, Value]) -> None:
        super().__init__(loaded)
        self._tile, self._cell = tile, cell

    def __missing__(self, position: int) -> Value:
        access = dict(self._tile.spec.reads)[position]
        return self.setdefault(position, self._tile.read(access, [self._cell])[self._cell])


class Steps:
    """What the wanted steps and reductions need from memory is loaded at once, and then reduced."""

    def __init__(self, tile: Tile, steps: Iterable[int], reductions: Iterable[int]) -> None:
        spec, typed = tile.spec, tile.spec.computation
        self._spec, self.tile = spec, tile
        self._reductions, positions = self._needs(steps, set(reductions))
        early = [(position, access) for position, access in spec.reads if position in positions and not access.is_late]
        self._arrays = {position: tile.read(access, tile.cells) for position, access in early}
        numbers = {
            position: ir.parameter(f"number_{place}", dtype)
            for place, (position, dtype) in enumerate(zip(typed.number_positions, typed.number_types))
        }
        self.evaluations: dict[Cell, Evaluation] = {}
        for cell in tile.cells:
            loaded = numbers | {position: cells[cell] for position, cells in self._arrays.items()}
            self.evaluations[cell] = Evaluation(typed, _Arguments(tile, cell, loaded))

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

    def within_thread(self, index: int, reducer: Reducer) -> Value:
        """The thread's own share of a reduction."""
        spec, reduction = self._spec, self._spec.reductions[index]
        operation, _, attribute = spec.computation.formula.steps[reduction.step]
        if operation == "argument" and attribute in self._arrays:
            dtype = dict(spec.reads)[int(attribute)].dtype
            if is_compared_as_bits(reduction.kind, dtype):
                return reducer.within_thread(self.tile, self._arrays[int(attribute)], dtype)
        values = {cell: evaluation.real(reduction.step) for cell, evaluation in self.evaluations.items()}
        return reducer.within_thread(self.tile, values, None)

    def reduce(self, reducers: list[Reducer], held: Mapping[int, Cells]) -> dict[int, Cells]:
        """The results of the needed reductions, with those that are `held` from earlier."""
        spec, results = self._spec, dict(held)
        for index in self._reductions:
            reduction = spec.reductions[index]
            if reduction.source == "tile":
                results[index] = reducers[index].within_tile(self.within_thread(index, reducers[index]))
            elif reduction.source in ("given", "relayed") and reduction.access:
                results[index] = self.tile.read_statistic(reduction.access, reduction.spans)
            for place in [place for place, other in spec.statistics if other == index]:
                self._supply(place, results[index])
        return results

    def _supply(self, place: int, cells: Cells) -> None:
        is_mean = self._spec.computation.formula.steps[place].operation == "row_mean"
        for cell, value in cells.items():
            self.evaluations[cell].supply(place, value / ir.parameter("row_length", value.dtype) if is_mean else value)
