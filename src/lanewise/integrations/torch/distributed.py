"""DTensors. Each process calls Lanewise on its shards, and torch's collectives move whatever must move.

For each dimension of the mesh, a call follows the first operand that is sharded along an axis it can be cut along. The
others are redistributed to match. A plain tensor counts as replicated.

    a formula               any axis, but one that it scans or that a statistic it goes on with lies along
    a sum or a mean         its own axes too, which leaves a partial result
    sorts, concat, split    any axis but theirs
    all else                none, so it runs on whole tensors
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lanewise.core.errors import ArgumentError
from lanewise.core.integers import ceil_divide
from lanewise.core.view import row_major_strides
from lanewise.formula.shapes import along
from lanewise.formula.tracing import COORDINATES, Formula, Traced, trace
from lanewise.integrations.passes import Coordinates
from lanewise.integrations.torch import gradients
from lanewise.integrations.torch.encoding import lanewise
from lanewise.integrations.torch.templates import Broadcasting, Operand, Outlined, Template, Tensors, stand_in

Cuts = Sequence[int | None]  # for each dimension of the mesh, the axis that is cut along it, if any


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors: list[torch.Tensor] = []
    template = Template(function, args, kwargs, tensors)
    mesh, *others = {x.device_mesh for x in tensors if isinstance(x, DTensor)}
    if others:
        raise ArgumentError("the DTensors of a call must have one device mesh")
    outlined = Outlined(template, [stand_in(x.shape, x.dtype) for x in tensors])
    if gradients.is_wanted(tensors):
        gradients.check(outlined.prepared)
    form = outlined.broadcasting()
    results = form and _OfFormula(form, outlined, tensors, mesh).make()
    if results is None:
        results = _by_other_axes(template, outlined, tensors, mesh)
    pairs = zip(tensors[template.reads :], results)
    results = [x if isinstance(out, DTensor) else x.full_tensor() for out, x in pairs] or results  # type: ignore[attr-defined]
    return template.finish(results, tensors, args, kwargs)


def _placements(x: torch.Tensor, mesh: Any) -> Sequence[Placement]:
    return x.placements if isinstance(x, DTensor) else [Replicate()] * mesh.ndim


def _sharded_axis(placement: Placement) -> int | None:
    return placement.dim if type(placement) is Shard else None


def _cut_along(axes: Cuts) -> list[Placement]:
    return [Replicate() if axis is None else Shard(axis) for axis in axes]


def _shard_of(x: torch.Tensor, mesh: Any, own: Cuts, cuts: Cuts) -> torch.Tensor:
    """Where the call is cut and the tensor is not, each process finds only a part of its gradient."""
    if not isinstance(x, DTensor):
        if all(axis is None for axis in (cuts if x.requires_grad else own)):
            return x
        x = DTensor.from_local(x, mesh, _placements(x, mesh))
    placements = _cut_along(own)
    of_grad = [
        Partial() if axis is None and cut is not None else each for each, axis, cut in zip(placements, own, cuts)
    ]
    moved = x if list(x.placements) == placements else x.redistribute(mesh, placements)
    local = moved.to_local(grad_placements=of_grad)
    return local.wait() if hasattr(local, "wait") else local  # a collective may still be under way


def _joined(shard: torch.Tensor, mesh: Any, placements: Sequence[Placement], shape: torch.Size) -> torch.Tensor:
    return DTensor.from_local(shard.contiguous(), mesh, placements, shape=shape, stride=row_major_strides(shape))


def _by_other_axes(template: Template, outlined: Outlined, tensors: Tensors, mesh: Any) -> Tensors:
    axis, first = template.only_axis(outlined.tensors), next(x for x in tensors if isinstance(x, DTensor))
    is_stack = template.function is lanewise.stack

    def may_cut(cut: int | None) -> bool:
        if axis is None or cut is None or (cut == axis and not is_stack):
            return False
        return all(x.shape[cut] == first.shape[cut] for x in tensors)

    cuts = [cut if may_cut(cut) else None for cut in map(_sharded_axis, first.placements)]
    results = template.make([_shard_of(x, mesh, cuts, cuts) for x in tensors])
    if all(cut is None for cut in cuts):
        return [DTensor.from_local(x, mesh, _cut_along(cuts)) for x in results]
    placements = _cut_along([cut + 1 if is_stack and cut is not None and cut >= (axis or 0) else cut for cut in cuts])
    return [_joined(x, mesh, placements, like.shape) for x, like in zip(results, outlined.results())]


class _OfFormula:
    """Axes of the call are counted from the end, and those of a tensor from its start."""

    def __init__(self, form: Broadcasting, outlined: Outlined, tensors: Tensors, mesh: Any) -> None:
        self._form, self._outlined, self._tensors, self._mesh = form, outlined, tensors, mesh
        self._shape = outlined.problem.shape
        self._operands = [*form.outs, *[each for each in form.operands if isinstance(each, Operand)]]
        self._uncut = _uncut_axes(form)
        self._cuts = [self._cut_for(dimension) for dimension in range(mesh.ndim)]

    def _cut_for(self, dimension: int) -> int | None:
        for operand in self._form.outs[:1] or self._operands:
            for axis in range(-len(self._shape), 0):
                if axis not in self._uncut and (found := self._where_is(operand, axis)):
                    place, own = found
                    if _sharded_axis(_placements(self._tensors[place], self._mesh)[dimension]) == own:
                        return axis
        return None

    def _where_is(self, operand: Operand, axis: int) -> tuple[int, int] | None:
        """The tensor that has this axis of the call, and its own number for it. None if the operand is broadcast."""
        axes = [(operand.place, own) for own in range(self._tensors[operand.place].ndim)]
        if operand.indices is not None:
            assert operand.view.lookup and operand.view.lookup.indexing.axes
            indexed = operand.view.lookup.indexing.axes
            of_indices = [(operand.indices, own) for own in range(self._tensors[operand.indices].ndim)]
            axes[indexed[0] : indexed[-1] + 1] = of_indices
        if len(axes) < -axis:
            return None
        place, own = axes[axis]
        return (place, own) if self._tensors[place].shape[own] == self._shape[axis] else None

    def make(self) -> Tensors | None:
        """None if the call cannot write to its `out` where that lies."""
        form, mesh, tensors = self._form, self._mesh, self._tensors
        cuts: list[list[int | None]] = [[None] * mesh.ndim for _ in tensors]
        for operand in self._operands:
            for dimension, axis in enumerate(self._cuts):
                if axis is not None and (found := self._where_is(operand, axis)):
                    cuts[found[0]][dimension] = found[1]
        for out in form.outs:
            is_cut_alike = [axis is None for axis in cuts[out.place]] == [axis is None for axis in self._cuts]
            if not is_cut_alike or list(_placements(tensors[out.place], mesh)) != _cut_along(cuts[out.place]):
                return None
        shards = [_shard_of(x, mesh, own, self._cuts) for x, own in zip(tensors, cuts)]
        axes = frozenset([axis for axis in self._cuts if axis in self._outlined.problem.axes_of_steps])
        operands = [each.of(shards) if isinstance(each, Operand) else each for each in form.operands]
        outs = [out.of(shards) for out in form.outs]
        results = form.make(_for_shards(form.formula, axes), [*operands, *self._numbers(axes)], outs)
        if outs:
            written = [tensors[out.place] for out in form.outs]
            torch.autograd.graph.increment_version(written)
            return written
        reduced = [getattr(output, "axes", ()) for output in self._outlined.problem.outputs]
        return list(map(self._result, results, reduced, self._outlined.results()))

    def _numbers(self, cut: frozenset[int]) -> list[int]:
        """What `_for_shards` takes beyond the formula's own arguments."""
        return [each for axis in sorted(cut) for each in (self._start(axis), self._shape[axis])]

    def _start(self, axis: int) -> int:
        """Of this process's shard. torch cuts an axis as `torch.chunk` does, by one dimension after another."""
        start, extent = 0, self._shape[axis]
        for cut, parts, part in zip(self._cuts, self._mesh.shape, self._mesh.get_coordinate()):
            if cut == axis:
                size = ceil_divide(extent, parts)
                before = min(size * part, extent)
                start, extent = start + before, min(size, extent - before)
        return start

    def _result(self, shard: torch.Tensor, reduced: Sequence[int], like: torch.Tensor) -> torch.Tensor:
        keeps_axes = like.ndim == len(self._shape)
        kept = [axis for axis in range(-len(self._shape), 0) if keeps_axes or axis not in reduced]
        placements = [
            Replicate() if axis is None else Partial() if axis in reduced else Shard(kept.index(axis))
            for axis in self._cuts
        ]
        return _joined(shard if keeps_axes else shard.squeeze(tuple(reduced)), self._mesh, placements, like.shape)


def _uncut_axes(form: Broadcasting) -> set[int]:
    formula = form.formula
    used = {operand for step in formula.steps for operand in step.operands}
    used.update([result for result, dtype in zip(formula.results, form.types) if not dtype.is_floating_point])
    return {
        axis
        for place, step in enumerate(formula.steps)
        if step.operation not in (*COORDINATES, "spread") and (step.operation not in ("sum", "mean") or place in used)
        for axis in step.axes
    }


@lru_cache(maxsize=1024)
def _for_shards(formula: Formula, cut: frozenset[int]) -> Formula:
    """The formula with positions and counts that are those of the whole array."""

    def of_shards(*arguments: Traced) -> list[Traced]:
        coordinates = Coordinates(cut, arguments[formula.argument_count :])

        def whole(value: Traced) -> Traced:
            if value.operation == "mean" and cut.intersection(value.axes):
                return along("sum", value.axes, value.operands[0] * 1.0) / coordinates.count(value.axes)
            return coordinates.whole(value)

        values = formula.replay(arguments, finish=whole)
        return [values[result] for result in formula.results]

    return trace(of_shards, formula.argument_count + 2 * len(cut), is_limited=False)
