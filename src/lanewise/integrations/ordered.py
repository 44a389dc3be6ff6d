"""The gradients of quantiles, `compress` and `unique`. Each goes to the elements that a result was made from."""

from __future__ import annotations

from collections.abc import Sequence
from math import nan, prod

from lanewise.core.view import View
from lanewise.integrations.indexed import summed_along
from lanewise.integrations.namespace import Array, Namespace, lanewise
from lanewise.problem.ordering import METHODS, OWN, Kept, Quantiles

Tensors = dict[int, Array]  # by slot


def slots_needed(output: Quantiles | Kept) -> list[int]:
    if isinstance(output, Kept):
        return [output.marks.table.slot]
    return [0, output.q.slot] if isinstance(output.q, View) else [0]


def adjoint(xp: Namespace, output: Quantiles | Kept, shape: Sequence[int], saved: Tensors, grad: Array) -> Tensors:
    """`shape` is that of the first operand."""
    if isinstance(output, Quantiles):
        return _of_quantiles(xp, output, saved, grad)
    (table,), marks, extent = saved.values(), output.marks, prod(shape) if output.axis is None else shape[output.axis]
    bits = _bits(table[marks.ends.size :][:, None], xp.arange(table, 64, xp.module.int32), dtype="u8").reshape(-1)
    are_marked = lanewise.pad(bits[: min(marks.length, extent)], (0, max(extent - marks.length, 0)))
    places = _places(are_marked, dtype="int64")
    return {0: lanewise.take(grad, places, output.axis or 0, masked=True).reshape(shape)}


_bits = lanewise.fuse(lambda word, place: (word >> place) & 1)
_places = lanewise.fuse(lambda is_marked: lanewise.math.where(is_marked, lanewise.math.cumsum(is_marked) - 1, -1))


def _of_quantiles(xp: Namespace, output: Quantiles, saved: Tensors, grad: Array) -> Tensors:
    x, last, module = saved[0], tuple(range(-len(output.axes), 0)), xp.module
    if 0 in x.shape or 0 in grad.shape:
        return {slot: module.zeros_like(tensor) for slot, tensor in saved.items()}
    moved = module.moveaxis(x, output.axes, last)
    rows = moved.reshape(-1, prod([x.shape[axis] for axis in output.axes]))
    q = saved[output.q.slot] if isinstance(output.q, View) else None
    values, order = lanewise.sort_with_indices(xp.detach(rows))
    is_number = values == values
    position = _positions(xp, output, is_number, output.q if q is None else xp.detach(q).reshape(-1))
    ranks = module.floor(position), module.ceil(position)
    lower, upper = (lanewise.take_along_axis(order, xp.converted(rank, module.int64), 1) for rank in ranks)
    exact = module.float64 if grad.dtype == module.float64 else module.float32
    method = METHODS[output.method or "linear"]
    speed = is_number.sum(1)[:, None] + (method.extra + method.slope) if method.below_half == OWN else 0
    if q is not None:  # adds nothing, but lets the gradient be differentiated by q in turn
        position = position + (q - xp.detach(q)).reshape(-1) * speed
    grads, weight = xp.converted(grad.reshape(-1, len(rows)).T, exact), xp.converted(position - ranks[0], exact)
    shares = module.concatenate([grads * (1 - weight), grads * weight], 1)
    spread = summed_along(xp, shares, module.concatenate([lower, upper], 1), rows.shape, 1)
    found = {0: module.moveaxis(xp.converted(spread, x.dtype).reshape(moved.shape), last, output.axes)}
    if q is not None and isinstance(output.q, View) and output.q.dtype.is_float:
        high, low = (lanewise.take_along_axis(rows, each, 1, dtype=exact) for each in (upper, lower))
        found[output.q.slot] = xp.converted((grads * (high - low) * speed).sum(0).reshape(q.shape), q.dtype)
    return found


def _positions(xp: Namespace, output: Quantiles, is_number: Array, q: object) -> Array:
    """Where each quantile lies in each sorted row, which is the same quantile of the ranks.

    One that is NaN lies at a NaN, as in torch.
    """
    length = is_number.shape[1]
    ranks = xp.module.where(is_number, xp.arange(is_number, length, xp.module.float64), nan)
    quantile = lanewise.nanquantile if output.skips_nan else lanewise.quantile
    position = quantile(ranks, q, 1, method=output.method or "linear")
    return xp.module.nan_to_num(position.T, nan=0 if output.skips_nan else length - 1)
