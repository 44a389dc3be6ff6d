"""Checks of the whole numbers and flags that users pass."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from itertools import islice
from math import prod
from numbers import Number
from typing import Any, cast

import numpy as np

from lanewise.core.errors import ArrayError, LimitError, ShapeError
from lanewise.core.view import MAX_RANK

MAX_ELEMENTS = 1 << 48  # beyond any address space, yet a product with an element's bits still fits 64 bits
MAX_PIECES = 1 << 16  # arrays in one list
MAX_INTEGERS = 1 << 18  # in one argument, which may be a huge range


def integer(value: Any, name: str) -> int:
    if type(value) is int or type(value).__name__ == "SymInt":  # torch.compile's, which `index` would make constant
        return cast(int, value)
    try:
        return operator.index(value)
    except TypeError:
        raise ArrayError(f"{name} must be an integer, not {type(value).__name__}") from None


def integers(values: Any, name: str) -> tuple[int, ...]:
    """A sequence of integers, or one, as a tuple."""
    if type(values) is int:
        return (values,)
    if type(values) is tuple and len(values) <= MAX_RANK:
        for value in values:
            if type(value) is not int:
                break
        else:
            return values
    # A set has no order, and an iterator would be empty when a plan or an integration reads the call again.
    if isinstance(values, (set, frozenset, Iterator)):
        raise ArrayError(f"{name} must be a sequence of integers, not a {type(values).__name__}; pass it as a tuple")
    try:
        found = [value if type(value) is int else integer(value, name) for value in islice(values, MAX_INTEGERS + 1)]
    except TypeError:
        try:
            return (operator.index(values),)
        except TypeError:
            raise ArrayError(f"{name} must be integers, not {values!r:.60}") from None
    if len(found) > MAX_INTEGERS:
        raise LimitError(f"{name} has more than the limit of {MAX_INTEGERS} entries")
    return tuple(found)


def flag(value: object, name: str) -> bool:
    if value is True or value is False:
        return value
    # 1.0 equals True, so the cache of calls cannot tell them apart, and neither may this check.
    if not isinstance(value, (int, np.integer, np.bool_)) and not (
        isinstance(value, Number) and cast(Any, value) in (0, 1)
    ):
        raise ArrayError(f"{name} must be True or False, not {value!r:.40}")
    return bool(value)


def normal_axis(axis: int, rank: int, name: str = "axis") -> int:
    """An axis that may count from the end, counted from the start."""
    if not -rank <= axis < rank:
        allowed = f"it must be from {-rank} to {rank - 1}" if rank else "it has no axes"
        raise ShapeError(f"{name} {axis} is out of range for an array of rank {rank}; {allowed}")
    return axis % rank


def distinct_axes(axes: Sequence[int], rank: int, name: str) -> tuple[int, ...]:
    normal = tuple([normal_axis(axis, rank, f"{name}: axis") for axis in axes])
    if len(set(normal)) < len(normal):
        raise ShapeError(f"{name}: {tuple(axes)!r:.80} names an axis twice")
    return normal


def check_count(count: int, name: str) -> None:
    if count > MAX_PIECES:
        raise LimitError(f"{name} has {count} entries; the limit is {MAX_PIECES}")


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK:
        raise LimitError(f"an array has rank {len(shape)}; the limit is {MAX_RANK}")
    if any(extent < 0 for extent in shape):  # `min` would tie a traced call to the order of its extents
        raise ShapeError(f"shape {tuple(shape)} has a negative extent")
    size = prod([extent or 1 for extent in shape])
    # torch.export fails on a bound for an extent that was declared without one. The call itself is checked again.
    if type(size).__name__ != "SymInt" and size > MAX_ELEMENTS:
        raise LimitError(f"shape {tuple(shape)} has more than the limit of 2^48 elements")
