"""Reductions and scans, with NumPy's meaning. Results are the same to the bit in every run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lanewise.api.dispatch import operation
from lanewise.core.checks import flag, integer, integers
from lanewise.ops import reducing
from lanewise.ops.job import Call


def _reduction(name: str, x: Any, axis: int | Sequence[int] | None, keepdims: bool, dtype: Any, out: Any) -> Call:
    axes = None if axis is None else (axis,) if type(axis) is int else integers(axis, "axis")
    return reducing.reduce(name, axes, flag(keepdims, "keepdims"), dtype, x, out)


@operation
def sum(
    x: Any, axis: int | Sequence[int] | None = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None
) -> Call:
    """The sum along an axis, a tuple of axes, or all of them.

    Floats are added in f32 or better, and rounded once. Integers are added exactly, and give int64 by default.
    """
    return _reduction("sum", x, axis, keepdims, dtype, out)


@operation
def mean(
    x: Any, axis: int | Sequence[int] | None = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None
) -> Call:
    """The mean along axes, as for `sum`. Integers give a float, and the mean of nothing is NaN."""
    return _reduction("mean", x, axis, keepdims, dtype, out)


@operation
def max(
    x: Any, axis: int | Sequence[int] | None = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None
) -> Call:
    """The greatest element along axes, or NaN if there is one. The greatest of nothing is an error."""
    return _reduction("max", x, axis, keepdims, dtype, out)


@operation
def min(
    x: Any, axis: int | Sequence[int] | None = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None
) -> Call:
    """The least element along axes, as for `max`."""
    return _reduction("min", x, axis, keepdims, dtype, out)


@operation
def argmax(
    x: Any, axis: int | Sequence[int] | None = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None
) -> Call:
    """The first position of the greatest element, or of a NaN. Along several axes it counts in row-major order."""
    return _reduction("argmax", x, axis, keepdims, dtype, out)


@operation
def argmin(
    x: Any, axis: int | Sequence[int] | None = None, *, keepdims: bool = False, dtype: Any = None, out: Any = None
) -> Call:
    """The first position of the least element, or of a NaN, as for `argmax`."""
    return _reduction("argmin", x, axis, keepdims, dtype, out)


@operation
def cumsum(x: Any, axis: int = -1, *, dtype: Any = None, out: Any = None) -> Call:
    """The running sums along an axis, in the type that `sum` would give."""
    return reducing.reduce("cumsum", (integer(axis, "axis"),), True, dtype, x, out)
