"""A mixture of experts: choosing each token's experts, laying the tokens out by expert, and adding up the answers."""

from __future__ import annotations

from math import inf, nan
from typing import Any

import numpy as np

import lanewise as lw
from lanewise import math
from lanewise.nn.checks import check_count, check_shape, shape_of

_LEAST_FLOAT = float(np.finfo(np.float32).min)
_MOST_ROWS = (1 << 31) - 1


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


@lw.fuse
def _known(experts: Any, count: Any) -> Any:
    return math.where((experts >= 0) & (experts < count), experts, count)


@lw.fuse
def _offsets(starts: Any, stops: Any, align: Any) -> Any:
    padded = math.cast(math.cast(stops - starts + align - 1, "int32") // align * align, "int32")
    return math.cumsum(padded) - padded


@lw.fuse
def _rows_and_tokens(experts: Any, choices: Any, start: Any, offset: Any, count: Any, k: Any) -> Any:
    """Of the choices in order of their experts."""
    is_known = experts < count
    return math.where(is_known, math.index(0) - start + offset, -1), math.where(is_known, choices // k, -1)


def dispatch(x: Any, experts: Any, num_experts: int, *, align: int = 1, quantize: Any = None) -> tuple[Any, Any, Any]:
    """`(rows, offsets, places)`: a copy of each token of `x`, (T, H), for each of its experts, (T, k).

    Expert e's tokens stand in their order from `rows[offsets[e]]`, padded with zeros to a multiple of `align`. The
    length of `rows` follows from the shapes alone, and all from `offsets[-1]` on is zeros. With `quantize` it is an
    `lw.Quantized`. `places` says which row each choice went to, or -1 for an expert out of range. Both are int32.
    """
    (tokens, _), (_, k) = shape_of(x, "x", "TH"), shape_of(experts, "experts", "Tk")
    check_shape(experts, "experts", (tokens, k), "a row for each token of x")
    _check_integers(experts, "experts")
    check_count(num_experts, "num_experts", _MOST_ROWS - 1)
    check_count(align, "align", _MOST_ROWS)
    length = (tokens * k + min(num_experts, tokens * k) * (align - 1)) // align * align
    if length + align > _MOST_ROWS:
        raise lw.LimitError(f"these tokens may need {length} rows, but places are int32; dispatch fewer at a time")
    known = _known(experts, num_experts, dtype="int32")
    known = (known.full_tensor() if hasattr(known, "full_tensor") else known).reshape(tokens * k)  # of a DTensor
    ordered, choices, starts = lw.sort_and_group(known, num_groups=num_experts + 1)
    offsets = _offsets(starts[:-1], starts[1:], align, dtype="int32")
    firsts = lw.at(starts, ordered, masked=True), lw.at(offsets, ordered, masked=True)
    rows, sources = _rows_and_tokens(ordered, choices, *firsts, num_experts, k, dtype="int32")
    places = lw.put(known, choices, rows, masked=True).reshape(tokens, k)
    if align > 1:
        sources = lw.put(_full(sources, length, -1), rows, sources, masked=True)
    return lw.take(x, sources, masked=True, quantize=quantize), offsets, places


def _full(like: Any, length: int, value: int) -> Any:
    if hasattr(like, "new_full"):
        return like.new_full((length,), value)
    return (like.__array_namespace__() if hasattr(like, "at") else np).full_like(like, value, shape=(length,))


@lw.fuse
def _weighted_sum(answers: Any, places: Any, weights: Any, length: Any) -> Any:
    return math.sum(answers * math.where(places < 0, 0.0, math.where(places < length, weights, nan)), 1)


def combine(rows: Any, places: Any, weights: Any) -> Any:
    """For each token, the sum of `rows[places] * weights` over its k places, in the type of `rows`.

    A negative place is skipped, whatever its weight. One beyond the last row makes the token's result NaN.
    """
    (length, width), shape = shape_of(rows, "rows", "NH"), shape_of(places, "places", "Tk")
    _check_integers(places, "places")
    shape_of(weights, "weights")
    check_shape(weights, "weights", shape, "one for each place")
    answers = lw.at(rows, places, masked=True)
    sums = _weighted_sum(answers, places[..., None], weights[..., None], length, dtype=rows.dtype)
    return sums.reshape(shape[0], width)


def _check_integers(array: Any, name: str) -> None:
    if "int" not in str(array.dtype):
        raise lw.DTypeError(f"{name} must hold integers, not {array.dtype}")
