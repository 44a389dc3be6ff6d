"""The formula on one tile, with the reductions that it waits for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from lanewise import ir
from lanewise.ir import Value
from lanewise.kernels.map.evaluation import Evaluation
from lanewise.kernels.map.groups.reduction import Reducer, is_compared_as_bits
from lanewise.kernels.map.groups.spec import GroupSpec
from lanewise.kernels.map.groups.tile import Cells, Tile


class Steps:
    """All that the wanted steps and reductions need is loaded at once, and then reduced."""

    def __init__(self, spec: GroupSpec, number: Value, steps: Iterable[int], reductions: Iterable[int]) -> None:
        self._spec, self.tile, typed = spec, Tile(spec, number), spec.computation
        self._reductions, positions = self._needs(steps, set(reductions))
        self._arrays = {position: self.tile.read(access) for position, access in spec.reads if position in positions}
        numbers = {
            position: ir.parameter(f"number_{place}", dtype)
            for place, (position, dtype) in enumerate(zip(typed.number_positions, typed.number_types))
        }
        self.evaluations = {
            cell: Evaluation(typed, {**numbers, **{position: cells[cell] for position, cells in self._arrays.items()}})
            for cell in spec.shape.cells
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

    def within_thread(self, index: int, reducer: Reducer) -> Value:
        """The thread's own share of a reduction."""
        spec, reduction = self._spec, self._spec.reductions[index]
        operation, _, attribute = spec.computation.formula.steps[reduction.step]
        for position, access in spec.reads:
            if (operation, attribute) == ("argument", position) and is_compared_as_bits(reduction.kind, access.dtype):
                return reducer.within_thread(self.tile, self._arrays[position], access.dtype)
        values = {cell: evaluation.real(reduction.step) for cell, evaluation in self.evaluations.items()}
        return reducer.within_thread(self.tile, values, None)

    def reduce(self, reducers: list[Reducer], held: Mapping[int, Cells]) -> dict[int, Cells]:
        """The results of the needed reductions, with those that are `held` from earlier."""
        spec, results = self._spec, dict(held)
        for index in self._reductions:
            reduction = spec.reductions[index]
            if reduction.source == "tile":
                results[index] = reducers[index].within_tile(self.within_thread(index, reducers[index]))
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
