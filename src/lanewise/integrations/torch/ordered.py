"""The gradients of quantiles, `compress` and `unique`. Each goes to the elements that a result was made from."""

from __future__ import annotations

from math import nan, prod

import torch

from lanewise.core.view import View
from lanewise.integrations.torch.encoding import lanewise
from lanewise.problem.ordering import METHODS, OWN, Kept, Quantiles

Tensors = dict[int, torch.Tensor]  # by slot


def slots_needed(output: Quantiles | Kept) -> list[int]:
    if isinstance(output, Kept):
        return [output.marks.table.slot]
    return [0, output.q.slot] if isinstance(output.q, View) else [0]


def adjoint(output: Quantiles | Kept, shape: torch.Size, saved: Tensors, grad: torch.Tensor) -> Tensors:
    """`shape` is that of the first operand."""
    if isinstance(output, Quantiles):
        return _of_quantiles(output, saved, grad)
    (table,), axis, marks = saved.values(), output.axis or 0, output.marks
    zeros = grad.new_zeros(prod(shape) if output.axis is None else shape)
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=table.device)
    condition = (table[marks.ends.size :].view(torch.uint8)[:, None] & bits).flatten()[: marks.length]
    positions = lanewise.compress(condition, torch.arange(marks.length, device=table.device))
    return {0: zeros.index_copy(axis, positions, grad.narrow(axis, 0, len(positions))).reshape(shape)}


def _of_quantiles(output: Quantiles, saved: Tensors, grad: torch.Tensor) -> Tensors:
    x, last = saved[0], tuple(range(-len(output.axes), 0))
    if not x.numel() or not grad.numel():
        return {slot: torch.zeros_like(tensor) for slot, tensor in saved.items()}
    moved = x.movedim(output.axes, last)
    rows = moved.reshape(-1, prod([x.shape[axis] for axis in output.axes]))
    q = saved[output.q.slot] if isinstance(output.q, View) else None
    values, order = lanewise.sort_with_indices(rows.detach())
    is_number = values == values
    position = _positions(output, is_number, output.q if q is None else q.detach().reshape(-1))
    lower, upper = (order.gather(1, rank.long()) for rank in (position.floor(), position.ceil()))
    exact = torch.float64 if grad.dtype is torch.float64 else torch.float32
    method = METHODS[output.method or "linear"]
    speed = is_number.sum(1, keepdim=True) + (method.extra + method.slope) if method.below_half == OWN else 0
    if q is not None:  # adds nothing, but lets the gradient be differentiated by q in turn
        position = position + (q - q.detach()).reshape(-1) * speed
    grads, weight = grad.reshape(-1, len(rows)).T.to(exact), position.frac().to(exact)
    places = torch.arange(len(rows), device=x.device)[:, None], torch.cat([lower, upper], 1)
    shares = torch.cat([grads * (1 - weight), grads * weight], 1)
    spread = grads.new_zeros(rows.shape).index_put(places, shares, accumulate=True)
    found = {0: spread.to(x.dtype).reshape(moved.shape).movedim(last, output.axes)} if x.is_floating_point() else {}
    if q is not None and isinstance(output.q, View) and q.is_floating_point():
        rise = rows.gather(1, upper).to(exact) - rows.gather(1, lower).to(exact)
        found[output.q.slot] = (grads * rise * speed).sum(0).reshape(q.shape).to(q.dtype)
    return found


def _positions(output: Quantiles, is_number: torch.Tensor, q: object) -> torch.Tensor:
    """Where each quantile lies in each sorted row, which is the same quantile of the ranks.

    One that is NaN lies at a NaN, as in torch.
    """
    length = is_number.shape[1]
    ranks = torch.arange(length, dtype=torch.float64, device=is_number.device).where(is_number, nan)
    quantile = lanewise.nanquantile if output.skips_nan else lanewise.quantile
    position: torch.Tensor = quantile(ranks, q, 1, method=output.method or "linear")
    return position.T.nan_to_num(0 if output.skips_nan else length - 1)
