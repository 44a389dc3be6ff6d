"""The functions of traced values that look beyond one element: reductions, scans, positions and random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from lanewise.core.checks import integer, integers
from lanewise.formula.tracing import ALL, Term, Traced, apply, as_traced

Axis: TypeAlias = int | Sequence[int] | None


def reduction(operation: str, x: Term, axis: Axis) -> Traced:
    if axis is None:
        return Traced(operation, (as_traced(x),), ALL)
    return Traced(operation, (as_traced(x),), "", integers(axis, "axis"))


def sum(x: Term, axis: Axis = -1) -> Traced:
    """The sum along an axis, a tuple of axes, or all of them for None. They are kept, with extent 1."""
    return reduction("sum", x, axis)


def mean(x: Term, axis: Axis = -1) -> Traced:
    """The mean along axes, as for `sum`."""
    return reduction("mean", x, axis)


def max(x: Term, axis: Axis = -1) -> Traced:
    """The greatest value along axes, as for `sum`; NaN if any is."""
    return reduction("max", x, axis)


def min(x: Term, axis: Axis = -1) -> Traced:
    """The least value along axes, as for `sum`; NaN if any is."""
    return reduction("min", x, axis)


def argmax(x: Term, axis: Axis = -1) -> Traced:
    """The first position of the greatest value, or of a NaN. Along several axes it counts in row-major order."""
    return reduction("argmax", x, axis)


def argmin(x: Term, axis: Axis = -1) -> Traced:
    """The first position of the least value, or of a NaN, as for `argmax`."""
    return reduction("argmin", x, axis)


def logsumexp(x: Term, axis: Axis = -1) -> Traced:
    """`log(sum(exp(x), axis))`, without overflow."""
    return reduction("logsumexp", x, axis)


def cumsum(x: Term, axis: int = -1) -> Traced:
    """The sum of this element and all before it along an axis."""
    return Traced("cumsum", (as_traced(x),), "", (integer(axis, "axis"),))


def row_sum(x: Term) -> Traced:
    """The sum over the last axis, the same for every element of a row."""
    return apply("row_sum", x)


def row_mean(x: Term) -> Traced:
    """The mean over the last axis, the same for every element of a row."""
    return apply("row_mean", x)


def row_max(x: Term) -> Traced:
    """The greatest value along the last axis, the same for every element of a row; NaN if any is."""
    return apply("row_max", x)


def index(axis: int) -> Traced:
    """The element's position along an axis of the operands as they are broadcast."""
    return Traced("position", (), "", (integer(axis, "axis"),))


def uniform(seed: Term, stream: Term = 0) -> Traced:
    """A random f32 strictly between 0 and 1, which depends on the seed, the stream and the position alone.

    The seed is an integer or an integer array. The position is the row-major one among the axes along which the seed
    is broadcast, so seeds of shape (B, 1) give each row its own numbers, wherever it stands in the batch.
    """
    return apply("uniform", seed, stream)
