"""binary, where, eltwise and eltwise_backward, and the functions of `fuse`."""

from __future__ import annotations

from functools import cache
from typing import Any

from lanewise.core.dtypes import DType
from lanewise.formula import functions
from lanewise.formula.promotion import REAL
from lanewise.formula.shapes import Broadcast, resolve
from lanewise.formula.tracing import Formula, Traced, trace
from lanewise.ops.chain import Chain, Stage, broadcast_shape, common_type, default_types, real, spread
from lanewise.ops.job import Job, Operand, array, array_or_number, several, states
from lanewise.ops.post import add_post, binary_stage
from lanewise.ops.results import Ending, Formats, finish
from lanewise.problem import Problem, Term
from lanewise.problem.checks import check_operand_count
from lanewise.problem.maps import typed


@states
def binary(
    job: Job,
    op: str,
    layout: object,
    dtype: object,
    saturate: bool,
    formats: Formats,
    a: Operand,
    b: Operand,
    scales: Operand,
    post: Operand,
    out: Operand,
) -> Problem:
    stage, terms = binary_stage(op), {"a": array_or_number(a, "a"), "b": array_or_number(b, "b")}
    (default,) = default_types(job, _bare_formula(stage), [a, b])
    return _of_pair(job, stage, terms, scales, post, default, Ending(layout, dtype, saturate, formats, out))


@states
def where(
    job: Job,
    layout: object,
    dtype: object,
    saturate: bool,
    formats: Formats,
    a: Operand,
    b: Operand,
    cond: Operand,
    scales: Operand,
    post: Operand,
    out: Operand,
) -> Problem:
    terms = {"a": array_or_number(a, "a"), "b": array_or_number(b, "b"), "cond": array_or_number(cond, "cond")}
    ending = Ending(layout, dtype, saturate, formats, out)
    return _of_pair(job, _select, terms, scales, post, common_type(job, [a, b]), ending)


@states
def eltwise(
    job: Job,
    forward: Stage,
    layout: object,
    dtype: object,
    saturate: bool,
    formats: Formats,
    x: Operand,
    parameters: Operand,
    post: Operand,
    out: Operand,
) -> Problem:
    x = array(x, "x")
    chain = Chain().add(forward, x, *parameters)
    default = _float_if_needed(job, chain, [x])
    add_post(chain, post, x.shape, out)
    return finish(
        job, x.shape, chain.formula, chain.inputs, [default], Ending(layout, dtype, saturate, formats, out), [x]
    )


@states
def eltwise_backward(
    job: Job,
    derivative: Stage,
    layout: object,
    dtype: object,
    saturate: bool,
    grad: Operand,
    src: Operand,
    dst: Operand,
    parameters: Operand,
    out: Operand,
) -> Problem:
    name, data = ("src", src) if dst is None else ("dst", dst)
    terms = {"grad": array_or_number(grad, "grad"), name: array_or_number(data, name)}
    shape, given = broadcast_shape(terms), list(terms.values())
    chain = Chain().add(derivative, *[spread(terms[name], shape, name) for name in terms], *parameters)
    defaults, ending = [_float_if_needed(job, chain, given)], Ending(layout, dtype, saturate, None, out)
    return finish(job, shape, chain.formula, chain.inputs, defaults, ending, given)


@states
def fused(
    job: Job,
    formula: Formula,
    layout: object,
    dtype: object,
    saturate: bool,
    formats: Formats,
    args: Operand,
    out: Operand,
) -> Problem:
    return _fused(job, formula, args, Ending(layout, dtype, saturate, formats, out))


@states
def fused_with_scale(
    job: Job,
    formula: Formula,
    options: tuple[Any, Any, bool, Formats],
    args: Operand,
    tensor_scale: Operand,
    out: Operand,
) -> Problem:
    """An operation of its own, so that other calls have no further operand to read."""
    return _fused(job, formula, args, Ending(*options, out, tensor_scale))


def _fused(job: Job, formula: Formula, args: Operand, ending: Ending) -> Problem:
    check_operand_count(len(args) + 1)
    named = {f"argument {index}": array_or_number(term, f"argument {index}") for index, term in enumerate(args)}
    shape = broadcast_shape(named)
    inputs, defaults = [spread(term, shape, name) for name, term in named.items()], default_types(job, formula, args)
    reduced: tuple[tuple[int, ...], ...] = ()
    if not formula.is_elementwise:
        formula, reduced = resolve(formula, Broadcast.of(shape, [getattr(term, "shape", ()) for term in args]))
    problem = finish(job, shape, formula, inputs, defaults, ending, args, reduced)
    if all(default.kind != "complex" for default in defaults):
        typed(problem)  # a user's formula may not suit these types, and must fail even where nothing is planned
    return problem


def _select(a: Traced, b: Traced, condition: Traced) -> Traced:
    return functions.where(condition, a, b)


def _float_if_needed(job: Job, chain: Chain, data: list[Term]) -> DType:
    """The data's own type, unless the function takes integers to fractions."""
    own = data[0].dtype if len(data) == 1 else common_type(job, data)
    is_fractional = not own.is_float and default_types(job, chain.formula, chain.inputs)[0].is_float
    return common_type(job, data, REAL) if is_fractional else own


@cache
def _bare_formula(stage: Stage) -> Formula:
    return trace(stage, 2)


@cache
def _with_scales(stage: Stage, scaled: tuple[tuple[int, bool], ...]) -> Stage:
    """A stage that takes, ahead of its operands, a scale for some: (which, whether both are integers)."""

    def scaled_stage(*arguments: Traced) -> Traced:
        operands = list(arguments[len(scaled) :])
        for (position, is_whole), scale in zip(scaled, arguments):
            operands[position] = operands[position] * (scale * 1.0 if is_whole else scale)
        return stage(*operands)

    return scaled_stage if scaled else stage


def _of_pair(
    job: Job, stage: Stage, terms: dict[str, Term], scales: Operand, post: Operand, default: DType, ending: Ending
) -> Problem:
    """A stage whose first two operands may be scaled."""
    shape, given = broadcast_shape(terms), list(terms.values())
    factors = {
        position: real(spread(array_or_number(scale, f"scales[{position}]"), shape, f"scales[{position}]"))
        for position, scale in enumerate(several(scales, 2, "scales"))
        if scale is not None
    }
    scaled = tuple([(at, not (factor.dtype.is_float or given[at].dtype.is_float)) for at, factor in factors.items()])
    operands = [spread(term, shape, name) for name, term in terms.items()]
    chain = Chain().add(_with_scales(stage, scaled), *factors.values(), *operands)
    add_post(chain, post, shape, ending.out)
    return finish(job, shape, chain.formula, chain.inputs, [default], ending, given)
