"""`compress` (O1), medians (O2 and O5), `unique` (O3), a quantile (O6), `lexsort` (O7) and `searchsorted` (O8)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import lanewise as lw
from lanewise.bench.workload import Call, Case, Input, Sizes, Target, Workload, with_cpu_twin

_PEERS = ("torch", "numpy", "cupy")
_NOT_BEHIND, _FAR_AHEAD = Target(faster=1 / 1.1), Target(faster=3)


def _below(bound: int) -> Callable[[Any], Any]:
    return lambda x: torch.randint_like(x, bound)


def _compress(n: Sizes) -> Case:
    count = n.batch(1 << 26)
    return Case(
        [
            Input((count,), n.dtype("float32")),
            Input((count,), "bool", lambda x: torch.rand(x.shape, device=x.device) < 0.5),
        ],
        lambda x, condition: Call(lw.compress, condition, x),
        lambda peer, x, condition: x[condition] if peer.xp is torch else peer.xp.compress(condition, x),
        _PEERS,
        splits=True,
        takes_out=False,
        is_planned=False,
    )


def _median(shape: tuple[int, int], axis: int) -> Case:
    """torch gives the lower of the middle two, which is less work."""

    def is_right(result: Any, _: Any, x: Any) -> bool:
        ordered, length = x.sort(axis).values, shape[axis]
        return torch.equal(result, (ordered.select(axis, (length - 1) // 2) + ordered.select(axis, length // 2)) / 2)

    return Case(
        [Input(shape)],
        lambda x: Call(lw.median, x, axis),
        lambda peer, x: peer.xp.median(x, axis),
        _PEERS,
        check=is_right,
        splits=axis != 0,
    )


def _unique(n: Sizes) -> Case:
    count = n.batch(1 << 24)
    return Case(
        [Input((count,), "int32", _below(max(count // 16, 1)))],
        lambda x: Call(lw.unique, x, return_counts=True),
        lambda peer, x: peer.xp.unique(x, return_counts=True),
        _PEERS,
        takes_out=False,
        is_planned=False,
    )


def _quantile(n: Sizes) -> Case:
    """torch takes no longer array, and finds its position in f32."""

    def is_right(result: Any, _: Any, x: Any) -> bool:
        return bool(torch.isclose(result.double(), x.double().quantile(0.99), rtol=1e-6, atol=1e-7))

    return Case(
        [Input((min(n.batch(1 << 24), 1 << 24),))],
        lambda x: Call(lw.quantile, x, 0.99),
        lambda peer, x: peer.xp.quantile(x, 0.99),
        _PEERS,
        check=is_right,
    )


def _lexsort(n: Sizes) -> Case:
    def formula(peer: Any, second: Any, first: Any) -> Any:
        if peer.xp.__name__ == "numpy":
            return peer.xp.lexsort((second, first))
        order = peer.argsort(second)  # CuPy's own lexsort takes keys of one type only
        return order[peer.argsort(first[order])]

    count = n.batch(1 << 24)
    inputs = [Input((count,)), Input((count,), "int32", _below(1000))]
    return Case(inputs, lambda *keys: Call(lw.lexsort, list(keys)), formula, _PEERS)


def _search(length: int) -> Callable[[Sizes], Case]:
    return lambda n: Case(
        [Input((n.batch(1 << 24),)), Input((n(length),), fill=lambda x: x.normal_().sort().values)],
        lambda values, table: Call(lw.searchsorted, table, values),
        lambda peer, values, table: peer.xp.searchsorted(table, values),
        _PEERS,
    )


def _rows(
    id: str, title: str, build: Callable[[Sizes], Case], must: float | Target, goal: float | Target
) -> list[Workload]:
    on_gpu, on_cpu = with_cpu_twin(id, title, build, must, goal)
    return [on_gpu, on_cpu._replace(goal=_FAR_AHEAD)]


WORKLOADS = [
    *_rows("O1", "compress, keeping half", _compress, 1.5, 1.15),
    *_rows("O2", "median, rows of 2048", lambda n: _median((n.batch(16384), n(2048)), 1), 3, 1.5),
    *_rows("O3", "unique with counts, each key 16 times", _unique, Target(faster=2), _FAR_AHEAD),
    *_rows("O5", "median of a stack of 31 frames", lambda n: _median((n(31), n.batch(1 << 21)), 0), _NOT_BEHIND, 1.5),
    *_rows("O6", "a quantile of one long array", _quantile, _NOT_BEHIND, _FAR_AHEAD),
    *_rows("O7", "lexsort of two columns", _lexsort, _NOT_BEHIND, Target(faster=2)),
    *_rows("O8a", "searchsorted among 1000", _search(1000), _NOT_BEHIND, Target(faster=1.5)),
    *_rows("O8b", "searchsorted among a million", _search(1_000_000), _NOT_BEHIND, Target(faster=1.5)),
]
