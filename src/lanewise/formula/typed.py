"""A formula with its types, which is what a kernel is given."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from lanewise.core.dtypes import F8_E4M3, F8_E5M2, S32, U4, DType
from lanewise.core.errors import DTypeError
from lanewise.formula.evaluation import Evaluation, exact_steps
from lanewise.formula.primitives import PRIMITIVES
from lanewise.formula.promotion import REAL, ArgumentType, Scalar, element_type, widest_float
from lanewise.formula.tracing import Formula, trace
from lanewise.ir import Value

IDENTITY = trace(lambda x: x, 1)
ZERO = trace(lambda: 0, 0)
ONLY_MOVED = "complex arrays can be moved, but not converted or computed with; pass their real parts"
_CONVERSION_COST = 2


class TypedFormula:
    """A `Computation`. Its inputs are the formula's array arguments and its numbers the others, both in order."""

    def __init__(
        self, formula: Formula, arguments: tuple[ArgumentType, ...], outputs: tuple[DType, ...], saturate: bool
    ) -> None:
        register = widest_float((*arguments, *outputs))
        self.formula, self.outputs, self.register = formula, outputs, register
        self.saturate = saturate or not {F8_E4M3, F8_E5M2} & set(outputs)
        self.exact = exact_steps(formula, arguments)
        # An integer that only ever meets floats is passed as one, so that 2 and 2.5 share a kernel.
        counted = {formula.steps[step].attribute for step in self.exact if formula.steps[step].operation == "argument"}
        self.arguments = tuple(
            REAL if isinstance(dtype, Scalar) and position not in counted else dtype
            for position, dtype in enumerate(arguments)
        )
        self.input_positions = [position for position, dtype in enumerate(arguments) if isinstance(dtype, DType)]
        self.number_positions = [position for position, dtype in enumerate(arguments) if isinstance(dtype, Scalar)]
        self.number_types = tuple(
            register if dtype == REAL else S32 if dtype.dtype.bits < 32 else dtype.dtype
            for dtype in self.arguments
            if isinstance(dtype, Scalar)
        )
        self.cost = 0 if _is_move(formula, arguments, outputs) else self._count_instructions()
        self._text = f"{formula!r} of {self.arguments} in {register} to {outputs}, saturate={self.saturate}"

    def _count_instructions(self) -> int:
        operations = [step.operation for step in self.formula.steps if step.operands]
        arithmetic = sum(PRIMITIVES[name].cost if name in PRIMITIVES else 1 for name in operations)
        return arithmetic + _CONVERSION_COST * (len(self.input_positions) + len(self.outputs))

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TypedFormula) and self._text == other._text

    def apply(self, inputs: Sequence[Value], numbers: Sequence[Value]) -> list[Value]:
        evaluation = Evaluation(self, dict(zip(self.input_positions + self.number_positions, [*inputs, *numbers])))
        return [evaluation.bits(result, dtype) for result, dtype in zip(self.formula.results, self.outputs)]


def _is_move(formula: Formula, arguments: Sequence[ArgumentType], outputs: Sequence[DType]) -> bool:
    steps = [formula.steps[result] for result in formula.results]
    return all(
        step.operation == "argument" and arguments[int(step.attribute)] is dtype for step, dtype in zip(steps, outputs)
    )


def _plain_bits(dtype: DType) -> DType:
    return U4 if dtype.bits == 4 else dtype.raw


@lru_cache(maxsize=4096)
def typed_formula(
    formula: Formula, arguments: tuple[ArgumentType, ...], outputs: tuple[DType, ...], saturate: bool = True
) -> TypedFormula:
    """The formula for arguments and outputs of these types."""
    assert len(arguments) == formula.argument_count and len(outputs) == len(formula.results)
    if any(element_type(dtype).kind == "complex" for dtype in (*arguments, *outputs)):
        raise DTypeError(ONLY_MOVED)
    return TypedFormula(formula, arguments, outputs, saturate)


@lru_cache(maxsize=4096)
def compute(
    formula: Formula, arguments: tuple[ArgumentType, ...], outputs: tuple[DType, ...], saturate: bool = True
) -> TypedFormula:
    """As `typed_formula`, but pure moves of one width are all the same computation."""
    if _is_move(formula, arguments, outputs):
        arguments = tuple(dtype if isinstance(dtype, Scalar) else _plain_bits(dtype) for dtype in arguments)
        outputs = tuple(_plain_bits(dtype) for dtype in outputs)
    return typed_formula(formula, arguments, outputs, saturate)


def move(source: DType, destination: DType, saturate: bool = True) -> TypedFormula:
    """A copy, which converts if the types differ."""
    return compute(IDENTITY, (source,), (destination,), saturate)
