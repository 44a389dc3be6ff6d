"""oneDNN's compensation as a problem of its own: the sums of a dense s8 tensor over some of its axes, times factors."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.core.dtypes import S8, S32
from lanewise.core.promotion import ONEDNN
from lanewise.core.space import normalise
from lanewise.core.view import View, row_major_strides, strided
from lanewise.formula.shapes import along
from lanewise.formula.tracing import Traced, trace
from lanewise.problem import Compensation, Problem, Store, Typing


def summing(data: View, sums: Sequence[Compensation]) -> Problem:
    """The sums have the same axes. The data is not empty, and its padding holds zeros.

    The problem has an axis for each digit of the data's layout, so that a blocked tensor is read in place.
    """
    kept = sums[0].axes
    steps = dict(zip(kept, row_major_strides([data.padded[axis] for axis in kept])))
    spread = strided(S32, data.padded, [steps.get(axis, 0) for axis in range(len(data.padded))])
    modes = normalise([data._replace(shape=data.padded), spread]).modes[::-1]
    shape, (data_strides, sum_strides) = tuple([mode.extent for mode in modes]), zip(*[mode.strides for mode in modes])
    axes = tuple([axis for axis in range(-len(shape), 0) if not sum_strides[axis]])
    reduced = [extent if stride else 1 for extent, stride in zip(shape, sum_strides)]

    def multiples(x: Traced) -> list[Traced]:
        total = along("sum", axes, x) if axes else x
        # They wrap, as oneDNN's int32 does.
        return [(total * each.factor + (1 << 31) & (1 << 32) - 1) - (1 << 31) for each in sums]

    stores = [
        Store(strided(S32, reduced, sum_strides, view.slot, view.misalignment, view.offset), S32, axes=axes)
        for view, _, _ in sums
    ]
    stored = strided(S8, shape, data_strides, data.slot, data.misalignment, data.offset)
    return Problem(shape, trace(multiples, 1), (stored,), tuple(stores), Typing(ONEDNN, {}))
