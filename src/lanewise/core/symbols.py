"""Sizes that write down what is done with them, so that a plan can be worked out again for others without its planner.

A symbol computes as the number that it holds, and adds a line of Python to its trace. A comparison gives a plain bool,
so the line that it adds is a *guard*. `ceil_divide(max(rows, 1), 8)` with 100 rows leaves

    if size0 < 1: return None
    value1 = -size0
    value2 = value1 // 8
    value3 = -value2

Whatever would use the number with no line to show for it, such as a hash, an index or a text, raises `Untraceable`. So
for any sizes that pass the guards, the traced code would have taken the same path, and the lines give its numbers.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn, cast


class Untraceable(Exception):
    """The code needs a size's very value."""


class Trace:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, object] = {}  # by the names that the lines give them
        self._known: dict[str, Any] = {}  # the outcome of each expression

    def text(self, value: object) -> str:
        """What stands for the value in a line."""
        if type(value) is Symbol:
            return value.name
        if type(value) is int:
            return f"({value})"
        name = f"constant{id(value)}"
        self.constants[name] = value
        return name

    def assign(self, expression: str) -> str:
        name = f"value{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def symbol(self, expression: str, value: float) -> Any:
        if expression not in self._known:
            self._known[expression] = Symbol(self, self.assign(expression), value)
        return self._known[expression]

    def guard(self, condition: str, outcome: bool) -> bool:
        if condition not in self._known:
            self._known[condition] = outcome
            self.lines.append(f"if {'not ' * outcome}{condition}: return None")
        return outcome


def _number(value: Any) -> Any:
    if type(value) is Symbol:
        return value.value
    if type(value) in (int, bool, float):
        return value
    raise Untraceable(f"a size meets a {type(value).__name__}")


def _arithmetic(sign: str, operation: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The method, and its reflection."""

    def apply(trace: Trace, left: Any, right: Any) -> Any:
        return trace.symbol(f"{trace.text(left)} {sign} {trace.text(right)}", operation(_number(left), _number(right)))

    return lambda self, other: apply(self.trace, self, other), lambda self, other: apply(self.trace, other, self)


def _comparison(sign: str, operation: Callable[[Any, Any], bool]) -> Callable[[Symbol, Any], Any]:
    def compare(self: Symbol, other: Any) -> Any:
        if other is None or isinstance(other, (str, tuple)):
            return NotImplemented
        return self.trace.guard(f"{self.name} {sign} {self.trace.text(other)}", operation(self.value, _number(other)))

    return compare


class Symbol:
    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __or__, __ror__ = _arithmetic("|", operator.or_)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __bool__(self) -> bool:
        return self.trace.guard(self.name, bool(self.value))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __neg__(self) -> Any:
        return self.trace.symbol(f"-{self.name}", -self.value)

    def __abs__(self) -> Any:
        return self.trace.symbol(f"abs({self.name})", abs(self.value))

    def bit_length(self) -> Any:
        return self.trace.symbol(f"{self.name}.bit_length()", self.value.bit_length())

    def bit_count(self) -> Any:
        return self.trace.symbol(f"{self.name}.bit_count()", self.value.bit_count())

    def _escape(self, *_: object) -> NoReturn:
        raise Untraceable("a size is hashed, printed or used as an index")

    __hash__ = __index__ = __repr__ = __format__ = _escape


def pinned(size: int) -> int:
    """The very value of a size that seldom changes. A trace then holds for that value alone."""
    if not isinstance(size, Symbol):
        return size
    size.trace.guard(f"{size.name} == {size.value}", True)
    return size.value


def gcd(*values: int) -> int:
    """`math.gcd`, which also takes symbols."""
    try:
        return math.gcd(*values)
    except Untraceable:
        trace = next(value.trace for value in cast(Any, values) if isinstance(value, Symbol))
        expression = f"{trace.text(math.gcd)}({', '.join(map(trace.text, values))})"
        return cast(int, trace.symbol(expression, math.gcd(*map(_number, values))))
