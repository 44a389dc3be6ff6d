"""Calls on sharded arrays. Each device calls Lanewise on its shards, and XLA's collectives move whatever must move.

A call is cut along each axis that it may be, as the first of its arrays is that is sharded along it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from math import prod
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from lanewise.arrays.jax_arrays import enable_x64
from lanewise.formula.tracing import Formula, trace
from lanewise.integrations.cuts import Followed, followed_axes
from lanewise.integrations.jax.launches import Launch
from lanewise.integrations.jax.private import SharedCallback, use_abstract_mesh
from lanewise.integrations.jax.requests import Request, result_shapes
from lanewise.integrations.passes import Partial, first_extreme, input_shapes, passes_of, totals_of
from lanewise.integrations.stated import Number, Slot, Stated
from lanewise.ops import arithmetic
from lanewise.problem import views_written
from lanewise.runtime.prepared import Prepared

Cuts: TypeAlias = dict[int, tuple[Hashable, ...]]  # for an axis of the problem, those of the mesh that cut it
_FIRST_EXTREME = trace(first_extreme, 3)


def result_shardings(request: Request, prepared: Prepared, shardings: Sequence[Any]) -> list[Any]:
    """For the types of a mesh with explicit axes, from those of the arrays."""
    mesh = next((each.mesh for each in shardings if not each.mesh.empty), shardings[0].mesh)
    if not any(names for each in shardings for names in each.spec):
        return [NamedSharding(mesh, PartitionSpec(*[None] * each.ndim)) for each in result_shapes(prepared)]
    followed = followed_axes(prepared, request.stated.named_options)
    cuts = _cuts(prepared, followed, shardings, mesh)
    return [_sharding(mesh, axes, cuts) for axes in followed[len(shardings) :]]


def _cuts(prepared: Prepared, followed: Sequence[Followed], shardings: Sequence[Any], mesh: Any) -> Cuts:
    cuts: Cuts = {}
    for axes, sharding in zip(followed, shardings):
        for axis, entry in zip(axes, getattr(sharding, "spec", ())):
            names = entry if isinstance(entry, tuple) else () if entry is None else (entry,)
            is_free = axis not in cuts and not any(name in own for own in cuts.values() for name in names)
            if axis is not None and names and is_free and prepared.problem.shape[axis] % _parts(mesh, names) == 0:
                cuts[axis] = names
    return cuts


def _parts(mesh: Any, names: Sequence[Hashable]) -> int:
    return prod([mesh.shape[name] for name in names])


def _sharding(mesh: Any, axes: Followed, cuts: Cuts) -> Any:
    return NamedSharding(mesh, PartitionSpec(*[None if axis is None else cuts.get(axis) for axis in axes]))


def partitioned(request: Request, arrays: Sequence[Any], platform: str, shared: SharedCallback) -> Sequence[Any]:
    prepared, _ = request.prepared(arrays)
    followed, count = followed_axes(prepared, request.stated.named_options), len(arrays)

    def launch(request: Request, arrays: Sequence[Any]) -> list[Any]:
        return Launch(request, arrays, platform).trace(arrays, shared)

    def placed(mesh: Any, given: Sequence[Any]) -> tuple[Cuts, tuple[Any, ...]]:
        if mesh.empty:  # the devices have no names, so all get everything
            whole = NamedSharding(jax.sharding.Mesh(jax.devices(platform)[:1], "all"), PartitionSpec())
            return {}, (whole,) * len(followed)
        cuts = _cuts(prepared, followed, [each.sharding for each in given], mesh)
        return cuts, tuple([_sharding(mesh, axes, cuts) for axes in followed])

    def partition(mesh: Any, inputs: Sequence[Any], results: Sequence[Any]) -> Any:
        cuts, shardings = placed(mesh, [*inputs, *results])

        def of_shards(*shards: Any) -> tuple[Any, ...]:
            manual = AbstractMesh(mesh.axis_sizes, mesh.axis_names, axis_types=(AxisType.Manual,) * len(mesh.shape))
            with enable_x64(True), use_abstract_mesh(manual):
                if prepared.problem.axes_of_steps.isdisjoint(cuts):
                    return tuple(launch(request, shards))
                return _InPasses(request, prepared, mesh, cuts, launch).results(shards)

        return mesh, of_shards, shardings[count:], shardings[:count]

    # Only the shapes of this body matter, since the program is sure to be partitioned.
    function = custom_partitioning(lambda *_: tuple([jnp.zeros(x.shape, x.dtype) for x in result_shapes(prepared)]))
    function.def_partition(
        partition,
        infer_sharding_from_operands=lambda mesh, inputs, results: placed(mesh, inputs)[1][count:],
        sharding_rule=_rule(followed, count),
    )
    results: Sequence[Any] = function(*arrays)
    return results


def _rule(followed: Sequence[Followed], count: int) -> str:
    """In Shardy's notation, where an axis that stays whole has a factor of its own."""
    arrays = [
        " ".join([f"own{slot}_{at}" if axis is None else f"axis{-axis}" for at, axis in enumerate(axes)])
        for slot, axes in enumerate(followed)
    ]
    return f"{', '.join(arrays[:count])} -> {', '.join(arrays[count:])}"


class _InPasses:
    """A formula that reduces, scans or counts along an axis that is cut."""

    def __init__(
        self, request: Request, prepared: Prepared, mesh: Any, cuts: Cuts, launch: Callable[..., list[Any]]
    ) -> None:
        self._request, self._prepared, self._mesh, self._cuts, self._launch = request, prepared, mesh, cuts, launch

    def results(self, shards: Sequence[Any]) -> tuple[Any, ...]:
        problem, views, cuts = self._prepared.problem, self._prepared.views(), self._cuts
        first, arrays = self._request.stated.operands[0], list(shards)
        operands = list(first if "formula" in self._request.stated.named_options else [first])
        for axis, names in sorted(cuts.items()):
            extent = problem.shape[axis]
            size = (np.int32 if extent < 1 << 31 else np.int64)(extent // _parts(self._mesh, names))
            operands += [Slot(len(arrays)), Number(extent, repr(extent))]
            arrays.append(jax.lax.axis_index(names) * size)
        results: dict[int, Any] = {}
        outputs = [views_written(output)[0] for output in problem.outputs]
        for formula, given, partials in passes_of(
            problem, input_shapes(problem, [view.shape for view in views]), frozenset(cuts)
        ):
            types = [*[outputs[at].dtype for at in given], *[partial.dtype for partial in partials]]
            values = self._fused(formula, operands, arrays, tuple([dtype.name for dtype in types]), self._request.weak)
            results |= zip(given, values)
            for total in totals_of(partials, values[len(given) :], self._combined, self._chosen):
                operands.append(Slot(len(arrays)))
                arrays.append(total)
        return tuple([self._as_given(results[at], view.slot, at) for at, view in enumerate(outputs)])

    def _as_given(self, result: Any, slot: int, at: int) -> Any:
        """A reduction may drop its axes."""
        is_kept = len(self._prepared.views()[slot].shape) == result.ndim
        return result if is_kept else result.squeeze(getattr(self._prepared.problem.outputs[at], "axes", ()))

    def _fused(
        self, formula: Formula, operands: Sequence[Any], arrays: Sequence[Any], dtype: object, weak: frozenset[int]
    ) -> list[Any]:
        call = arithmetic.fused(formula, None, dtype, self._prepared.problem.saturate, None, tuple(operands), None)
        return self._launch(replace(self._request, stated=Stated(*call), weak=weak), arrays)

    def _chosen(self, *arrays: Any) -> Any:
        return self._fused(_FIRST_EXTREME, [Slot(0), Slot(1), Slot(2)], arrays, "s64", frozenset())[0]

    def _combined(self, partial: Partial, value: Any) -> Any:
        names = tuple([name for axis in partial.axes for name in self._cuts[axis]])
        if partial.operation == "sum":
            return jax.lax.psum(value, names)
        if partial.operation in ("max", "min"):
            extreme = (jax.lax.pmax if partial.operation == "max" else jax.lax.pmin)(value, names)
            if not partial.dtype.is_float:
                return extreme
            return jnp.where(
                jax.lax.pmax(value != value, names), np.float32("nan"), extreme
            )  # a collective may lose a NaN
        others = jnp.arange(_parts(self._mesh, names), dtype="int32").reshape(-1, *[1] * value.ndim)
        own = jax.lax.axis_index(names)
        counts = others < own if partial.operation == "cumsum" else others > own
        return jnp.where(counts, jax.lax.all_gather(value, names), np.uint8(0)).sum(0, value.dtype)
