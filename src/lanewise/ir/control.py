"""Branches, loops, and the variables that carry values out of them. Conditions have width 1; threads may diverge."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from lanewise.core.dtypes import BOOL, U32, DType
from lanewise.ir.program import Scope, current_builder
from lanewise.ir.value import Operand, Value, effect, fit

NESTING = ("when", "repeat")  # statements whose attribute is the list of instructions inside them


class Variable:
    """A register that can be assigned again. Its instruction holds the first value, and `read` and `assign` name it."""

    def __init__(self, first: Value) -> None:
        self._cell = effect("variable", first.dtype, first.width, (first,))

    def get(self) -> Value:
        return effect("read", self._cell.dtype, self._cell.width, (self._cell,))

    def set(self, value: Operand) -> None:
        effect("assign", operands=(self._cell, fit(value, self._cell.dtype, self._cell.width)))


@contextmanager
def _nested(operation: str, *operands: Value) -> Iterator[None]:
    scopes, scope = current_builder().scopes, Scope()
    effect(operation, operands=operands, attribute=scope.instructions)
    scopes.append(scope)
    yield
    scopes.pop().is_open = False


def when(condition: Value | None) -> AbstractContextManager[None]:
    """Run the body in the threads where the condition holds; None always holds."""
    return nullcontext() if condition is None else _nested("when", fit(condition, BOOL))


def repeat() -> AbstractContextManager[None]:
    """Run the body again and again, until `leave_if`."""
    return _nested("repeat")


def leave_if(condition: Value) -> None:
    """Leave the innermost loop."""
    effect("leave_if", operands=(fit(condition, BOOL),))


@contextmanager
def count(start: Operand, stop: Operand, step: Operand = 1, dtype: DType = U32) -> Iterator[Value]:
    """A loop over `range(start, stop, step)`, upwards, in the type of the first bound that is a value, else `dtype`."""
    dtype = next((bound.dtype for bound in (start, stop, step) if isinstance(bound, Value)), dtype)
    counter = Variable(fit(start, dtype))
    with repeat():
        index = counter.get()
        leave_if(index >= stop)
        yield index
        counter.set(index + step)


def walk(instructions: Iterable[Value]) -> Iterator[Value]:
    """Each instruction, and after it those inside it."""
    for value in instructions:
        yield value
        if value.operation in NESTING:
            yield from walk(value.attribute)
