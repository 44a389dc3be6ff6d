"""`compress` and `unique`, whose results have a size that only the data can tell.

Each marks what it keeps, waits for the number of marks, and then makes a second call, whose results have that size.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from lanewise.api.dispatch import call_integration, operation
from lanewise.api.sorting import sort, sort_with_indices
from lanewise.arrays.converting import framework_arrays, readable
from lanewise.arrays.reading import describe_array, is_compiling, is_from
from lanewise.core.checks import flag, integer, normal_axis
from lanewise.core.errors import ArrayError, IndexRangeError
from lanewise.ops import ordering
from lanewise.ops.job import Call


def compress(condition: Any, x: Any, axis: int | None = 0, *, out: Any = None) -> Any:
    """`np.compress`: the slices of `x` along an axis, or with None its elements, where the condition is not zero.

    `condition` has one axis. If it is the shorter, the slices beyond it are left out. The call waits for the device to
    learn how many are kept.
    """
    if is_compiling():
        return _outside_graph(compress, (condition, x, axis), {"out": out})
    like = next(framework_arrays([x, condition]), None)
    (condition, own_shape), (x, shape) = _array(condition, "condition", like), _array(x, "x", like)
    axis = None if axis is None else normal_axis(integer(axis, "axis"), len(shape))
    words, ends, count = _mark(condition, False)
    extent, length = prod(shape) if axis is None else shape[axis], own_shape[0]
    if length > extent and _awaited(_mark(condition[extent:], False)[2]):
        raise IndexRangeError(f"condition has {length} entries, and keeps some beyond the {extent} that x has")
    return _compress(x, words, ends, axis, length, _awaited(count), out=out)


def unique(x: Any, *, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False) -> Any:
    """`np.unique`: the distinct elements of `x` in order. All NaNs count as one, as do all NaTs and the two zeros.

    With any flag the result is a tuple, in the order of the flags. The call waits for the device to learn how many
    elements are distinct.

    Args:
        x: An array of bool, of real numbers of 8 to 64 bits, or of NumPy's datetime64 or timedelta64.
        return_index: Give where each first occurs in the flattened `x`.
        return_inverse: Give, in the shape of `x`, the place of each element among the distinct ones.
        return_counts: Give how often each occurs.
    """
    flags = {"return_index": return_index, "return_inverse": return_inverse, "return_counts": return_counts}
    if is_compiling():
        return _outside_graph(unique, (x,), flags)
    flags = {name: flag(value, name) for name, value in flags.items()}
    x, shape = _array(x, "x", None)
    if is_from(type(x), "dask.array", "Array"):
        return call_integration("dask.unique", unique, (x,), flags)
    keys, order = sort_with_indices(x, None) if return_index or return_inverse else (sort(x, None), None)
    words, ends, count = _mark(keys, True)
    inverse_shape = tuple(shape) if return_inverse else None
    return _distinct(keys, order, words, ends, _awaited(count), bool(return_index), inverse_shape, bool(return_counts))


@operation
def _mark(condition: Any, are_changes: bool) -> Call:
    return ordering.mark(are_changes, condition)


@operation
def _compress(x: Any, words: Any, ends: Any, axis: int | None, length: int, count: int, *, out: Any) -> Call:
    return ordering.compress(axis, length, count, x, words, ends, out)


@operation
def _distinct(
    keys: Any,
    order: Any,
    words: Any,
    ends: Any,
    count: int,
    has_index: bool,
    inverse_shape: tuple[int, ...] | None,
    has_counts: bool,
) -> Call:
    return ordering.distinct(count, has_index, inverse_shape, has_counts, keys, order, words, ends)


def _array(value: Any, name: str, like: Any) -> tuple[Any, Sequence[int]]:
    """With its shape."""
    try:
        array = readable(np.asarray(value) if isinstance(value, int | float | np.generic) else value, like)
    except ArrayError as error:
        raise ArrayError(f"{name}: {error}") from None
    return array, array.shape if hasattr(array, "shape") else describe_array(array, name).shape


def _awaited(count: Any) -> int:
    return int(count.get() if hasattr(count, "get") else count)  # pyopencl's must be fetched


def _outside_graph(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from lanewise.integrations.torch import compiled

    return compiled.call_waiting(function, args, kwargs)
