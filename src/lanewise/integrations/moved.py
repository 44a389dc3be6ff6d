"""The gradient of a `Moved` input. It takes public calls, slices and reshapes, and so any library's arrays."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

from lanewise.core.dtypes import F64, DType
from lanewise.integrations.namespace import lanewise
from lanewise.problem import Moved
from lanewise.problem.movements import Flip, Pad, Rearrangement, Roll


def adjoint_of_moved(moved: Moved, grad: Any) -> list[Any]:
    """From the result's gradient to that of each source."""
    movement, shape = moved.movement, moved.sources[0].shape
    if isinstance(movement, Flip):
        return [lanewise.flip(grad, movement.axes)]
    if isinstance(movement, Roll):
        axes = None if movement.is_flat else tuple(range(len(shape)))
        return [lanewise.roll(grad, [-shift for shift in movement.shifts], axes)]
    if isinstance(movement, Pad):
        return [_unpadded(grad, movement, moved.dtype)]
    whole = _in_order_of_source(grad, movement, moved.dtype)
    return list(whole.reshape((len(moved.sources), *shape))) if moved.is_list else [whole.reshape(shape)]


def _in_order_of_source(grad: Any, movement: Rearrangement, dtype: DType) -> Any:
    """The result is flat, since a pattern may have more axes than an array."""
    new = tuple([place for place, axis in enumerate(movement.axes) if axis is None])
    if new:
        grad = lanewise.sum(grad.reshape(movement.expanded), new, dtype=dtype.name)
    kept = [axis for axis in movement.axes if axis is not None]
    if kept == sorted(kept):
        return grad
    given, wanted = (" ".join([f"a{axis}" for axis in axes]) for axes in (kept, sorted(kept)))
    sizes = {f"a{axis}": extent for axis, extent in enumerate(movement.split)}
    return lanewise.rearrange(grad.reshape(prod(movement.split)), f"({given}) -> ({wanted})", **sizes)


def _unpadded(grad: Any, pad: Pad, dtype: DType) -> Any:
    """A corner is summed along several axes, and is rounded only after the last."""
    if pad.mode == "constant":
        return grad[tuple([slice(before, total - after) for total, (before, after) in zip(grad.shape, pad.widths)])]
    axes, wide = [axis for axis, widths in enumerate(pad.widths) if sum(widths)], "f64" if dtype is F64 else "f32"
    for axis in axes:
        outer, (total, *inner) = grad.shape[:axis], grad.shape[axis:]
        rows = grad.reshape((prod(outer), total, prod(inner)))
        rows = _with_borders_added(rows, pad, axis, wide, dtype.name if axis == axes[-1] else wide)
        grad = rows.reshape((*outer, rows.shape[1], *inner))
    return grad


def _with_borders_added(grad: Any, pad: Pad, axis: int, wide: str, dtype: str) -> Any:
    """Along the middle of three axes: the interior, with each element of a border added to the one that it copies."""
    (outer, total, inner), (before, after) = grad.shape, pad.widths[axis]
    extent, reach = total - before - after, max(before, after) + 1
    summed, joined = partial(lanewise.sum, axis=1, keepdims=True), partial(lanewise.concat, axis=1, dtype=dtype)
    if extent == 1:
        return summed(grad, dtype=dtype)
    if pad.mode == "edge":
        head, tail = (summed(end, dtype=dtype) for end in (grad[:, : before + 1], grad[:, -after - 1 :]))
        return joined([head, grad[:, before + 1 : -after - 1], tail])
    if extent > 2 * reach:  # the middle is only copied, and the two ends are a short axis with the same borders
        head, tail = before + reach, total - after - reach
        ends = _with_borders_added(lanewise.concat([grad[:, :head], grad[:, tail:]], 1), pad, axis, wide, dtype)
        return joined([ends[:, :reach], grad[:, head:tail], ends[:, reach:]])
    period = pad.period(extent)
    periods = lanewise.pad(grad, {1: (-before % period, -(extent + after) % period)})
    periods = periods.reshape((outer, periods.shape[1] // period, period, inner))
    if pad.mode == "wrap":
        return lanewise.sum(periods, 1, dtype=dtype)
    folded = lanewise.sum(periods, 1, dtype=wide)
    mirrored = lanewise.pad(lanewise.flip(folded[:, extent:], 1), {1: int(pad.mode == "reflect")})
    return lanewise.binary("add", folded[:, :extent], mirrored, dtype=dtype)
