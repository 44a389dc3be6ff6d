"""The gradient of a formula, as another formula. At corners it is torch's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache

from lanewise.formula import functions
from lanewise.formula.functions import where
from lanewise.formula.promotion import COMPARISONS, LOGICAL, ROUNDINGS, SHIFTS
from lanewise.formula.tracing import Formula, Term, Traced, apply, as_traced, trace

# The derivative of each function of one operand, from the operand and the result.
SLOPES: dict[str, Callable[[Traced, Traced], Traced]] = {
    "absolute": lambda x, y: functions.sign(x),
    "sqrt": lambda x, y: 0.5 / y,
    "rsqrt": lambda x, y: y * y * y * -0.5,
    "exp": lambda x, y: y,
    "exp2": lambda x, y: y * math.log(2),
    "expm1": lambda x, y: functions.exp(x),
    "log": lambda x, y: 1.0 / x,
    "log2": lambda x, y: (1 / math.log(2)) / x,
    "log10": lambda x, y: (1 / math.log(10)) / x,
    "log1p": lambda x, y: 1.0 / (x + 1.0),
    "sin": lambda x, y: functions.cos(x),
    "cos": lambda x, y: -functions.sin(x),
    "tanh": lambda x, y: apply("sigmoid_slope", x * 2.0) * 4.0,
    "sigmoid": lambda x, y: apply("sigmoid_slope", x),
    "sigmoid_slope": lambda x, y: y * functions.tanh(x * -0.5),
    "softplus": lambda x, y: functions.sigmoid(x),
    "mish_gate": lambda x, y: apply("mish_gate_slope", x),
    "mish_gate_slope": lambda x, y: y * (1.0 - functions.sigmoid(x) * (apply("mish_gate", x) * 2.0 + 1.0)),
    "erf": lambda x, y: functions.exp(-x * x) * (2 / math.sqrt(math.pi)),
    "erfc": lambda x, y: functions.exp(-x * x) * (-2 / math.sqrt(math.pi)),
    "normal_density": lambda x, y: -x * y,
    "gelu": lambda x, y: apply("gelu_slope", x),
    "gelu_slope": lambda x, y: apply("normal_density", x) * (2.0 - x * x),
}


def power_slope(base: Traced, exponent: Traced) -> Traced:
    return where(exponent == 0.0, 0.0, exponent * base ** (exponent - 1.0))


def _bound_shares(value: Traced, grad: Traced) -> list[Term]:
    a, b = value.operands
    a_wins, b_wins = (a > b, a < b) if value.operation == "maximum" else (a < b, a > b)
    ties: dict[str, tuple[Term, Term]] = {"first": (grad, 0.0), "second": (0.0, grad), "": (grad * 0.5, grad * 0.5)}
    a_tie, b_tie = ties[value.attribute]
    return [where(a_wins, grad, where(b_wins, 0.0, a_tie)), where(b_wins, grad, where(a_wins, 0.0, b_tie))]


def _row_max_share(x: Traced, y: Traced, grad: Traced) -> Traced:
    return where(x == y, functions.row_sum(grad) / functions.row_sum(x == y), 0.0)


# The shares of the operands in a gradient `g` of a result `y`. None stands for no share.
_SHARES: dict[str, Callable[..., list[Term | None]]] = {
    "add": lambda g, y, a, b: [g, g],
    "subtract": lambda g, y, a, b: [g, -g],
    "multiply": lambda g, y, a, b: [g * b, g * a],
    "divide": lambda g, y, a, b: [g / b, -(g / b) * y],
    "remainder": lambda g, y, a, b: [g, -g * (a // b)],
    "negate": lambda g, y, x: [-g],
    "fma": lambda g, y, a, b, c: [g * b, g * a, g],
    "where": lambda g, y, condition, a, b: [None, where(condition, g, 0.0), where(condition, 0.0, g)],
    "minimum": lambda g, y, a, b: [*_bound_shares(y, g)],
    "maximum": lambda g, y, a, b: [*_bound_shares(y, g)],
    "copysign": lambda g, y, a, b: [g * functions.sign(a) * functions.sign(y), None],
    "pow": lambda g, y, a, b: [g * power_slope(a, b), g * where((a == 0.0) & (b >= 0.0), 0.0, y * functions.log(a))],
    # A statistic stands at every index of its row, and each of them brings a gradient.
    "row_sum": lambda g, y, x: [functions.row_sum(g)],
    "row_mean": lambda g, y, x: [functions.row_mean(g)],
    "row_max": lambda g, y, x: [_row_max_share(x, y, g)],
}


def _shares(value: Traced, grad: Traced) -> list[Term | None]:
    if value.operation in SLOPES:
        return [grad * SLOPES[value.operation](value.operands[0], value)]
    if value.operation in (*COMPARISONS, *LOGICAL, *ROUNDINGS, *SHIFTS, "floor_divide"):
        return []
    return _SHARES[value.operation](grad, value, *value.operands)


@lru_cache(maxsize=1024)
def gradient(formula: Formula, wanted: tuple[int, ...]) -> Formula:
    """A formula of the same arguments and then a gradient for each result, which gives those of the wanted arguments.

    They have the results' full shape: the caller sums the gradient of an argument that was broadcast.
    """

    def backward(*arguments: Traced) -> list[Term]:
        values = formula.replay(arguments)
        grads: dict[int, Traced] = {}

        def accumulate(place: int, share: Term) -> None:
            grads[place] = grads[place] + share if place in grads else as_traced(share)

        for result, grad in zip(formula.results, arguments[formula.argument_count :]):
            accumulate(result, grad)
        for place, step in reversed(list(enumerate(formula.steps))):
            if place in grads and step.operands:
                for operand, share in zip(step.operands, _shares(values[place], grads[place])):
                    if share is not None:
                        accumulate(operand, share)
        places = {step.attribute: place for place, step in enumerate(formula.steps) if step.operation == "argument"}
        return [grads.get(places.get(position, -1), 0.0) for position in wanted]

    return trace(backward, formula.argument_count + len(formula.results))
