"""NumPy's order statistics, searches and `lexsort`. Every NaN or NaT is largest, and -0.0 equals 0.0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lanewise.api.dispatch import operation
from lanewise.api.sorting import INT64, named_type
from lanewise.arrays.reading import Entries, framework_of, is_from
from lanewise.arrays.types import from_numpy
from lanewise.core.checks import MAX_INTEGERS, flag, integer, integers
from lanewise.core.dtypes import F64, S64
from lanewise.core.errors import ArrayError, DTypeError, LimitError
from lanewise.ops import ordering
from lanewise.ops.job import Call
from lanewise.ops.ordering import Probabilities
from lanewise.problem.checks import check_probabilities

Axes = int | Sequence[int] | None


@operation
def median(x: Any, axis: Axes = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None) -> Call:
    """The middle element along an axis, a tuple of axes or all of them, or the mean of the middle two.

    It is NaN (or NaT) if there is one among them, or no element at all. Integers give a float.
    """
    return ordering.median(_axes(axis), flag(keepdims, "keepdims"), False, dtype, x, out)


@operation
def nanmedian(x: Any, axis: Axes = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None) -> Call:
    """The `median` of the elements that are not NaN or NaT."""
    return ordering.median(_axes(axis), flag(keepdims, "keepdims"), True, dtype, x, out)


@operation
def quantile(
    x: Any,
    q: Any,
    axis: Axes = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Call:
    """`np.quantile`: the value below which the share `q` of the elements lie, along axes as for `median`.

    Args:
        x: An array of bool, of real numbers of 8 to 64 bits, or of NumPy's datetime64 or timedelta64.
        q: From 0 to 1: a number, or a sequence or an array whose axes become the result's first. Any other value is
            an error, but in a device's array it gives NaN, or an integer type's least value.
        axis: An axis, a tuple of them, or None for all.
        method: Any of NumPy's 13 ways to estimate a quantile that lies between two elements.
        keepdims: Keep the reduced axes, with an extent of 1.
        dtype: The result's type.
        out: Where to write.
    """
    return _quantile(x, q, axis, method, keepdims, False, dtype, out)


@operation
def nanquantile(
    x: Any,
    q: Any,
    axis: Axes = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Call:
    """The `quantile` of the elements that are not NaN or NaT."""
    return _quantile(x, q, axis, method, keepdims, True, dtype, out)


@operation
def searchsorted(
    sorted_values: Any, values: Any, side: str = "left", *, index_dtype: Any = INT64, out: Any = None
) -> Call:
    """For each of `values`, how many of `sorted_values` are less, or with `side="right"`, less or equal.

    `sorted_values` has one axis, and ascends as `lw.sort` leaves it. `values` is a number or an array of any shape.
    """
    if isinstance(values, (np.ndarray, np.generic)) and values.dtype.kind in "mM":
        sorted_values, values = _in_one_unit(sorted_values, np.asanyarray(values))
    return ordering.searchsorted(side, named_type(index_dtype), sorted_values, values, out)


@operation
def lexsort(keys: Any, axis: int = -1, *, index_dtype: Any = INT64, out: Any = None) -> Call:
    """The stable indices that sort by the last key, then by the one before it, and so on.

    `keys` is a sequence of arrays of one shape and any types, or an array with a key in each row.
    """
    if isinstance(keys, list | tuple):
        keys = Entries(keys)
    return ordering.lexsort(integer(axis, "axis"), named_type(index_dtype), keys, out)


def _axes(axis: Axes) -> tuple[int, ...] | None:
    return None if axis is None else (axis,) if type(axis) is int else integers(axis, "axis")


def _quantile(x: Any, q: Any, axis: Axes, method: str, keepdims: bool, skips_nan: bool, dtype: Any, out: Any) -> Call:
    known = _probabilities(q) if type(q) is float or _is_on_host(q) else None
    options = _axes(axis), method, flag(keepdims, "keepdims"), skips_nan, dtype
    return ordering.quantile(known, *options, x, None if known else q, out)


def _is_on_host(q: Any) -> bool:
    """Whether it is anything but an array of a library with devices, or a lazy one."""
    return isinstance(q, np.ndarray | np.generic) or not (
        framework_of(type(q)) or hasattr(q, "__dlpack__") or is_from(type(q), "dask.array", "Array")
    )


def _probabilities(q: Any) -> Probabilities:
    """Values on the host become launch arguments, so they serve the arrays of any device."""
    if type(q) in (int, float) and 0 <= q <= 1:
        return Probabilities((float(q),), (), F64 if type(q) is float else S64, True)
    try:
        given = np.asarray(q)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArrayError(f"q must be a number from 0 to 1, or an array or a list of them: {error!s:.200}") from None
    if given.dtype.kind in "OcmMSU" or from_numpy(given.dtype.newbyteorder("=")).kind == "void":
        raise DTypeError(f"q must hold real numbers from 0 to 1, not {q!r:.60}")
    if given.size > MAX_INTEGERS:
        raise LimitError(f"q has {given.size} entries; the limit is {MAX_INTEGERS}")
    values = given.astype(np.float64).ravel()
    check_probabilities(values)
    return Probabilities(tuple(values.tolist()), given.shape, from_numpy(given.dtype.newbyteorder("=")), False)


def _in_one_unit(sorted_values: Any, values: Any) -> tuple[Any, Any]:
    """Days can be looked up among nanoseconds, as in NumPy."""
    own = getattr(sorted_values, "dtype", None)
    is_lazy = is_from(type(sorted_values), "dask.array", "Array")
    if is_lazy or not isinstance(own, np.dtype) or own.kind != values.dtype.kind or own == values.dtype:
        return sorted_values, values
    common = np.promote_types(own, values.dtype)
    return np.asanyarray(sorted_values, common), values.astype(common, copy=False)
