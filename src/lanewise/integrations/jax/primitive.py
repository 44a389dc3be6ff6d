"""The primitive of JAX's that stands for any call, with its rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from lanewise.arrays.jax_arrays import enable_x64
from lanewise.core.errors import ArgumentError, LanewiseError
from lanewise.integrations.batching import batched
from lanewise.integrations.jax import derivatives, private, sharding
from lanewise.integrations.jax.launches import Launch
from lanewise.integrations.jax.manual import varying, varying_axes, within_shard
from lanewise.integrations.jax.namespace import JAX
from lanewise.integrations.jax.requests import Request, result_shapes
from lanewise.integrations.stated import Stated
from lanewise.ops import arithmetic
from lanewise.problem.ordering import DATA_DEPENDENT, Marked


def bind(request: Request, arrays: Sequence[Any]) -> list[Any]:
    """The new arrays of the call, in the order of their slots."""
    with enable_x64(True):  # or 64-bit results would get buffers of half the size
        return list(_jitted(request)(*arrays))


@lru_cache(maxsize=1024)
def _jitted(request: Request) -> Callable[..., Any]:
    def lanewise(*arrays: Any) -> Any:
        axes = varying_axes(*map(jax.typeof, arrays))
        return _call.bind(*[varying(x, axes) for x in arrays], request=request)

    return jax.jit(lanewise)


@dataclass
class _Numbered:
    """Passes for an array."""

    slot: int
    shape: None = None


def _compiled(request: Request, arrays: Sequence[Any]) -> list[Any]:
    with jax.disable_jit(False):
        return bind(request, arrays)


def _positions(request: Request, arrays: Sequence[Any]) -> list[tuple[Request, list[Any]]]:
    """`foreach` as a call for each position."""
    (formula, count, dtype, saturate), found = request.stated.options, []
    operands = request.stated.on([_Numbered(slot) for slot in range(len(arrays))])[2][0]
    for position in range(count):  # type: ignore[call-overload]
        own = [each[position] if isinstance(each, list) else each for each in operands]
        stated, used = Stated.of(arithmetic.fused(formula, None, dtype, saturate, None, own, None))  # type: ignore[arg-type]
        weak = frozenset([at for at, each in enumerate(used) if each.slot in request.weak])
        found.append((replace(request, stated=stated, weak=weak), [arrays[each.slot] for each in used]))
    return found


def _by_position(request: Request, *arrays: Any) -> list[Any]:
    return [result for own, used in _positions(request, arrays) for result in bind(own, used)]


def _result_types(*types: Any, request: Request) -> list[Any]:
    prepared, _ = request.prepared(types)
    if prepared.is_batch and any(names for each in types for names in each.sharding.spec):
        return [each for own, used in _positions(request, types) for each in _result_types(*used, request=own)]
    shardings = sharding.result_shardings(request, prepared, [each.sharding for each in types])
    return [
        types[0].update(shape=like.shape, dtype=like.dtype, weak_type=False, sharding=own)
        for like, own in zip(result_shapes(prepared), shardings)
    ]


def _lower(context: Any, *values: Any, request: Request) -> Any:
    platform = private.platform_of(context)

    def traced(*arrays: Any) -> Sequence[Any]:
        if not private.is_partitioned(context):
            return Launch(request, arrays, platform).trace(arrays)
        shared = private.SharedCallback(context)
        calls = _positions(request, arrays) if request.is_foreach else [(request, list(arrays))]
        return [result for own, used in calls for result in sharding.partitioned(own, used, platform, shared)]

    with enable_x64(True):
        return mlir.lower_fun(traced, multiple_results=True)(context, *values)


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], request: Request) -> Any:
    if request.is_foreach:
        return derivatives.differentiated(partial(_by_position, request), arrays, tangents)
    results = _call.bind(*arrays, request=request)
    return results, derivatives.tangents_of(request, arrays, tangents, results)


def _batching(arrays: Sequence[Any], axes: Sequence[int | None], request: Request) -> Any:
    with enable_x64(True):
        return _batched(arrays, axes, request)


def _batched(arrays: Sequence[Any], axes: Sequence[int | None], request: Request) -> Any:
    if request.is_foreach:
        results = jax.vmap(partial(_by_position, request), tuple(axes))(*arrays)
        return results, [0] * len(results)
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes)]
    batches = {at: x for at, (x, axis) in enumerate(zip(arrays, axes)) if axis is not None}
    count = next(iter(batches.values())).shape[0]
    entries = [jax.core.ShapedArray(x.shape[at in batches :], x.dtype) for at, x in enumerate(arrays)]
    entry, _ = request.prepared(entries)
    if isinstance(entry.problem.ordered, Marked):
        raise ArgumentError(DATA_DEPENDENT)
    shapes = [like.shape for like in result_shapes(entry)]
    with within_shard(), suppress(LanewiseError):
        if form := batched(JAX, request.stated, entry, arrays, [axis is not None for axis in axes]):
            whole, at = replace(request, stated=form.stated), form.leading
            sizes = [like.size for like in result_shapes(whole.prepared(form.arrays)[0])]
            if sizes == [count * prod(shape) for shape in shapes]:  # no padding, and no byte that two entries share
                pairs = zip(bind(whole, form.arrays), shapes)
                return [x.reshape(*shape[:at], count, *shape[at:]) for x, shape in pairs], [at] * len(shapes)
    results = jax.lax.map(lambda own: bind(request, [own.get(at, x) for at, x in enumerate(arrays)]), batches)
    return results, [0] * len(results)


_call = Primitive("lanewise")
_call.multiple_results = True
_call.def_impl(lambda *arrays, request: _compiled(request, arrays))
_call.def_abstract_eval(_result_types)
mlir.register_lowering(_call, _lower)
private.ask_for_devices(_call)
ad.primitive_jvps[_call] = _jvp
batching.primitive_batchers[_call] = _batching
