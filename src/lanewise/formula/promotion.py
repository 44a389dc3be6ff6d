"""The types of a formula's values: NumPy's promotion, with f32 in place of f64 unless an array has 64 bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from lanewise.core.dtypes import BOOL, E8M0, F16, F32, F64, S8, S16, S32, S64, U8, U16, U32, U64, DType
from lanewise.formula.tracing import Formula
from lanewise.ir.conversion import FLOAT_FORMATS

COMPARISONS = ("less", "less_equal", "equal")
LOGICAL = ("and", "or", "xor", "not")
SHIFTS = ("shift_left", "shift_right")
# Of integers, these depend on low bits that a float would lose, so they are exact wherever they stand.
DIGITAL = ("floor_divide", "remainder", "and", "or", "xor", *SHIFTS)
# Of integers, these give an integer, exactly.
CLOSED = (*DIGITAL, "add", "subtract", "multiply", "negate", "absolute", "minimum", "maximum", "where")
ROUNDINGS = ("round", "floor", "ceil", "trunc")


class Scalar(NamedTuple):
    """The class of a Python number: f64 for a float, or the least of a few integer types that holds it."""

    dtype: DType


ArgumentType: TypeAlias = DType | Scalar

REAL = Scalar(F64)


def element_type(argument: ArgumentType) -> DType:
    return argument.dtype if isinstance(argument, Scalar) else argument.holds or argument


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one type is a value of another."""
    if wide is narrow or narrow is BOOL:
        return True
    if wide.is_integer and narrow.is_integer:
        return wide.limits[0] <= narrow.limits[0] and narrow.limits[1] <= wide.limits[1]
    if wide not in FLOAT_FORMATS:
        return False
    mantissa_bits, bias, largest = FLOAT_FORMATS[wide]
    if narrow.is_integer:
        return narrow.limits[1].bit_length() <= mantissa_bits + 1 and narrow.limits[1] < largest
    if narrow is E8M0:
        return bias >= 127
    return mantissa_bits >= FLOAT_FORMATS[narrow].mantissa_bits and bias >= FLOAT_FORMATS[narrow].bias


def _common(a: ArgumentType, b: ArgumentType, widest: DType) -> ArgumentType:
    if isinstance(a, Scalar):
        if isinstance(b, Scalar):
            return a if a.dtype.is_float else b
        a, b = b, a
    assert isinstance(a, DType)
    if isinstance(b, Scalar):
        if b.dtype.is_float:
            return a if a.is_float else widest
        return S64 if a is BOOL else a
    candidates = (a, b, U8, S8, U16, S16, U32, S32, U64, S64, F16, F32)
    return next((dtype for dtype in candidates if _holds(dtype, a) and _holds(dtype, b)), widest)


def widest_float(types: Sequence[ArgumentType]) -> DType:
    """f64 if an array has 64 bits, else f32."""
    return F64 if any(isinstance(dtype, DType) and dtype.bits == 64 for dtype in types) else F32


def _settled(dtype: ArgumentType, widest: DType) -> DType:
    if isinstance(dtype, DType):
        return dtype
    return widest if dtype.dtype.is_float else S64


def _packed(arguments: Sequence[ArgumentType]) -> list[ArgumentType]:
    return [dtype if isinstance(dtype, Scalar) else element_type(dtype) for dtype in arguments]


def _promoted(types: Sequence[ArgumentType], widest: DType) -> ArgumentType:
    common, *others = sorted(types, key=lambda dtype: isinstance(dtype, Scalar))
    for other in others:
        common = _common(common, other, widest)
    return common


def promote(arguments: Sequence[ArgumentType]) -> DType:
    """The default type of a result of these operands."""
    widest = widest_float(arguments)
    return _settled(_promoted(_packed(arguments), widest), widest)


def step_types(formula: Formula, arguments: Sequence[ArgumentType]) -> list[ArgumentType]:
    """The type that NumPy would give each step."""
    widest, packed = widest_float(arguments), _packed(arguments)
    types: list[ArgumentType] = []
    for operation, operands, attribute in formula.steps:
        given = [types[operand] for operand in operands]
        if operation == "argument":
            types.append(packed[int(attribute)])
        elif not operands:
            types.append(REAL if operation == "real" else Scalar(S64))
        elif operation in COMPARISONS or operation == "not":
            types.append(BOOL)
        elif operation in CLOSED or operation in ROUNDINGS:
            types.append(_promoted(given[1:] if operation == "where" else given, widest))
        else:
            types.append(_promoted([*given, REAL], widest))
    return types


def default_types(formula: Formula, arguments: Sequence[ArgumentType]) -> tuple[DType, ...]:
    types, widest = step_types(formula, arguments), widest_float(arguments)
    return tuple(_settled(types[result], widest) for result in formula.results)
