"""The maximum and the sum of a softmax in one pass, or with one exchange among a cluster's blocks.

The terms `exp(x - max)` need the row's maximum. So each part of the row first sums `exp(x - reference)`, with a
reference near its own maximum, and the parts' sums are multiplied by `exp(reference - max)` when they meet:

    part       1, 3            -inf, -inf          4, 2
    reference  3               the lowest float    4
    sum        e^-2 + 1        0                   1 + e^-2          in all: (e^-2 + 1) e^-1 + 0 + (1 + e^-2)

A reference is never -inf, so a part that is masked out adds nothing. The terms take the quick exponential, whose error
grows with the distance from the reference, while their weight in the sum falls much faster.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable

from lanewise import ir
from lanewise.blocks.accumulation import Accumulator, pairwise_total
from lanewise.blocks.collectives import MAXIMUM, SUM, cluster_partials, warp_reduce
from lanewise.core.dtypes import F32, DType
from lanewise.formula.softmax import maximum_under
from lanewise.ir import Value
from lanewise.ir.maths.exponential import exp, quick_exp
from lanewise.kernels.rows.kept import are_terms_written
from lanewise.kernels.rows.reduction import LazyFragment, Reducer
from lanewise.kernels.rows.spec import RowsSpec
from lanewise.kernels.rows.tile import Fragment, Tile
from lanewise.problem.scaling import WHOLE


def online_pairs(spec: RowsSpec) -> dict[int, int]:
    """For each maximum that is found together with its sum, the sum. Both are indices of reductions.

    Two plain reductions cost less where their exponentials can be kept for the results, in registers or in scratch.
    """
    pairs = {}
    for index, total in enumerate(spec.reductions):
        step = maximum_under(spec.computation.formula, total.step) if total.kind == "sum" else None
        if step is None or total.source not in ("tile", "loop") or total.spans[0] != 1 or spec.shape.rows > 1:
            continue
        are_held = total.source == "tile" and not spec.shape.recomputes and are_terms_written(spec, total)
        maximum = total._replace(step=step, kind="max")
        if maximum in spec.reductions and not are_held and index != spec.kept:
            pairs[spec.reductions.index(maximum)] = index
    return pairs


def _lowest(dtype: DType) -> float:
    return -float.fromhex("0x1.fffffep127") if dtype is F32 else -sys.float_info.max


def _reference(maximum: Value) -> Value:
    return ir.maximum(maximum, _lowest(maximum.dtype))


class OnlineSoftmax:
    """Its results are the maximum and the sum, for each of the thread's cells."""

    def __init__(self, maximum: Reducer, total: Reducer) -> None:
        self._maximum, self._total = maximum, total

    def of_tile(self, tile: Tile, cells: Fragment, again: Callable[[Value], Fragment]) -> tuple[Fragment, Fragment]:
        """Each thread's elements are a part, or in a cluster each warp's. `again` gives them after a maximum."""
        maximum, lanes = self._largest(tile, cells), ir.traits().warp_size
        if tile.spec.shape.cluster_blocks == 1:
            reference = _reference(maximum)
            return self._merged(maximum, reference, self._sum(tile, again(maximum), reference))
        maximum = warp_reduce(maximum, MAXIMUM, lanes)
        total = warp_reduce(self._sum(tile, again(maximum), _reference(maximum)), SUM, lanes)
        parts = cluster_partials(ir.join([maximum, total]), ir.vector([-math.inf, 0.0], total.dtype))
        maximum = warp_reduce(pairwise_total(MAXIMUM, [part[0] for part in parts]), MAXIMUM, lanes)
        sums = [part[1] * exp(_reference(part[0]) - maximum) for part in parts]
        total = warp_reduce(pairwise_total(SUM, sums), SUM, lanes)
        return dict.fromkeys(tile.cells, maximum), dict.fromkeys(tile.cells, total)

    def _largest(self, tile: Tile, cells: Fragment) -> Value:
        return self._maximum.narrowed(self._maximum.within_thread(tile, cells))

    def _sum(self, tile: Tile, cells: Fragment, reference: Value) -> Value:
        return self._total.within_thread(tile, LazyFragment(cells, lambda x: quick_exp(x - reference)))

    def _merged(self, maximum: Value, reference: Value, total: Value) -> tuple[Fragment, Fragment]:
        """A whole row of -inf sums to NaN, as its formula says. A part of one must sum to 0."""
        maxima = self._maximum.within_tile(maximum)
        common = maxima[0, 0] if self._total.reduction.spans[1] == WHOLE else _reference(maxima[0, 0])
        return maxima, self._total.within_tile(total * exp(reference - common))


class LoopedSoftmax(OnlineSoftmax):
    """Each thread's share of all the block's tiles is a part."""

    def __init__(self, maximum: Reducer, total: Reducer) -> None:
        super().__init__(maximum, total)
        dtype = total.reduction.dtype
        self._maxima, self._terms = Accumulator(MAXIMUM, dtype), Accumulator(SUM, dtype, total.width)
        self._reference = ir.Variable(ir.constant(_lowest(dtype), dtype))

    def add(self, tile: Tile, cells: Fragment) -> None:
        maximum, before = self._largest(tile, cells), self._reference.get()
        self._maxima.add(maximum)
        # Each move of the reference rounds the sum. It moves by 1 or more, so the errors of earlier moves fade.
        with ir.when(maximum > before + 1.0):
            self._terms.multiply(exp(before - maximum))
            self._reference.set(maximum)
        self._terms.add(self._sum(tile, cells, self._reference.get()))

    def results(self) -> tuple[Fragment, Fragment]:
        return self._merged(self._maxima.result(), self._reference.get(), self._terms.result())
