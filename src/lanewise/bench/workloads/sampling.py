"""Sampling from a batch of logits (M7), and from one row in a CUDA graph (M8)."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import lanewise as lw
from lanewise.bench.workload import Call, Case, Input, Sizes, Target, with_cpu_twin

VOCABULARY, TEMPERATURE, TOP_P = 151936, 0.8, 0.9
DEVIATION = 3  # of the logits. Top-p then keeps about a thousand tokens


def _by_sorting(top_k: int | None, peer: Any, logits: Any, _: Any) -> Any:
    """Peers draw from their own generators."""
    if top_k:
        values, order = peer.topk(logits, top_k)
    elif isinstance(logits, torch.Tensor):
        values, order = logits.sort(descending=True)
    else:
        order = np.argsort(-logits)
        values = np.take_along_axis(logits, order, -1)
    shares = peer.softmax(peer.cast(values, "float32") / TEMPERATURE)
    shares = shares * (shares.cumsum(-1) - shares < TOP_P)
    if isinstance(logits, torch.Tensor):
        return order.gather(1, (shares / torch.empty_like(shares).exponential_()).argmax(-1, keepdim=True))
    totals = shares.cumsum(-1)
    places = (totals < totals[:, -1:] * np.random.default_rng(0).random((len(totals), 1))).sum(-1, keepdims=True)
    return np.take_along_axis(order, places, -1)


def _is_kept(top_k: int | None, tokens: torch.Tensor, _: Any, logits: torch.Tensor, __: Any) -> bool:
    values, order = (each[:, :top_k] for each in logits.sort(descending=True, stable=True))
    shares = (values.double() / TEMPERATURE).softmax(-1)
    return bool(((order == tokens[:, None]) & (shares.cumsum(-1) - shares < TOP_P)).any(-1).all())


def _sampling(rows: int, top_k: int | None) -> Callable[[Sizes], Case]:
    def build(n: Sizes) -> Case:
        count, length = n.batch(rows), n(VOCABULARY)
        k = top_k and min(n(top_k), length)
        return Case(
            [
                Input((count, length), n.dtype("float32", ["bfloat16"]), lambda x: x.normal_(0, DEVIATION)),
                Input((count,), "int64"),
            ],
            lambda logits, seeds: Call(lw.nn.sample, logits, seeds, temperature=TEMPERATURE, top_k=k, top_p=TOP_P),
            partial(_by_sorting, k),
            ("torch", "numpy", "compile"),
            check=partial(_is_kept, k),
            splits=True,
            graph=rows == 1,
        )

    return build


_ROWS = [
    *with_cpu_twin("M7a", "sample a batch, top-k and top-p", _sampling(64, 50), 3, 2),
    *with_cpu_twin("M7b", "sample a batch, top-p", _sampling(64, None), 8, 4),
    *with_cpu_twin("M8a", "sample one row, top-k and top-p", _sampling(1, 50), Target(faster=5), Target(faster=10)),
    *with_cpu_twin("M8b", "sample one row, top-p", _sampling(1, None), Target(faster=5), Target(faster=10)),
]
WORKLOADS = [row._replace(goal=Target(faster=3)) if row.kind == "cpu" else row for row in _ROWS]
