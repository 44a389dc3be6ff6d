"""Laying tokens out by expert, and adding up the experts' answers."""

from __future__ import annotations

from math import nan
from typing import Any

import lanewise as lw
from lanewise import math
from lanewise.nn.checks import check_count, check_shape, shape_of

_MOST_EXPERTS = 1 << 16
_MANY_ELEMENTS = 1 << 22


def dispatch(x: Any, experts: Any, num_experts: int, *, align: int = 1, quantize: Any = None) -> tuple[Any, Any, Any]:
    """`(rows, offsets, places)`: a copy of each token of `x`, (T, H), for each of its experts, (T, k).

    Expert e's tokens stand in their order from `rows[offsets[e]]`, padded with zeros to a multiple of `align`. The
    length of `rows` follows from the shapes alone, and all from `offsets[-1]` on is zeros. With `quantize` it is an
    `lw.Quantized`. `places` says which row each choice went to, or -1 for an expert out of range. Both are int32.
    """
    (tokens, _), (_, k) = shape_of(x, "x", "TH"), shape_of(experts, "experts", "Tk")
    check_shape(experts, "experts", (tokens, k), "a row for each token of x")
    _check_integers(experts, "experts")
    check_count(num_experts, "num_experts", _MOST_EXPERTS)
    sources, offsets, places = lw.place_in_groups(experts, num_experts, align=align)
    return _gathered(x, sources, quantize), offsets, places


def _gathered(x: Any, sources: Any, quantize: Any) -> Any:
    """Zeros where a source is -1. A large batch is quantised once, if its rows can then be moved with their scales."""
    is_large = len(sources) >= 4 * len(x) and len(sources) * x.shape[1] >= _MANY_ELEMENTS
    if not (isinstance(quantize, (str, lw.Format)) and is_large and _is_by_rows(lw.Format(quantize))):
        return lw.take(x, sources, masked=True, quantize=quantize)
    zeros = lw.at(x[:0], sources[:1], masked=True)  # as the last row, which -1 names
    once = lw.concat([x, zeros], quantize=quantize)
    return lw.Quantized(lw.take(once.data, sources), lw.take(once.scales, sources), once.format)


def _is_by_rows(format: lw.Format) -> bool:
    """Whether it has bytes for elements, and beside them only a row of scales for each row."""
    is_plain = format.scale_layout == format.data_layout == "row_major" and not format.zero_point
    is_along_rows = format.axis in (1, -1) and (format.group == "row" or isinstance(format.group, int))
    return is_plain and is_along_rows and "8" in format.element and format.rule != "two_level"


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
