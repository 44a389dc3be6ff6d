"""Values: the instructions of a kernel, with Python's operators."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from lanewise.core.dtypes import BOOL, F32, F64, SIGNED, UNSIGNED, VOID, DType
from lanewise.ir.program import Scope, current_builder

REGISTER_TYPES = (BOOL, F32, F64, *SIGNED.values(), *UNSIGNED.values())

Operand: TypeAlias = "Value | int | float"


class Value:
    """One instruction and its result: `width` elements of `dtype` in every thread. A statement's type is VOID.

    Operands of an elementwise operation have one type and width; Python numbers and values of width 1 are repeated to
    fit. Integers wrap. `//` and `%` truncate, as in C. `/` is IEEE's, and nothing is ever contracted or reassociated.
    `>>` is arithmetic on signed types, and a shift count must be less than the type's bits. `&`, `|`, `^` and `~`
    take bool too. Comparisons give bool; `equal` and `differs` stand for `==` and `!=`, so that values can be hashed.
    """

    __slots__ = ("attribute", "dtype", "number", "operands", "operation", "scope", "width")

    def __init__(
        self, operation: str, dtype: DType, width: int, operands: tuple[Value, ...], attribute: Any, scope: Scope
    ) -> None:
        builder = current_builder()
        builder.value_count += 1
        self.number = builder.value_count
        self.operation, self.dtype, self.width = operation, dtype, width
        self.operands, self.attribute, self.scope = operands, attribute, scope
        scope.instructions.append(self)

    def __repr__(self) -> str:
        return f"%{self.number}:{self.dtype}x{self.width}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value has no truth in Python: use `select` or `when`")

    @property
    def is_true(self) -> bool:
        """Whether this is a condition that is known to hold."""
        return self.operation == "constant" and self.dtype is BOOL and bool(self.attribute)

    def __add__(self, other: Operand) -> Value:
        if self.dtype.is_integer and _is_number(other, 0):
            return self
        return elementwise("add", self, other)

    __radd__ = __add__

    def __sub__(self, other: Operand) -> Value:
        return self if _is_number(other, 0) else elementwise("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return elementwise("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self if _is_number(other, 1) else elementwise("multiply", self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Value:
        assert self.dtype.is_float
        return elementwise("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        assert self.dtype.is_float
        return elementwise("divide", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        assert self.dtype.is_integer
        return self if _is_number(other, 1) else elementwise("divide", self, other)

    def __mod__(self, other: Operand) -> Value:
        assert self.dtype.is_integer
        return elementwise("remainder", self, other)

    def __neg__(self) -> Value:
        return elementwise("negate", self)

    def __abs__(self) -> Value:
        return elementwise("absolute", self)

    def __and__(self, other: Operand) -> Value:
        if isinstance(other, Value) and other.width == self.width and (self.is_true or other.is_true):
            return other if self.is_true else self
        return elementwise("and", self, other)

    __rand__ = __and__

    def __or__(self, other: Operand) -> Value:
        return elementwise("or", self, other)

    __ror__ = __or__

    def __xor__(self, other: Operand) -> Value:
        return elementwise("xor", self, other)

    __rxor__ = __xor__

    def __invert__(self) -> Value:
        return elementwise("not", self)

    def __lshift__(self, other: Operand) -> Value:
        return self if _is_number(other, 0) else elementwise("shift_left", self, other)

    def __rlshift__(self, other: Operand) -> Value:
        return elementwise("shift_left", other, self)

    def __rshift__(self, other: Operand) -> Value:
        return self if _is_number(other, 0) else elementwise("shift_right", self, other)

    def __rrshift__(self, other: Operand) -> Value:
        return elementwise("shift_right", other, self)

    def __lt__(self, other: Operand) -> Value:
        return elementwise("less", self, other, dtype=BOOL)

    def __le__(self, other: Operand) -> Value:
        return elementwise("less_equal", self, other, dtype=BOOL)

    def __gt__(self, other: Operand) -> Value:
        return elementwise("less", other, self, dtype=BOOL)

    def __ge__(self, other: Operand) -> Value:
        return elementwise("less_equal", other, self, dtype=BOOL)

    def equal(self, other: Operand) -> Value:
        return elementwise("equal", self, other, dtype=BOOL)

    def differs(self, other: Operand) -> Value:
        """True where either side is NaN, as `!=` is."""
        return ~self.equal(other)

    def __getitem__(self, index: int | slice) -> Value:
        """An element or a slice of the vector, chosen at compile time."""
        chosen = range(self.width)[index]
        return permute([self], [chosen] if isinstance(chosen, int) else chosen)

    def elements(self) -> list[Value]:
        return [self[index] for index in range(self.width)]

    def to(self, dtype: DType) -> Value:
        """Convert as C does. Integers wrap, floats round to nearest even, and bool is 0 or 1 (not a destination).

        A float becomes an integer by truncation; out of range, or from NaN, the result is any value.
        """
        assert dtype in REGISTER_TYPES and dtype is not BOOL
        return self if dtype is self.dtype else emit("convert", dtype, self.width, (self,))

    def bits_as(self, dtype: DType) -> Value:
        """The same bytes as another type, little-endian; the width changes to keep their number."""
        if dtype is self.dtype:
            return self
        if self.operation == "bitcast":
            return self.operands[0].bits_as(dtype)
        width, left_over = divmod(self.width * self.dtype.bits, dtype.bits)
        assert not left_over and dtype in REGISTER_TYPES and BOOL not in (dtype, self.dtype)
        return emit("bitcast", dtype, width, (self,))


def _is_number(operand: Operand, number: int) -> bool:
    return isinstance(operand, int) and operand == number


def emit(
    operation: str, dtype: DType, width: int, operands: tuple[Value, ...] = (), attribute: Hashable = None
) -> Value:
    """A pure instruction, shared with an equal one if that is in scope."""
    scopes = current_builder().scopes
    # -0.0 equals 0.0 in Python, and NaN nothing, so floats are compared by their bits.
    key = (operation, dtype, width, operands, struct.pack("d", attribute) if type(attribute) is float else attribute)
    for scope in reversed(scopes):
        if key in scope.shared:
            return scope.shared[key]
    value = scopes[-1].shared[key] = effect(operation, dtype, width, operands, attribute)
    return value


def effect(
    operation: str, dtype: DType = VOID, width: int = 1, operands: tuple[Value, ...] = (), attribute: Any = None
) -> Value:
    """An instruction that reads or changes state, and so runs exactly where it is written."""
    for operand in operands:
        assert operand.scope.is_open, f"{operation} uses {operand} after its scope has ended: use a Variable"
    return Value(operation, dtype, width, operands, attribute, current_builder().scopes[-1])


def constant(number: int | float, dtype: DType, width: int = 1) -> Value:
    """The number in every element. Its attribute is a float, or an int wrapped into the type's range."""
    assert dtype in REGISTER_TYPES
    if dtype.is_float:
        return emit("constant", dtype, width, (), float(number))
    assert isinstance(number, int)
    low, high = dtype.limits
    return emit("constant", dtype, width, (), (number - low) % (high - low + 1) + low)


def vector(numbers: Sequence[int | float], dtype: DType) -> Value:
    """A vector of different constants."""
    return join([constant(number, dtype) for number in numbers])


def permute(sources: Sequence[Value], indices: Sequence[int]) -> Value:
    """Pick elements from one vector, or from two of one type and width laid end to end."""
    first = sources[0]
    assert len(sources) <= 2 and (sources[-1].dtype, sources[-1].width) == (first.dtype, first.width)
    assert min(indices) >= 0 and max(indices) < first.width * len(sources)
    if list(indices) == list(range(first.width)):
        return first
    if len(sources) == 1 and first.operation == "constant":
        return constant(first.attribute, first.dtype, len(indices))
    if len(sources) == len(indices) == 1 and first.operation == "join" and len(first.operands) == first.width:
        return first.operands[indices[0]]
    return emit("permute", first.dtype, len(indices), tuple(sources), tuple(indices))


def join(parts: Sequence[Value]) -> Value:
    """Vectors of one type and any widths, end to end."""
    assert all(part.dtype is parts[0].dtype for part in parts)
    if len(parts) == 1:
        return parts[0]
    return emit("join", parts[0].dtype, sum(part.width for part in parts), tuple(parts))


def fit(operand: Operand, dtype: DType, width: int = 1) -> Value:
    """The operand as a value of this type and width, repeated if it is a number or has width 1."""
    if not isinstance(operand, Value):
        return constant(operand, dtype, width)
    assert operand.dtype is dtype and operand.width in (1, width), f"{operand} is no {dtype}x{width}"
    return operand if operand.width == width else permute([operand], [0] * width)


def elementwise(operation: str, *operands: Operand, dtype: DType | None = None, attribute: Hashable = None) -> Value:
    """An operation on operands of one type, which is the result's too unless `dtype` is given."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    common, width = values[0].dtype, max(value.width for value in values)
    assert common in REGISTER_TYPES
    fitted = tuple([fit(operand, common, width) for operand in operands])
    return emit(operation, dtype or common, width, fitted, attribute)
