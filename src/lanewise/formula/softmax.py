"""Recognising the two statistics of a softmax in a lowered formula: `m = max(x)` and `sum(exp(x - m))`."""

from __future__ import annotations

from lanewise.core.dtypes import DType
from lanewise.formula.tracing import Formula, Step


def maximum_under(formula: Formula, place: int) -> int | None:
    """The step `m`, if this one is `sum(exp(x - m))` along the same axes and in the same type."""
    steps, total = formula.steps, formula.steps[place]
    if total.operation != "sum" or (power := steps[total.operands[0]]).operation != "exp":
        return None
    if (difference := steps[power.operands[0]]).operation != "subtract":
        return None
    x, maximum = difference.operands
    is_maximum = steps[maximum] == total._replace(operation="max", operands=(x,))
    return maximum if is_maximum and total.attribute == power.attribute == difference.attribute else None


def is_share_of_sum(formula: Formula, term: int, total: int) -> bool:
    """Whether `term / total` is a softmax. The term then lies between 0 and 1, and the total is not below 1."""
    return maximum_under(formula, total) is not None and formula.steps[total].operands == (term,)


def softmaxes(formula: Formula) -> dict[int, int]:
    """The steps of each such maximum and its sum."""
    maxima = {place: maximum_under(formula, place) for place in range(len(formula.steps))}
    return {maximum: total for total, maximum in maxima.items() if maximum is not None}


def merging(dtype: DType) -> Formula:
    """From the maxima and the sums of a row's parts, to those of the row. A part's sum is under its own maximum."""
    name = dtype.name
    steps = [
        Step("argument", (), 0),
        Step("argument", (), 1),
        Step("max", (0,), name, (-1,)),
        Step("subtract", (0, 2), name),
        Step("exp", (3,), name),
        Step("multiply", (1, 4), name),
        Step("sum", (5,), name, (-1,)),
    ]
    return Formula(steps, [2, 6], 2, True)
