"""Moving and converting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lanewise.api.dispatch import operation
from lanewise.api.quantization import formats_for
from lanewise.arrays.tensor import compensation_option
from lanewise.core.checks import integer, integers
from lanewise.core.errors import ArrayError
from lanewise.core.layout import Layout
from lanewise.formula.eltwise import whole_if_possible
from lanewise.ops import joining, moving
from lanewise.ops.job import Call
from lanewise.ops.post import PostOp


@operation
def reorder(
    x: Any,
    layout: Layout | str | None = None,
    *,
    dtype: Any = None,
    scale: Any = None,
    zero_point: Any = None,
    src_scale: Any = None,
    src_zero_point: Any = None,
    equal_groups: bool = False,
    post: Sequence[PostOp] = (),
    compensation: Mapping[str, Sequence[int]] | None = None,
    saturate: bool = True,
    quantize: Any = None,
    out: Any = None,
) -> Call:
    """Copy `x` into another layout (row-major by default) and type, in one pass.

        result = convert(post(src_scale * (x - src_zero_point)) / scale + zero_point)

    A scale or zero point is a number, or an array of `x`'s rank. There an extent of 1 broadcasts, and an extent that
    divides the axis shares each value among a group of neighbours. Where a quantised format's ragged groups would give
    the same extent, as 8 may be groups of 125 or of 128 along 1000, say `equal_groups=True`.

    `compensation={"s8s8": axes, "zp": axes}` appends oneDNN's s32 sums to an s8 result. With `saturate=False`, overflow
    to FP8 gives NaN or infinity. `quantize` takes what `lw.quantize` takes as its format, and makes the result an
    `lw.Quantized`.

    By default the result has `x`'s type, but integers with a `src_scale` and no `scale` give floats.
    It is an array of `x`'s library, or an `lw.Tensor` if that library cannot express its layout or type.
    """
    return _reordering(
        x, None, layout, dtype, scale, zero_point, src_scale, src_zero_point,
        equal_groups, post, compensation, saturate, quantize, out,
    )  # fmt: skip


@operation
def permute(
    x: Any,
    axes: Sequence[int],
    *,
    layout: Layout | str | None = None,
    dtype: Any = None,
    scale: Any = None,
    zero_point: Any = None,
    src_scale: Any = None,
    src_zero_point: Any = None,
    equal_groups: bool = False,
    post: Sequence[PostOp] = (),
    compensation: Mapping[str, Sequence[int]] | None = None,
    saturate: bool = True,
    quantize: Any = None,
    out: Any = None,
) -> Call:
    """A row-major copy of `x.transpose(axes)`. The keywords are `reorder`'s, and refer to the result's axes."""
    return _reordering(
        x, integers(axes, "axes"), layout, dtype, scale, zero_point, src_scale, src_zero_point,
        equal_groups, post, compensation, saturate, quantize, out,
    )  # fmt: skip


def _reordering(
    x: Any, axes: tuple[int, ...] | None, layout: Any, dtype: Any, scale: Any, zero_point: Any, src_scale: Any,
    src_zero_point: Any, equal_groups: bool, post: Any, compensation: Any, saturate: bool, quantize: Any, out: Any,
) -> Call:  # fmt: skip
    sums = () if compensation is None else compensation_option(compensation)
    if zero_point is not None or src_zero_point is not None:
        zero_point, src_zero_point = whole_if_possible(zero_point), whole_if_possible(src_zero_point)
    formats = None if quantize is None else formats_for(quantize, out)
    return moving.reorder(
        axes, layout, dtype, sums, saturate, formats, equal_groups,
        x, scale, zero_point, src_scale, src_zero_point, post, out,
    )  # fmt: skip


@operation
def concat(
    xs: Sequence[Any],
    axis: int = 0,
    *,
    layout: Layout | str | None = None,
    dtype: Any = None,
    scales: Sequence[Any] | None = None,
    post: Sequence[PostOp] = (),
    saturate: bool = True,
    quantize: Any = None,
    out: Any = None,
) -> Call:
    """Join arrays of any layouts and types along an axis. By default the result is row-major.

    Its default type is the one to which their library promotes them.
    `scales` has an entry for each input, which multiplies it: a number, an array of one element, or None.
    """
    formats = None if quantize is None else formats_for(quantize, out)
    return joining.concat(False, integer(axis, "axis"), layout, dtype, saturate, formats, xs, scales, post, out)


@operation
def stack(
    xs: Sequence[Any],
    axis: int = 0,
    *,
    layout: Layout | str | None = None,
    dtype: Any = None,
    scales: Sequence[Any] | None = None,
    post: Sequence[PostOp] = (),
    saturate: bool = True,
    quantize: Any = None,
    out: Any = None,
) -> Call:
    """Join arrays of one shape along a new axis. The keywords are `concat`'s."""
    formats = None if quantize is None else formats_for(quantize, out)
    return joining.concat(True, integer(axis, "axis"), layout, dtype, saturate, formats, xs, scales, post, out)


@operation
def split(
    x: Any,
    sizes: Sequence[int],
    axis: int = 0,
    *,
    layout: Layout | str | None = None,
    dtype: Any = None,
    saturate: bool = True,
    out: Sequence[Any] | None = None,
) -> Call:
    """Undo `concat`: a tuple of dense pieces with these extents along the axis, as a rule from one launch."""
    if isinstance(sizes, (int, np.integer)):
        raise ArrayError("sizes must list the extent of each piece, as in split(x, [2, 3]), not be one number")
    return joining.split(integers(sizes, "sizes"), integer(axis, "axis"), layout, dtype, saturate, x, out)
