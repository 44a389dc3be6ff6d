"""Turning a lowered formula into instructions. A step's value is a truth, an exact integer or a float."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Protocol

from lanewise import ir
from lanewise.core.dtypes import BF16, BOOL, F16, F32, F64, S32, U8, U32, U64, DType, named
from lanewise.core.errors import DeviceError, LimitError
from lanewise.formula.lowering import FLOATS, INTEGERS, TRUTHS, kind_of_step
from lanewise.formula.primitives import PRIMITIVES
from lanewise.formula.promotion import ROUNDINGS, Scalar, element_type
from lanewise.formula.softmax import is_share_of_sum, softmaxes
from lanewise.formula.tracing import Formula
from lanewise.ir import Value, conversion, exact, philox
from lanewise.ir.exact import Exact
from lanewise.ir.maths.arithmetic import corrected_quotient, divide_before_rounding, is_fast
from lanewise.ir.maths.exponential import quick_exp
from lanewise.ir.program import current_builder

# At this limit, chains of sin, tanh, % and 450-bit products took 1 to 8 s of a Zen 3 to compile, with LLVM or NVRTC.
MAX_INSTRUCTIONS = 8000
# A GPU's compiler expands an integer division. 100 of int8 took NVRTC 11 s, as 8000 other instructions might.
_DIVISION_INSTRUCTIONS = 60

_LOGIC: dict[str, Callable[..., Value]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "where": lambda condition, a, b: condition & a | ~condition & b,
}
_EXACT: dict[str, Callable[..., Any]] = {
    "add": exact.add,
    "subtract": exact.subtract,
    "multiply": exact.multiply,
    "fma": lambda a, b, c: exact.add(exact.multiply(a, b), c),
    "pow": exact.power,
    "floor_divide": exact.floor_divide,
    "remainder": exact.remainder,
    "shift_left": exact.shift_left,
    "shift_right": exact.shift_right,
    **{name: partial(exact.bitwise, _LOGIC[name]) for name in ("and", "or", "xor")},
    "not": lambda x: exact.subtract(exact.constant(-1), x),
    "negate": exact.negate,
    "absolute": exact.absolute,
    "minimum": exact.minimum,
    "maximum": exact.maximum,
    "less": exact.less,
    "less_equal": lambda a, b: ~exact.less(b, a),
    "equal": exact.equal,
    **dict.fromkeys(ROUNDINGS, lambda x: x),
}


def argmax_key(x: Value, position: Value) -> Value:
    """u64 in the order of these f32, and then of falling u32 positions. The zeros are equal, and every NaN greatest."""
    bits = (x + 0.0).bits_as(S32)
    order = ir.select(x.equal(x), bits ^ (bits >> 31 | -(1 << 31)), -1).bits_as(U32)
    return order.to(U64) << 32 | (~position).to(U64)


class Typed(Protocol):
    formula: Formula
    arguments: tuple[DType | Scalar, ...]
    outputs: tuple[DType, ...]
    register: DType
    saturate: bool

    def statistic_type(self, place: int) -> DType: ...


class Evaluation:
    """The values of a formula's steps in the current kernel, made when first asked for.

    Each is as narrow as its operands: often of width 1. `given` holds the arguments by their position.
    """

    def __init__(self, typed: Typed, given: Mapping[int, Value]) -> None:
        self._typed, self._steps, self._given = typed, typed.formula.steps, given
        self._values: dict[int, Value | Exact] = {}
        self._instructions = 0

    def statistic_term(self, place: int) -> Value:
        """What a statistic accumulates, in its `statistic_type`."""
        (term,), dtype = self._steps[place].operands, self._typed.statistic_type(place)
        return self.real(term, dtype) if dtype.is_float else self._integer(term).words[0].to(dtype)

    def supply(self, place: int, value: Value) -> None:
        """Give a statistic its value, which only a kernel that sees whole rows can find."""
        self._values[place] = value if value.dtype.is_float else Exact((value,), *value.dtype.limits)

    def _kind(self, place: int) -> str:
        return kind_of_step(self._steps[place], self._typed.arguments)

    def _computed(self, place: int) -> Value | Exact:
        if place in self._values:
            return self._values[place]
        # In order, and not by recursion: a formula can be deeper than Python's stack.
        for needed in self._typed.formula.needed_by([place], self._values):
            if self._steps[needed].operands:
                before = current_builder().value_count
                self._values[needed] = self._compute(needed)
                self._count(needed, current_builder().value_count - before)
        return self._values[place]

    def _count(self, place: int, instructions: int) -> None:
        operation, _, works_in, _ = self._steps[place]
        is_division = works_in == INTEGERS and operation in ("floor_divide", "remainder")
        self._instructions += instructions + _DIVISION_INSTRUCTIONS * is_division
        if self._instructions > MAX_INSTRUCTIONS:
            raise LimitError(
                f"this formula takes over {MAX_INSTRUCTIONS} instructions for each element, which is the limit; "
                "split the function in two"
            )

    def _compute(self, place: int) -> Value | Exact:
        operation, operands, works_in, _ = self._steps[place]
        if operation == "wrap":
            return exact.wrapped(self._integer(operands[0]), named(str(works_in)))
        if operation == "cast":
            return self._cast(operands[0], named(str(works_in)))
        if operation == "uniform":
            return philox.uniform(*[self._integer(operand).words[0] for operand in operands])
        if operation in ("less", "less_equal") and (outcome := self._compared_draw(place)) is not None:
            return outcome
        if operation == "argmax_key":
            return exact.from_bits(argmax_key(self.real(operands[0], F32), self.bits(operands[1], U32)), U64)
        if works_in == TRUTHS:
            return _LOGIC[operation](*map(self._truth, operands))
        if works_in == INTEGERS:
            if operation == "where":
                return exact.select(self._truth(operands[0]), *map(self._integer, operands[1:]))
            result: Value | Exact = _EXACT[operation](*map(self._integer, operands))
            return result
        dtype = named(str(works_in))
        if operation == "where":
            return ir.select(self._truth(operands[0]), self.real(operands[1], dtype), self.real(operands[2], dtype))
        values = [self.real(operand, dtype) for operand in operands]
        if operation == "divide" and is_share_of_sum(self._typed.formula, *operands):
            term, total = values
            if self._is_coarse:
                return term * (1.0 / total)
            if is_fast(term):
                return corrected_quotient(term, total, 1.0 / total)
        if operation == "exp" and self._is_coarse_exponential(place, values[0]):
            root = quick_exp(values[0], 0.5)  # the whole power would flush subnormals, which bf16 has
            return root * root
        if operation == "divide" and self._is_only_rounded(place):
            return divide_before_rounding(*values)
        return PRIMITIVES[operation].build(*values)

    def _compared_draw(self, place: int) -> Value | None:
        """For a `uniform` that is only compared with one bound, as in dropout. Its words are compared instead.

        On an H200, dropout of bf16 then took 1.11 times a copy's time, not 1.15.
        """
        operation, operands, works_in, _ = self._steps[place]
        for drawn, other in operands, operands[::-1]:
            is_draw = self._steps[drawn].operation == "uniform" and self._users[drawn] == [place]
            if is_draw and works_in == F32.name and (bound := self.real(other, F32)).width == 1:
                word = philox.random_word(*[self._integer(each).words[0] for each in self._steps[drawn].operands])
                if drawn == operands[0]:
                    return philox.is_below(word, bound, or_equal=operation == "less_equal")
                return bound.equal(bound) & ~philox.is_below(word, bound, or_equal=operation == "less")
        return None

    def _cast(self, place: int, dtype: DType) -> Value | Exact:
        if dtype in (F32, F64):
            return self.real(place, dtype)
        bits = self.bits(place, dtype)
        if dtype is BOOL:
            return bits.differs(0)
        return conversion.to_float(bits, dtype) if dtype.is_float else exact.from_bits(bits, dtype)

    def _is_only_rounded(self, place: int) -> bool:
        """Whether a step just goes to outputs that round all tiny values to zero, perhaps by way of a zero point."""
        typed = self._typed
        outputs = [dtype for result, dtype in zip(typed.formula.results, typed.outputs) if result == place]
        if not all(dtype.is_integer or dtype is F16 or dtype.name.startswith(("f8", "f4")) for dtype in outputs):
            return False
        return all(self._steps[user].operation == "add" and self._is_last(user) for user in self._users[place])

    def _is_last(self, place: int) -> bool:
        typed = self._typed
        outputs = [dtype for result, dtype in zip(typed.formula.results, typed.outputs) if result == place]
        return all(dtype.is_integer for dtype in outputs) and not self._users[place]

    @cached_property
    def _is_coarse(self) -> bool:
        """Whether this is a softmax whose results are all rounded to 16 bits, beside which 2^-16 is a small error."""
        return all(dtype in (F16, BF16) for dtype in self._typed.outputs) and bool(softmaxes(self._typed.formula))

    def _is_coarse_exponential(self, place: int, exponent: Value) -> bool:
        """That of a difference too, as in a softmax whose statistic is given. Its rounding costs about as much.

        Without an instruction for it, only a softmax's own terms are, which cannot overflow.
        """
        if not is_fast(exponent):
            totals = softmaxes(self._typed.formula).values()
            return self._is_coarse and any(self._steps[total].operands == (place,) for total in totals)
        is_narrow = all(dtype in (F16, BF16) for dtype in self._typed.outputs)
        return self._is_coarse or (is_narrow and self._steps[self._steps[place].operands[0]].operation == "subtract")

    @cached_property
    def _users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self._steps]
        for user, step in enumerate(self._steps):
            for operand in step.operands:
                users[operand].append(user)
        return users

    def _argument(self, place: int) -> tuple[Value, DType | Scalar]:
        position = int(self._steps[place].attribute)
        return self._given[position], self._typed.arguments[position]

    def real(self, place: int, register: DType | None = None) -> Value:
        """A step as a float, by default of the widest type in the formula."""
        register, step = register or self._typed.register, self._steps[place]
        if register is F64 and not ir.traits().has_f64:
            raise DeviceError(f"{ir.traits().name} has no float64, which this call's arithmetic needs")
        if step.operation == "argument":
            given, dtype = self._argument(place)
            return given.to(register) if isinstance(dtype, Scalar) else conversion.to_float(given, dtype, register)
        if not step.operands:
            number = float.fromhex(step.attribute) if isinstance(step.attribute, str) else float(step.attribute)
            return ir.constant(conversion.nearest_f32(number) if register is F32 else number, register)
        value = self._computed(place)
        if isinstance(value, Exact):
            return exact.to_float(value, register)
        return ir.select(value, 1.0, 0.0, register) if value.dtype is BOOL else value.to(register)

    def _own_real(self, place: int) -> Value:
        """A step as a float that loses nothing of a float's value."""
        operation, operands, attribute, _ = self._steps[place]
        is_wide = attribute == F64.name if operands else operation == "argument" and self._is_f64(place)
        return self.real(place, F64 if is_wide else F32)

    def _is_f64(self, place: int) -> bool:
        given, dtype = self._argument(place)
        return F64 in (dtype, given.dtype)

    def _integer(self, place: int) -> Exact:
        step = self._steps[place]
        if step.operation == "argument":
            given, dtype = self._argument(place)
            return Exact((given,), *dtype.dtype.limits) if isinstance(dtype, Scalar) else exact.from_bits(given, dtype)
        if not step.operands:
            return exact.constant(int(step.attribute))
        value = self._computed(place)
        return value if isinstance(value, Exact) else Exact((value.to(U8),), 0, 1)

    def _truth(self, place: int) -> Value:
        value = self._computed(place) if self._steps[place].operands else None
        if isinstance(value, Value) and value.dtype is BOOL:
            return value
        if self._steps[place].operation == "argument" and self._argument(place)[1] is BOOL:
            return self._argument(place)[0].differs(0)
        if self._kind(place) != FLOATS:
            return ~exact.equal(self._integer(place), exact.constant(0))
        return self._own_real(place).differs(0.0)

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
        operation, operands, _, _ = self._steps[place]
        if (kept := self._kept_bits(place, dtype)) is not None:
            return kept
        if operation == "where":
            first, second = (self._kept_bits(choice, dtype) for choice in operands[1:])
            if first is not None and second is not None:
                return ir.select(self._truth(operands[0]), first, second)
        if dtype is BOOL:
            return self._truth(place).to(U8)
        if dtype.is_integer and self._kind(place) != FLOATS:
            return exact.to_bits(self._integer(place), dtype)
        value = self.real(place, F64) if dtype is F64 else self._own_real(place)
        return conversion.from_float(value, dtype, self._typed.saturate)
