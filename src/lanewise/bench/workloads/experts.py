"""All of a mixture-of-experts layer but its matrix products (M9)."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch

import lanewise as lw
from lanewise.bench import peers, tensors
from lanewise.bench.peers import Peer
from lanewise.bench.workload import Call, Case, Input, Sizes, Target, with_cpu_twin
from lanewise.bench.workloads.indexed import PEERS, is_near, to_fp8_groups, weighted_rows

_CHOSEN, _GROUPS, _TOP_GROUPS = 8, 8, 4


def _ours(is_grouped: bool, x: Any, logits: Any, bias: Any, answers: Any) -> Any:
    options = {"scoring": "sigmoid", "bias": bias, "groups": _GROUPS, "top_groups": _TOP_GROUPS} if is_grouped else {}
    weights, experts = lw.nn.route(logits, _CHOSEN, **options)
    rows, offsets, places = lw.nn.dispatch(x, experts, len(bias), quantize="fp8_1x128")
    return (weights, experts), (rows, offsets, places), lw.nn.combine(answers, places, weights)


def _along(peer: Peer, x: Any, indices: Any) -> Any:
    return x.gather(-1, indices) if peer.xp is torch else np.take_along_axis(x, indices, -1)


def _route(peer: Peer, is_grouped: bool, logits: Any, bias: Any) -> tuple[Any, Any]:
    keys = scores = 1 / (1 + peer.xp.exp(-logits)) if is_grouped else peer.softmax(logits)
    if is_grouped:
        keys = (scores + bias).reshape(len(scores), _GROUPS, -1)
        of_groups = peer.topk(keys, 2)[0].sum(-1)
        is_kept = of_groups >= peer.topk(of_groups, _TOP_GROUPS)[0][:, -1:]
        keys = peer.xp.where(is_kept[..., None], keys, -inf).reshape(scores.shape)
    experts = peer.topk(keys, _CHOSEN)[1]
    weights = _along(peer, scores, experts)
    return weights / weights.sum(-1)[:, None], experts


def _places(peer: Peer, experts: Any, count: int) -> tuple[Any, Any, Any]:
    ordered, choices = peer.sort_with_indices(experts.reshape(-1))
    offsets = peer.xp.searchsorted(ordered, peer.xp.arange(count + 1, device=experts.device))
    return choices, offsets, peer.argsort(choices).reshape(experts.shape)


def _dispatch(peer: Peer, x: Any, experts: Any, count: int) -> Any:
    """It quantises first, which spares a peer seven eighths of that work."""
    choices, offsets, places = _places(peer, experts, count)
    data, scales = to_fp8_groups(peer, x)
    tokens = choices // _CHOSEN
    rows = data.view(peer.xp.uint8)[tokens].view(data.dtype), scales[tokens]
    return rows, offsets, places


def _layer(is_grouped: bool, n: Sizes) -> Case:
    tokens, width, count = n.batch(4096), n(7168), n(256, multiple=2 * _GROUPS)
    dtype = n.dtype("bfloat16", ("float16",))

    def formula(peer: Peer, x: Any, logits: Any, bias: Any, answers: Any) -> Any:
        weights, experts = _route(peer, is_grouped, logits, bias)
        dispatched = _dispatch(peer, x, experts, count)
        return (weights, experts), dispatched, weighted_rows(peer, answers, dispatched[2], weights[..., None], dtype)

    def is_right(found: Any, reference: Any, x: Any, logits: Any, bias: Any, answers: Any) -> bool:
        """Rounding may turn a near tie, so a few tokens may differ, and later steps start from Lanewise's choice."""
        (weights, experts), (rows, offsets, places), result = found
        is_same, torchs = (experts == reference[0][1]).all(1), peers.peer("torch")
        expected = _dispatch(torchs, x, experts.long(), count)
        return (
            int((~is_same).sum()) <= tokens // 1000
            and is_near(weights[is_same], reference[0][0][is_same])
            and tensors.matches(rows, expected[0], is_exact=False)
            and tensors.matches((offsets.long(), places.long()), expected[1:], is_exact=True)
            and is_near(result, weighted_rows(torchs, answers, places, weights[..., None], "float32")[:, 0])
        )

    bias = Input((count,), fill=lambda x: x.normal_(0, 0.01))
    quantised = width + 4 * -(-width // 128)
    return Case(
        [Input((tokens, width), dtype), Input((tokens, count)), bias, Input((tokens * _CHOSEN, width), dtype)],
        partial(Call, _ours, is_grouped),
        formula,
        PEERS,
        check=is_right,
        traffic=tokens * (4 * count + 2 * width + _CHOSEN * quantised + (_CHOSEN + 1) * 2 * width),
        takes_out=False,
        graph=True,
        is_planned=False,
    )


def _placing(n: Sizes) -> Case:
    shape, count = (n.batch(4096), _CHOSEN), n(256)

    def formula(peer: Peer, experts: Any) -> Any:
        choices, offsets, places = _places(peer, experts, count)
        return [peer.cast(each, "int32") for each in (choices // _CHOSEN, offsets, places)]

    experts = Input(shape, "int32", lambda x: x.random_(count))
    return Case([experts], lambda x: Call(lw.place_in_groups, x, count), formula, PEERS, takes_out=False, graph=True)


WORKLOADS = [
    *with_cpu_twin("M9a", "route by softmax, dispatch to FP8, combine", partial(_layer, False), 1.3, 1.1),
    *with_cpu_twin("M9b", "route by groups, dispatch to FP8, combine", partial(_layer, True), 1.3, 1.1),
    *with_cpu_twin("M9p", "the places of those tokens alone", _placing, Target(faster=2), Target(faster=5)),
]
