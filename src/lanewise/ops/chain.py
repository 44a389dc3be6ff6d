"""A map as a chain: a first value, then stages that each make a new value from it and operands of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

from lanewise.core.checks import flag
from lanewise.core.dtypes import C128, F64, U64, DType
from lanewise.core.errors import DTypeError, LimitError, ShapeError
from lanewise.core.view import View
from lanewise.formula import promotion
from lanewise.formula.tracing import Formula, Traced, trace
from lanewise.formula.typed import ONLY_MOVED, compute
from lanewise.kernels.copy.problem import Problem
from lanewise.ops.job import Job, Scalar

# Each array has a pointer and strides among a launch's arguments, of which OpenCL promises only 1 KB.
MAX_OPERANDS = 256
_TIMES_ONLY_MOVED = "times can be moved and sorted, but not computed with or converted; this call has {}"


Term: TypeAlias = View | Scalar
Stage: TypeAlias = Callable[..., Traced]  # defined once, not for each call: formulas are cached by their stages


class Chain:
    """The first stage is given its operands, each later one the value so far and then its operands."""

    def __init__(self) -> None:
        self.stages: list[tuple[Stage, int]] = []
        self.terms: list[Term] = []

    def add(self, stage: Stage, *terms: Term) -> Chain:
        self.stages.append((stage, len(terms)))
        self.terms += terms
        return self

    @property
    def views(self) -> list[View]:
        return [term for term in self.terms if isinstance(term, View)]

    @property
    def formula(self) -> Formula:
        return _formula(tuple(self.stages))

    def problem(self, job: Job, output: View, default: DType, saturate: bool) -> Problem:
        job.maps.append((self.formula, self.terms))
        return map_problem(job, self.formula, self.terms, (output,), (default,), saturate)


@lru_cache(maxsize=1024)
def _formula(stages: tuple[tuple[Stage, int], ...]) -> Formula:
    def chained(*arguments: Traced) -> Traced:
        value: tuple[Traced, ...] = ()
        for stage, count in stages:
            value, arguments = (stage(*value, *arguments[:count]),), arguments[count:]
        return value[0]

    return trace(chained, sum(count for _, count in stages))


def identity(value: Traced) -> Traced:
    return value


def to_real(value: Traced) -> Traced:
    return value * 1.0


def real(term: Term) -> Term:
    """A number that is passed as a float even if it is whole."""
    return term._replace(dtype=F64) if isinstance(term, Scalar) else term


def check_operand_count(count: int) -> None:
    if count > MAX_OPERANDS:
        raise LimitError(f"a call has {count} operands and results; the limit is {MAX_OPERANDS}")


def map_problem(
    job: Job,
    formula: Formula,
    terms: Sequence[Term],
    outputs: Sequence[View],
    defaults: tuple[DType, ...],
    saturate: bool,
) -> Problem:
    """`terms` are the formula's arguments. The views among them have the outputs' shape."""
    check_operand_count(len(terms) + len(outputs))
    saturate = flag(saturate, "saturate")
    inputs = [term for term in terms if isinstance(term, View)]
    types = tuple(map(job.type_of, terms))
    stored = dict.fromkeys([view.dtype for view in (*inputs, *outputs)])
    if any(dtype is C128 or dtype.is_time for dtype in stored):
        is_move = len(inputs) == len(terms) and all(step.operation == "argument" for step in formula.steps)
        if not is_move or len(stored) > 1:
            raise DTypeError(ONLY_MOVED if C128 in stored else _TIMES_ONLY_MOVED.format(" and ".join(map(str, stored))))
        inputs, types = [in_words(view) for view in inputs], (U64,) * len(inputs)
        outputs = [in_words(view) for view in outputs]
    computation = compute(formula, types, tuple([view.dtype for view in outputs]), saturate, job.promotion, defaults)
    numbers = tuple([term.position for term in terms if isinstance(term, Scalar)])
    return Problem(computation, tuple(inputs), tuple(outputs), numbers)


def in_words(view: View) -> View:
    """Times as u64, and complex128 as pairs of u64 along a new last axis, since a kernel's elements have 64 bits."""
    if view.dtype.is_time:
        return view._replace(dtype=U64)
    return view.as_words() if view.dtype is C128 else view


def common_type(job: Job, terms: Iterable[Term], *others: promotion.ArgumentType) -> DType:
    """The promotion of these operands by the rules of the call's library."""
    types = frozenset([*map(job.type_of, terms), *others])
    if len(types) > 1 and len({promotion.stored_type(each) for each in types}) > 1:
        _check_real(types)
    return promotion.promote(types, job.promotion)


def default_types(job: Job, formula: Formula, terms: Sequence[Term]) -> tuple[DType, ...]:
    types = tuple(map(job.type_of, terms))
    if any(term.dtype is not terms[0].dtype for term in terms):
        _check_real(types)
    return promotion.default_types(formula, types, job.promotion)


def _check_real(types: Iterable[promotion.ArgumentType]) -> None:
    if any(promotion.stored_type(each).kind == "complex" for each in types):
        raise DTypeError(ONLY_MOVED)


def broadcast_shape(terms: dict[str, Term]) -> tuple[int, ...]:
    """The shape that NumPy would give a result of these named operands."""
    shapes = {name: term.shape for name, term in terms.items() if isinstance(term, View)}
    result = [1] * max(map(len, shapes.values()), default=0)
    for shape in shapes.values():
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent != 1 and extent != result[axis]:
                listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
                raise ShapeError(f"shapes do not broadcast: {listed}; from the last axis, extents must be equal or 1")
    return tuple(result)


def spread(term: Term, shape: tuple[int, ...], name: str) -> Term:
    """An operand that must broadcast to a shape that is already settled."""
    if isinstance(term, Scalar):
        return term
    if term.shape == shape:
        return term
    trailing = zip(reversed(term.shape), reversed(shape))
    if len(term.shape) > len(shape) or any(have != want and have != 1 for have, want in trailing):
        raise ShapeError(f"{name} has shape {term.shape}, which does not broadcast to the result's, {shape}")
    return term.spread(shape)
