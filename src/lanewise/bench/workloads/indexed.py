"""Gathers and scatters (I1 to I5), as a user would write them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch

import lanewise as lw
from lanewise.bench import tensors
from lanewise.bench.peers import Peer
from lanewise.bench.workload import Call, Case, Input, Sizes, Target, with_cpu_twin

Shape = tuple[int, ...]
PEERS = ("torch", "compile", "numpy")
FP8 = "float8_e4m3fn"
_LARGEST_FP8, _GROUP = 448, 128
_CACHE_SCALE = 0.5


@dataclass(frozen=True)
class _Indices:
    """A fill that is a value, so that the inputs of two draws from one seed are equal."""

    extent: int
    are_distinct: bool

    def __call__(self, empty: torch.Tensor) -> torch.Tensor:
        if self.are_distinct:
            return torch.randperm(self.extent, device=empty.device)[: empty.numel()].view(empty.shape)
        return empty.random_(self.extent)


def distinct_indices(shape: Shape, extent: int) -> Input:
    return Input(shape, "int64", _Indices(extent, are_distinct=True))


def random_indices(shape: Shape, extent: int) -> Input:
    return Input(shape, "int64", _Indices(extent, are_distinct=False))


def _bytes(shape: Shape, dtype: str) -> int:
    itemsize: int = getattr(torch, dtype).itemsize
    return prod(shape) * itemsize


def _with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _take(peer: Peer, x: Any, indices: Any, axis: int = 0) -> Any:
    return x.index_select(axis, indices) if peer.xp is torch else x.take(indices, axis)


def _put(peer: Peer, target: Any, indices: Any, values: Any, axis: int = 0) -> Any:
    if peer.xp is not torch:
        target[(*[slice(None)] * axis, indices)] = values
    elif target.element_size() == 1:  # torch cannot index FP8
        target.view(torch.uint8).index_copy_(axis, indices, values.view(torch.uint8))
    else:
        target.index_copy_(axis, indices, values)
    return target


def gather(shape: Shape, axis: int, dtype: str) -> Case:
    """By a permutation."""
    return Case(
        [Input(shape, dtype), distinct_indices((shape[axis],), shape[axis])],
        lambda x, indices: Call(lw.take, x, indices, axis=axis),
        lambda peer, x, indices: _take(peer, x, indices, axis),
        PEERS,
    )


def scatter(shape: Shape, axis: int, dtype: str) -> Case:
    """By a permutation. The peers have a target of their own."""
    values = Input(shape, dtype)
    return Case(
        [values, distinct_indices((shape[axis],), shape[axis]), values, values],
        lambda x, indices, target, _: Call(lw.put, target, indices, x, axis=axis),
        lambda peer, x, indices, _, target: _put(peer, target, indices, x, axis),
        PEERS,
        traffic=2 * _bytes(shape, dtype) + 8 * shape[axis],
        takes_out=False,
    )


def gather_along(shape: Shape, axis: int, dtype: str) -> Case:
    return Case(
        [Input(shape, dtype), random_indices(shape, shape[axis])],
        lambda x, indices: Call(lw.take_along_axis, x, indices, axis=axis),
        lambda peer, x, indices: x.gather(axis, indices) if peer.xp is torch else np.take_along_axis(x, indices, axis),
        PEERS,
    )


def scatter_sum(count: int, shape: Shape, dtype: str, skew: float) -> Case:
    """The place of rank r is named in proportion to `r ** -skew`: 0 is uniform, and 1 is Zipf's law."""
    chances = np.arange(1, shape[0] + 1) ** -float(skew)
    chances /= chances.sum()
    named = round(float((1 - (1 - chances) ** count).sum()))  # so many places, on average

    def drawn(x: Any) -> Any:
        random = np.random.default_rng(0)
        return torch.from_numpy(random.permutation(shape[0])[random.choice(shape[0], count, p=chances)])

    def add(peer: Peer, values: Any, indices: Any, target: Any) -> Any:
        return target.index_add_(0, indices, values) if peer.xp is torch else np.add.at(target, indices, values)

    def is_right(_: Any, __: Any, values: Any, indices: Any, target: Any) -> bool:
        """Every call so far has added to the target, so it starts afresh."""
        lw.put(target.zero_(), indices, values, reduce="sum")
        places, owners = indices.unique(return_inverse=True)
        exact = values.new_zeros((len(places), *shape[1:]), dtype=torch.float64).index_add_(0, owners, values.double())
        return is_near(target[places], exact) and not target.index_fill_(0, places, 0).any()

    return Case(
        [Input(_with_extent(shape, 0, count), dtype), Input((count,), "int64", drawn), Input(shape, dtype)],
        lambda values, indices, target: Call(lw.put, target, indices, values, reduce="sum"),
        add,
        PEERS,
        check=is_right,
        traffic=_bytes(_with_extent(shape, 0, count + 2 * named), dtype) + 8 * count,
        takes_out=False,
    )


def is_near(result: Any, exact: Any) -> bool:
    """Within a step of the result's type, and what cancels in f32."""
    return result.shape == exact.shape and torch.allclose(
        result.to(exact.dtype), exact, torch.finfo(result.dtype).eps, 1e-4
    )


def to_fp8_groups(peer: Peer, x: Any) -> tuple[Any, Any]:
    """The elements and scales of `fp8_1x128`."""
    rows, columns = x.shape
    groups = peer.pad(peer.cast(x, "float32"), 1, -columns % _GROUP).reshape(rows, -1, _GROUP)
    scales = peer.reduce("max", abs(groups), -1).clip(1e-10, None) / _LARGEST_FP8
    return peer.cast((groups / scales[..., None]).reshape(rows, -1)[:, :columns], FP8), scales


def weighted_rows(peer: Peer, rows: Any, places: Any, weights: Any, dtype: str) -> Any:
    return peer.cast((rows[places] * weights).sum(1)[:, None], dtype)


def _gathering(rows: int, columns: int) -> Callable[[Sizes], Case]:
    return lambda n: gather((n.batch(rows), n(columns)), 0, n.dtype("bfloat16"))


def _quantising_gather(n: Sizes) -> Case:
    rows = n.batch(65536)
    return Case(
        [Input((rows, n(7168)), n.float_type()), distinct_indices((rows,), rows)],
        lambda x, indices: Call(lw.take, x, indices, quantize="fp8_1x128"),
        lambda peer, x, indices: to_fp8_groups(peer, _take(peer, x, indices)),
        PEERS,
        check="close",
    )


def _append(n: Sizes) -> Case:
    """The peers have a cache of their own."""
    tokens, head, dtype = n.batch(32768), (n(8), n(128)), n.float_type()
    cache = Input((6 * tokens, *head), FP8, torch.zeros_like)

    def append(peer: Peer, key: Any, slots: Any, _: Any, cache: Any) -> Any:
        scaled = (peer.cast(key, "float32") / _CACHE_SCALE).clip(-_LARGEST_FP8, _LARGEST_FP8)
        return _put(peer, cache, slots, peer.cast(scaled, FP8))

    return Case(
        [Input((tokens, *head), dtype), distinct_indices((tokens,), cache.shape[0]), cache, cache],
        lambda key, slots, cache, _: Call(lw.reorder, key, scale=_CACHE_SCALE, out=lw.at(cache, slots, masked=True)),
        append,
        PEERS,
        check=lambda _, reference, *inputs: tensors.matches(inputs[2], reference, is_exact=True),
        traffic=_bytes((tokens, *head), dtype) + _bytes((tokens, *head), FP8) + 8 * tokens,
        takes_out=False,
    )


@lw.fuse
def _weighted_sum(rows: Any, weights: Any) -> Any:
    return lw.math.sum(rows * weights, 1)


def _unpermute(n: Sizes) -> Case:
    tokens, k, dtype = n.batch(8192), n(8), n.float_type()
    return Case(
        [Input((tokens * k, n(7168)), dtype), distinct_indices((tokens, k), tokens * k), Input((tokens, k, 1))],
        lambda rows, places, weights: Call(_weighted_sum, rows=lw.at(rows, places), weights=weights, dtype=dtype),
        partial(weighted_rows, dtype=dtype),
        PEERS,
        check="close",
    )


@lw.fuse
def _rotate(first: Any, second: Any, cos: Any, sin: Any) -> Any:
    return first * cos - second * sin, second * cos + first * sin


def _rope(is_interleaved: bool, n: Sizes) -> Case:
    """The least traffic leaves out the table, of which a thirty-second as much is read."""
    shape, dtype = (n.batch(16384), n(32), n(128, multiple=2)), n.float_type()
    half, x = shape[-1] // 2, Input(shape, dtype)
    pair = (slice(0, None, 2), slice(1, None, 2)) if is_interleaved else (slice(half), slice(half, None))

    def call(x: Any, table: Any, positions: Any, out: Any) -> Call:
        angles = [lw.at(each, positions) for each in table.chunk(2, -1)]
        return Call(_rotate, *[x[..., each] for each in pair], *angles, out=tuple(out[..., each] for each in pair))

    def formula(peer: Peer, x: Any, table: Any, positions: Any, _: Any) -> Any:
        angles = peer.cast(table[positions], "float32")
        first, second, cos, sin = x[..., pair[0]], x[..., pair[1]], angles[..., :half], angles[..., half:]
        rotated = [first * cos - second * sin, second * cos + first * sin]
        return peer.cast(peer.xp.stack(rotated, -1 if is_interleaved else -2).reshape(shape), dtype)

    return Case(
        [x, Input((2 * shape[0], 1, shape[-1]), dtype), random_indices(shape[:1], 2 * shape[0]), x],
        call,
        formula,
        PEERS,
        check=lambda _, reference, *inputs: tensors.matches(inputs[-1], reference, is_exact=False),
        traffic=2 * _bytes(shape, dtype),
        takes_out=False,
    )


def _embedding_gradient(skew: float, n: Sizes) -> Case:
    return scatter_sum(n.batch(16384), (n.batch(128256), n(4096)), n.float_type(), skew)


_AHEAD = Target(faster=1)
WORKLOADS = [
    *with_cpu_twin("I1a", "gather rows", _gathering(65536, 7168), 1.1, 1.03),
    *with_cpu_twin("I1b", "gather rows to fp8_1x128", _quantising_gather, 1.1, 1.03),
    *with_cpu_twin("I1c", "gather short rows", _gathering(1 << 22, 64), 1.3, 1.03),
    *with_cpu_twin("I2", "append to a paged FP8 cache", _append, 1.15, 1.05),
    *with_cpu_twin("I3", "weighted un-permute", _unpermute, 1.15, 1.05),
    *with_cpu_twin("I4a", "RoPE by positions, in halves", partial(_rope, False), 1.12, 1.03),
    *with_cpu_twin("I4b", "RoPE by positions, interleaved", partial(_rope, True), 1.12, 1.03),
    *with_cpu_twin("I5a", "sum rows into a table, uniform", partial(_embedding_gradient, 0), _AHEAD, 1.3),
    *with_cpu_twin("I5b", "sum rows into a table, Zipf", partial(_embedding_gradient, 1), _AHEAD, 1.3),
]
