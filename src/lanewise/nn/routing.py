"""Choosing each token's experts."""

from __future__ import annotations

from math import inf
from typing import Any

import numpy as np

import lanewise as lw
from lanewise import math
from lanewise.nn.checks import check_count, check_shape, shape_of

_LEAST_FLOAT = float(np.finfo(np.float32).min)


def _softmax(x: Any, axes: Any = -1) -> Any:
    powers = math.exp(x - math.detach(math.max(x, axes)))
    return powers * (1.0 / math.sum(powers, axes))


@lw.fuse
def _keys(logits: Any, bias: Any, scoring: str, is_grouped: bool) -> Any:
    """What ranks the experts of (tokens, groups, size), and the groups. Without a bias, logits rank as scores do."""
    if bias is None:
        keys = math.maximum(math.detach(logits), _LEAST_FLOAT)  # above those that are left out
        return keys, math.max(keys)
    keys = math.detach((_softmax(logits, (-2, -1)) if scoring == "softmax" else math.sigmoid(logits)) + bias)
    keys = math.cast(math.maximum(keys, _LEAST_FLOAT), "f32")
    second = math.max(math.where(math.index(-1) == math.argmax(keys), -inf, keys))
    return (keys, math.max(keys) + second) if is_grouped else (keys,)


@lw.fuse
def _in_best_groups(keys: Any, group_keys: Any, last_key: Any, last_group: Any) -> Any:
    is_left_out = (group_keys < last_key) | ((group_keys == last_key) & (math.index(-2) > last_group))
    return math.where(is_left_out, -inf, keys)


@lw.fuse
def _scores(logits: Any, scoring: str, renormalize: bool) -> Any:
    if scoring == "softmax":
        return _softmax(logits)
    return _softmax(math.logsigmoid(logits)) if renormalize else math.sigmoid(logits)  # no sum can underflow so


def route(
    logits: Any,
    k: int,
    *,
    scoring: str = "softmax",
    bias: Any = None,
    groups: int | None = None,
    top_groups: int | None = None,
    renormalize: bool = True,
) -> tuple[Any, Any]:
    """`(weights, experts)`: each token's `k` best experts, best first, from logits of shape (tokens, experts).

    Scores are the `"softmax"` or `"sigmoid"` of the logits. `bias` is added to them for the choice alone, and the lower
    index wins a tie. With `groups`, neighbouring experts form so many groups, and only the `top_groups` best are chosen
    from: a group counts as its best score, or with a bias as the sum of its best two. The weights are the chosen scores
    in f32, and with `renormalize` they add up to 1. The experts are int32.
    """
    tokens, count = shape_of(logits, "logits", "TE")
    _check_routing(count, k, scoring, bias, groups, top_groups, renormalize)
    keys, shape = logits, (groups or 1, count // (groups or 1))
    if bias is not None or groups:
        bias = None if bias is None else bias.reshape(shape)
        keys, *of_groups = _keys(logits.reshape(tokens, *shape), bias, scoring, bool(groups), dtype="f32")
        if top_groups:
            last = [each[:, -1:] for each in lw.topk(of_groups[0], top_groups, 1, index_dtype="int32")]
            keys = _in_best_groups(keys, *of_groups, *last)
    best, experts = lw.topk(keys.reshape(tokens, count), k, index_dtype="int32")
    if scoring == "softmax" and not renormalize:
        return lw.take_along_axis(_scores(logits, scoring, False, dtype="f32"), experts), experts
    chosen = best if keys is logits else lw.take_along_axis(logits, experts)
    return _scores(chosen, scoring, bool(renormalize), dtype="f32"), experts


def _check_routing(count: int, k: int, scoring: str, bias: Any, groups: Any, top_groups: Any, renormalize: Any) -> None:
    if scoring not in ("softmax", "sigmoid"):
        raise lw.ArgumentError(f"unknown scoring {scoring!r:.40}; give one of: softmax sigmoid")
    if not isinstance(renormalize, (bool, np.bool_)):
        raise lw.ArrayError(f"renormalize must be True or False, not {type(renormalize).__name__}")
    check_shape(bias, "bias", (count,), "one for each expert")
    if (groups is None) != (top_groups is None):
        raise lw.ArgumentError("groups and top_groups go together; give both or neither")
    if groups is not None:
        check_count(groups, "groups", count)
        check_count(top_groups, "top_groups", groups)
        if count % groups:
            raise lw.ShapeError(f"logits has {count} experts, which do not make {groups} equal groups")
        if bias is not None and groups == count:
            raise lw.ArgumentError("with a bias a group counts as its best two experts, but these groups have one")
        count = count // groups * top_groups
    check_count(k, "k", count)
