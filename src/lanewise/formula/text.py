"""A formula as text, for exported programs and pickles. Text that is read is data: it is checked, and never run."""

from __future__ import annotations

import json
from typing import Any

from lanewise.core.dtypes import ELEMENT_TYPES
from lanewise.core.errors import ArgumentError
from lanewise.formula.tracing import ALL, COORDINATES, INNER, MAX_STEPS, REDUCTIONS, SCANS, Formula, Step

_MAX_ARGUMENTS = 1 << 16  # far more than any call may have

# Every operation that stored text may name, by its number of operands. A name stays here for good, with its meaning.
_NAMES = {
    0: "count position",
    1: """absolute acos argmax argmin asin atan cast ceil cos cosh cumsum cumsum_from_end detach erf erfc erfinv exp
        exp2 expm1 floor gelu gelu_slope gelu_tanh log log10 log1p log2 logsumexp max mean min mish mish_gate
        mish_gate_slope narrow negate normal_density not round row_max row_mean row_sum rsqrt sigmoid sigmoid_slope sin
        sinh softplus spread sqrt sum swish tan tanh trunc""",
    2: """add and argmax argmin atan2 copysign divide equal floor_divide hypot less less_equal logaddexp maximum minimum
        multiply or pow remainder shift_left shift_right subtract swish uniform xor""",
    3: "fma hardsigmoid hardswish uniform where",
}
OPERATIONS = {(name, count) for count, names in _NAMES.items() for name in names.split()}
_ATTRIBUTES = {**dict.fromkeys(("maximum", "minimum"), ("", "first", "second")), "less": ("", INNER)}
_ATTRIBUTES |= {**dict.fromkeys((*REDUCTIONS, "spread"), ("", ALL)), "cast": tuple(each.name for each in ELEMENT_TYPES)}
_WITH_AXES = (*REDUCTIONS, *SCANS, *COORDINATES, "narrow", "spread")


def to_text(formula: Formula) -> str:
    steps = [step if step.axes else step[:3] for step in formula.steps]
    return json.dumps([steps, formula.results, formula.argument_count, formula.returns_tuple])


def from_text(text: str) -> Formula:
    try:
        listed, results, count, returns_tuple = json.loads(text)
        steps = [
            Step(name, tuple(operands), attribute, *map(tuple, axes)) for name, operands, attribute, *axes in listed
        ]
        _require(_is_below(count, _MAX_ARGUMENTS) and len(steps) <= MAX_STEPS, "it is too large")
        for place, step in enumerate(steps):
            _require(_is_valid(step, place, count), f"step {place}, {step!s:.60}, is none that this Lanewise knows")
        _require(type(returns_tuple) is bool and (len(results) == 1 or returns_tuple), "its results are malformed")
        _require(bool(results) and all(_is_below(result, len(steps)) for result in results), "a result is no step")
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ArgumentError(f"a stored formula cannot be read: {error}") from None
    return Formula(steps, results, count, returns_tuple)


def _is_valid(step: Step, place: int, argument_count: int) -> bool:
    operation, operands, attribute, axes = step
    if not all(type(axis) is int for axis in axes) or (axes and operation not in _WITH_AXES):
        return False
    if operation == "argument":
        return not operands and _is_below(attribute, argument_count)
    if operation == "truth":
        return not operands and _is_below(attribute, 2)
    if operation == "integer":
        return not operands and type(attribute) is int and -(1 << 63) <= attribute < 1 << 64
    if operation == "real":
        return not operands and isinstance(attribute, str) and float.fromhex(attribute).hex() == attribute
    return (
        (operation, len(operands)) in OPERATIONS
        and all(_is_below(operand, place) for operand in operands)
        and attribute in _ATTRIBUTES.get(operation, ("",))
    )


def _is_below(index: Any, limit: int) -> bool:
    return type(index) is int and 0 <= index < limit


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)
