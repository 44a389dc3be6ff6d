"""The functions of traced values."""

from __future__ import annotations

import operator
from collections.abc import Callable

from lanewise.kernels.map.formula import Term, Traced, apply


def where(condition: Term, a: Term, b: Term) -> Traced:
    """`a` where the condition is not zero, else `b`."""
    return apply("where", condition, a, b)


def maximum(a: Term, b: Term) -> Traced:
    """The larger; NaN if either is."""
    return apply("maximum", a, b)


def minimum(a: Term, b: Term) -> Traced:
    """The smaller; NaN if either is."""
    return apply("minimum", a, b)


BINARY: dict[str, Callable[[Traced, Traced], Traced]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "min": minimum,
    "max": maximum,
    **{name: getattr(operator, name) for name in ("ge", "gt", "le", "lt", "eq", "ne")},
}
