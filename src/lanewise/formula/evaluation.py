"""Turning a typed formula into instructions.

A step is a truth, an exact integer or a float. Integer steps are exact where they reach a result or a comparison
through integers alone; one that feeds a float operation is computed as a float, as all other arithmetic is.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from lanewise import ir
from lanewise.core.dtypes import BOOL, F16, F32, F64, U8, DType
from lanewise.core.errors import DeviceError, DTypeError
from lanewise.formula.primitives import PRIMITIVES
from lanewise.formula.promotion import (
    CLOSED,
    COMPARISONS,
    DIGITAL,
    LOGICAL,
    ROUNDINGS,
    SHIFTS,
    ArgumentType,
    Scalar,
    element_type,
)
from lanewise.formula.tracing import Formula
from lanewise.ir import Value, conversion, exact
from lanewise.ir.exact import Exact
from lanewise.ir.maths.arithmetic import divide_before_rounding

_LOGIC: dict[str, Callable[..., Value]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
_EXACT: dict[str, Callable[..., Any]] = {
    "add": exact.add,
    "subtract": exact.subtract,
    "multiply": exact.multiply,
    "floor_divide": exact.floor_divide,
    "remainder": exact.remainder,
    "shift_left": exact.shift_left,
    "shift_right": exact.shift_right,
    **{name: partial(exact.bitwise, _LOGIC[name]) for name in ("and", "or", "xor")},
    "negate": exact.negate,
    "absolute": exact.absolute,
    "minimum": exact.minimum,
    "maximum": exact.maximum,
    "less": exact.less,
    "less_equal": lambda a, b: ~exact.less(b, a),
    "equal": exact.equal,
    **dict.fromkeys(ROUNDINGS, lambda x: x),
}


class Typed(Protocol):
    formula: Formula
    arguments: tuple[ArgumentType, ...]
    outputs: tuple[DType, ...]
    register: DType  # the type of all float arithmetic
    saturate: bool
    exact: frozenset[int]


def exact_steps(formula: Formula, arguments: Sequence[ArgumentType]) -> frozenset[int]:
    """The steps that are computed as exact integers, and the comparisons of such."""
    kinds: list[str] = []
    for operation, operands, attribute in formula.steps:
        given = {kinds[operand] for operand in (operands[1:] if operation == "where" else operands)}
        if operation in (*LOGICAL, *SHIFTS) and "float" in given:
            raise DTypeError("`&`, `|`, `^`, `~` and shifts take no floats; write `x != 0` for a condition")
        if operation == "not" and given != {"bool"}:
            raise DTypeError("`~` takes a condition; to flip an integer's bits, write `x ^ 255` or `x ^ -1`")
        if operation == "argument":
            kinds.append(element_type(arguments[int(attribute)]).kind)
        elif operation in COMPARISONS or (operation in (*LOGICAL, "where") and given == {"bool"}):
            kinds.append("bool")
        else:
            is_closed = operation in CLOSED or operation in ROUNDINGS or operation == "integer"
            kinds.append("signed" if is_closed and "float" not in given else "float")

    wanted = {result for result in formula.results if kinds[result] != "float"}
    wanted |= {
        place for place, step in enumerate(formula.steps) if step.operation in DIGITAL and kinds[place] == "signed"
    }
    for place, (operation, operands, _) in reversed(list(enumerate(formula.steps))):
        if operation in COMPARISONS:
            wanted.discard(place)
            if all(kinds[operand] != "float" for operand in operands):
                wanted |= {place, *operands}
        elif operation in LOGICAL and kinds[place] == "bool":
            wanted.discard(place)
        elif operation == "where":
            wanted |= {operand for operand in operands[: 3 if place in wanted else 1] if kinds[operand] != "float"}
        elif place in wanted:
            wanted.update(operands)
    return frozenset(wanted)


class Evaluation:
    """The values of a formula's steps in the current kernel, made when first asked for.

    Each is as narrow as its operands: often of width 1. `given` holds the arguments by their position.
    """

    def __init__(self, typed: Typed, given: Mapping[int, Value]) -> None:
        self._typed, self._steps, self._given = typed, typed.formula.steps, given
        self._values: dict[int, Value | Exact] = {}

    def supply(self, place: int, value: Value) -> None:
        """Give a statistic its value, which only a kernel that sees whole rows can find."""
        self._values[place] = value

    def _computed(self, place: int) -> Value | Exact:
        # In order, and not by recursion: a formula can be deeper than Python's stack.
        for needed in self._typed.formula.needed_by([place], self._values):
            if self._steps[needed].operands:
                self._values[needed] = self._compute(needed)
        return self._values[place]

    def _compute(self, place: int) -> Value | Exact:
        operation, operands, _ = self._steps[place]
        if operation in LOGICAL and place not in self._typed.exact:
            return _LOGIC[operation](*map(self._truth, operands))
        if operation == "where":
            condition, choices = self._truth(operands[0]), operands[1:]
            if place in self._typed.exact:
                return exact.select(condition, *map(self._integer, choices))
            return ir.select(condition, self.real(choices[0]), self.real(choices[1]))
        if place in self._typed.exact:
            result: Value | Exact = _EXACT[operation](*map(self._integer, operands))
            return result
        values = [self.real(operand) for operand in operands]
        if operation == "divide" and self._is_only_rounded(place):
            return divide_before_rounding(*values)
        return PRIMITIVES[operation].build(*values)

    def _is_only_rounded(self, place: int) -> bool:
        """Whether a step just goes to outputs that round all tiny values to zero, perhaps by way of a zero point."""
        typed = self._typed
        outputs = [dtype for result, dtype in zip(typed.formula.results, typed.outputs) if result == place]
        if not all(dtype.is_integer or dtype is F16 or dtype.name.startswith(("f8", "f4")) for dtype in outputs):
            return False
        users = [user for user, step in enumerate(self._steps) if place in step.operands]
        return all(self._steps[user].operation == "add" and self._is_last(user) for user in users)

    def _is_last(self, place: int) -> bool:
        typed = self._typed
        outputs = [dtype for result, dtype in zip(typed.formula.results, typed.outputs) if result == place]
        return all(dtype.is_integer for dtype in outputs) and not any(place in step.operands for step in self._steps)

    def _argument(self, place: int) -> tuple[Value, ArgumentType]:
        position = int(self._steps[place].attribute)
        return self._given[position], self._typed.arguments[position]

    def real(self, place: int) -> Value:
        """A step as a float."""
        register, step = self._typed.register, self._steps[place]
        if register is F64 and not ir.traits().has_f64:
            raise DeviceError(f"{ir.traits().name} has no float64, which arithmetic on 64-bit types needs")
        if step.operation == "argument":
            given, dtype = self._argument(place)
            return given.to(register) if isinstance(dtype, Scalar) else conversion.to_float(given, dtype, register)
        if not step.operands:
            number = float.fromhex(step.attribute) if isinstance(step.attribute, str) else float(step.attribute)
            return ir.constant(conversion.nearest_f32(number) if register is F32 else number, register)
        value = self._computed(place)
        if isinstance(value, Exact):
            return exact.to_float(value, register)
        return ir.select(value, 1.0, 0.0, register) if value.dtype is BOOL else value

    def _integer(self, place: int) -> Exact:
        step = self._steps[place]
        if step.operation == "integer":
            return exact.constant(int(step.attribute))
        if step.operation == "argument":
            given, dtype = self._argument(place)
            word = given if isinstance(dtype, Scalar) else conversion.to_integer(given, dtype)
            return Exact((word,), *element_type(dtype).limits)
        value = self._computed(place)
        return value if isinstance(value, Exact) else Exact((value.to(U8),), 0, 1)

    def _truth(self, place: int) -> Value:
        value = self._computed(place) if self._steps[place].operands else None
        if isinstance(value, Value) and value.dtype is BOOL:
            return value
        if self._steps[place].operation == "argument" and self._argument(place)[1] is BOOL:
            return self._argument(place)[0].differs(0)
        if place in self._typed.exact:
            return ~exact.equal(self._integer(place), exact.constant(0))
        return self.real(place).differs(0.0)

    def _kept_bits(self, place: int, dtype: DType) -> Value | None:
        """An argument's own bits, if it already has the type."""
        if self._steps[place].operation != "argument":
            return None
        given, source = self._argument(place)
        if source is dtype:
            return given
        is_repacked = isinstance(source, DType) and element_type(source) is element_type(dtype)
        return given & 15 if is_repacked else None

    def bits(self, place: int, dtype: DType) -> Value:
        """A step as the raw bits of an output."""
        operation, operands, _ = self._steps[place]
        if (kept := self._kept_bits(place, dtype)) is not None:
            return kept
        if operation == "where":
            first, second = (self._kept_bits(choice, dtype) for choice in operands[1:])
            if first is not None and second is not None:
                return ir.select(self._truth(operands[0]), first, second)
        if dtype is BOOL:
            return self._truth(place).to(U8)
        if dtype.is_integer and (place in self._typed.exact or operation in (*COMPARISONS, *LOGICAL)):
            return exact.to_bits(self._integer(place), dtype)
        return conversion.from_float(self.real(place), dtype, self._typed.saturate)
