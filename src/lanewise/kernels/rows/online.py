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
from lanewise.core.dtypes import BF16, F16, F32, DType
from lanewise.formula.softmax import maximum_under
from lanewise.ir import Value
from lanewise.ir.maths.exponential import exp, quick_exp
from lanewise.kernels.rows.kept import are_terms_written
from lanewise.kernels.rows.reduction import LazyFragment, Reducer
from lanewise.kernels.rows.spec import Reduction, RowsSpec
from lanewise.kernels.rows.tile import Fragment, Tile
from lanewise.problem.scaling import WHOLE


def online_pairs(spec: RowsSpec) -> dict[int, int]:
    """For each maximum that is found together with its sum, the sum. Both are indices of reductions.

    Two plain reductions cost less where their exponentials can be kept for the results, in registers or in scratch.
    """
    pairs = {}
    for index, total in enumerate(spec.reductions):
        step = maximum_under(spec.computation.formula, total.step) if total.kind == "sum" else None
        is_along_row = total.spans[0] == 1 and total.spans[1] != 1  # else a thread's elements are of several groups
        if step is None or total.source not in ("tile", "loop") or not is_along_row or spec.shape.rows > 1:
            continue
        are_held = total.source == "tile" and not spec.shape.recomputes and are_terms_written(spec, total)
        are_held = are_held and rescaled_share(spec, total) is None
        maximum = total._replace(step=step, kind="max")
        if maximum in spec.reductions and not are_held and index != spec.kept:
            pairs[spec.reductions.index(maximum)] = index
    return pairs


def rescaled_share(spec: RowsSpec, total: Reduction) -> int | None:
    """The step `exp(x - max) / sum`, if a cluster may make it of terms that were taken under each warp's maximum.

    That spares an exchange: on an H100, rows of 50257 took 1.10 times a copy's time, not 1.15. It rounds once more,
    which a 16-bit result does not show.
    """
    typed, shape = spec.computation, spec.shape
    may_rescale = shape.cluster_blocks > 1 and not shape.recomputes and total.spans[1] == WHOLE
    if not (may_rescale and set(typed.outputs) <= {F16, BF16} and are_terms_written(spec, total)):
        return None
    steps = enumerate(typed.formula.steps)
    wanted = "divide", (typed.formula.steps[total.step].operands[0], total.step), total.dtype.name
    return next((place for place, step in steps if step[:3] == wanted), None)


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
        return self._of_cluster(tile, maximum, self._sum(tile, again(maximum), _reference(maximum)))

    def with_shares(
        self, tile: Tile, cells: Fragment, terms_under: Callable[[Value], Fragment]
    ) -> tuple[Fragment, Fragment, Fragment]:
        """Also each term's share of the sum, from the terms that each warp of a cluster has kept."""
        own = warp_reduce(self._largest(tile, cells), MAXIMUM, ir.traits().warp_size)
        terms = dict(terms_under(_reference(own)))
        maxima, sums = self._of_cluster(tile, own, self._total.within_thread(tile, terms))
        factor = exp(_reference(own) - maxima[0, 0]) / sums[0, 0]
        return maxima, sums, {cell: term * factor for cell, term in terms.items()}

    def _of_cluster(self, tile: Tile, maximum: Value, total: Value) -> tuple[Fragment, Fragment]:
        """From the warp's maximum, and the thread's sum under it."""
        lanes = ir.traits().warp_size
        total = warp_reduce(total, SUM, lanes)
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
