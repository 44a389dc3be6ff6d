"""An indexed read in a backward pass: how it is read again, and how a gradient is summed back into its array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from lanewise.core.view import View
from lanewise.integrations.torch.encoding import lanewise
from lanewise.ops.lookups import fill_of


class IndexedRead:
    """It has the `shape`, `dtype` and `requires_grad` of the tensor that `lw.take` would give."""

    def __init__(self, view: View, tensors: Sequence[torch.Tensor]) -> None:
        assert view.lookup and view.lookup.indexing.axes
        self._slot, self.indices_slot, self._how = view.slot, view.lookup.indices.slot, view.lookup.indexing
        x, indices, self._axes = tensors[self._slot], tensors[self.indices_slot], view.lookup.indexing.axes
        self._whole, self.dtype, self.requires_grad = x.shape, x.dtype, x.requires_grad
        around = (*x.shape[: self._axes[0]], *indices.shape, *x.shape[self._axes[-1] + 1 :])
        self.shape = torch.Size(view.shape if self._how.is_along else around)

    def value(self, saved: Mapping[int, torch.Tensor], is_operand: bool) -> Any:
        """As an operand of a fused function it need not be made."""
        x, indices, read = saved[self._slot], saved[self.indices_slot], lanewise.at if is_operand else lanewise.take
        return read(x, indices, self._axes, masked=self._how.masked, fill=fill_of(self._how))

    def adjoint(self, grad: torch.Tensor, saved: Mapping[int, torch.Tensor]) -> torch.Tensor:
        indices, axes, masked = saved[self.indices_slot], self._axes, self._how.masked
        if self._how.is_along:
            positions = _positions(len(self._whole), axes[0])
            indices = positions(indices.expand(self.shape), *self._whole, dtype=torch.int64)
            axes, masked = tuple(range(len(self._whole))), True
        summed: torch.Tensor = _Summed.apply(grad, indices, self._whole, axes, masked)  # type: ignore[no-untyped-call]
        return summed


@lru_cache
def _positions(rank: int, axis: int) -> Any:
    """From the indices of `take_along_axis` and the array's extents to row-major positions in it, or -1."""
    where, minimum, index = lanewise.math.where, lanewise.math.minimum, lanewise.math.index

    def positions(indices: Any, *extents: Any) -> Any:
        along, position = where(indices < 0, indices + extents[axis], indices), 0
        for each in range(rank):  # an axis of extent 1 was broadcast
            digit = along if each == axis else minimum(index(each), extents[each] - 1)
            position = lanewise.math.cast(position * extents[each] + digit, "int64")
        return where((along >= 0) & (along < extents[axis]), position, -1)

    return lanewise.fuse(positions)


class _Summed(torch.autograd.Function):
    """Values summed into zeros. A write in place has no gradient, but this is the transpose of a read."""

    @staticmethod
    def forward(values: Any, indices: Any, shape: torch.Size, axes: tuple[int, ...], masked: bool) -> Any:
        sums = values.new_zeros(shape)
        target, terms = (torch.view_as_real(x) if x.is_complex() else x for x in (sums, values.detach()))
        lanewise.put(target, indices, terms, axes, masked=masked, reduce="sum")
        return sums

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, indices, context.shape, context.axes, context.masked = inputs
        context.save_for_backward(indices)
        context.save_for_forward(indices)

    @staticmethod
    def jvp(context: Any, tangent: torch.Tensor, *_: Any) -> Any:
        return _Summed.apply(tangent, *context.saved_tensors, context.shape, context.axes, context.masked)  # type: ignore[no-untyped-call]

    @staticmethod
    def vmap(info: Any, batch_axes: Sequence[int | None], *arguments: Any) -> Any:
        entries = [
            [x if axis is None else x.select(axis, at) for x, axis in zip(arguments[:2], batch_axes)]
            for at in range(info.batch_size)
        ]
        sums = [_Summed.apply(*own, *arguments[2:]) for own in entries]  # type: ignore[no-untyped-call]
        return torch.stack(sums) if sums else arguments[0].new_zeros((0, *arguments[2])), 0

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> Any:
        (indices,), grad = context.saved_tensors, grad.resolve_conj().resolve_neg()
        return lanewise.take(grad, indices, context.axes, masked=context.masked), None, None, None, None
