"""binary, where, eltwise and eltwise_backward, and the functions of `fuse`."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from lanewise.core.dtypes import DType
from lanewise.core.errors import ArgumentError
from lanewise.core.layout import Layout
from lanewise.core.view import View
from lanewise.formula import functions
from lanewise.formula.promotion import REAL
from lanewise.formula.tracing import Formula, Traced, trace
from lanewise.kernels.copy.planner import plan_map
from lanewise.ops.chain import (
    Chain,
    Stage,
    Term,
    broadcast_shape,
    check_operand_count,
    common_type,
    default_types,
    map_problem,
    real,
    spread,
)
from lanewise.ops.job import Job, Operand, Planner, array, array_or_number, named_outs, several
from lanewise.ops.post import add_post, binary_stage


class _Ending(NamedTuple):
    """The keywords that say what becomes of an operation's value."""

    layout: object
    dtype: object
    saturate: bool
    post: Operand
    out: Operand


def binary(
    job: Job,
    op: str,
    layout: object,
    dtype: object,
    saturate: bool,
    a: Operand,
    b: Operand,
    scales: Operand,
    post: Operand,
    out: Operand,
) -> Planner:
    stage = binary_stage(op)
    terms = {"a": array_or_number(a, "a"), "b": array_or_number(b, "b")}
    (default_type,) = default_types(job, _bare_formula(stage), [a, b])
    return _plan_pair(job, stage, terms, scales, default_type, _Ending(layout, dtype, saturate, post, out))


def where(
    job: Job,
    layout: object,
    dtype: object,
    saturate: bool,
    a: Operand,
    b: Operand,
    cond: Operand,
    scales: Operand,
    post: Operand,
    out: Operand,
) -> Planner:
    terms = {"a": array_or_number(a, "a"), "b": array_or_number(b, "b"), "cond": array_or_number(cond, "cond")}
    return _plan_pair(
        job, _select, terms, scales, common_type(job, [a, b]), _Ending(layout, dtype, saturate, post, out)
    )


def eltwise(
    job: Job,
    forward: Stage,
    layout: object,
    dtype: object,
    saturate: bool,
    x: Operand,
    parameters: Operand,
    post: Operand,
    out: Operand,
) -> Planner:
    x = array(x, "x")
    chain = Chain().add(forward, x, *parameters)
    return _plan_chain(
        job, chain, [x], x.shape, _float_if_needed(job, chain, [x]), _Ending(layout, dtype, saturate, post, out)
    )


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
) -> Planner:
    name, data = ("src", src) if dst is None else ("dst", dst)
    terms = {"grad": array_or_number(grad, "grad"), name: array_or_number(data, name)}
    shape, given = broadcast_shape(terms), list(terms.values())
    chain = Chain().add(derivative, *[spread(terms[name], shape, name) for name in terms], *parameters)
    return _plan_chain(
        job, chain, given, shape, _float_if_needed(job, chain, given), _Ending(layout, dtype, saturate, None, out)
    )


def fused(
    job: Job, formula: Formula, layout: object, dtype: object, saturate: bool, args: Operand, out: Operand
) -> Planner:
    terms, shape = fused_terms(args)
    count, views = len(formula.results), [term for term in terms if isinstance(term, View)]
    default_layout, defaults = first_layout(job, args, shape), default_types(job, formula, args)
    outputs = [
        job.result(
            given, shape, default, dtype=asked, layout=tag, default_layout=default_layout, in_place=views, name=name
        )
        for (name, given), default, asked, tag in zip(
            named_outs(out, count, formula.returns_tuple),
            defaults,
            for_each(dtype, count, "dtype"),
            for_each(layout, count, "layout"),
        )
    ]
    if formula.returns_tuple:
        job.assemble = tuple
    problem = map_problem(job, formula, terms, outputs, defaults, saturate)
    return lambda traits: plan_map(problem, traits)


def fused_terms(args: Operand) -> tuple[list[Term], tuple[int, ...]]:
    """A fused function's arguments, broadcast, and their shape."""
    check_operand_count(len(args) + 1)
    named = {f"argument {index}": array_or_number(term, f"argument {index}") for index, term in enumerate(args)}
    shape = broadcast_shape(named)
    return [spread(term, shape, name) for name, term in named.items()], shape


def for_each(option: object, count: int, name: str) -> tuple[object, ...]:
    """An option that is given once for all results, or as a tuple with an entry for each."""
    if type(option) is not tuple:
        return (option,) * count
    if len(option) != count:
        raise ArgumentError(f"{name} has {len(option)} entries, but the function returns {count}")
    return option


def first_layout(job: Job, terms: Iterable[Term], shape: tuple[int, ...]) -> Layout | None:
    """That of the first full-size operand. One that repeats its elements is not full-size, whatever its shape."""
    for term in terms:
        if isinstance(term, View) and term.shape == shape:  # noqa: SIM102
            if all(digits[0][1] != 0 or extent == 1 for digits, extent in zip(term.digits, shape)):
                return job.layout_of(term)
    return None


def _select(a: Traced, b: Traced, condition: Traced) -> Traced:
    return functions.where(condition, a, b)


def _float_if_needed(job: Job, chain: Chain, data: list[Term]) -> DType:
    """The data's own type, unless the function takes integers to fractions."""
    own = data[0].dtype if len(data) == 1 else common_type(job, data)
    is_fractional = not own.is_float and default_types(job, chain.formula, chain.terms)[0].is_float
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


def _plan_pair(
    job: Job, stage: Stage, terms: dict[str, Term], scales: Operand, default_type: DType, ending: _Ending
) -> Planner:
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
    return _plan_chain(job, chain, given, shape, default_type, ending)


def _plan_chain(
    job: Job, chain: Chain, operands: list[Term], shape: tuple[int, ...], default_type: DType, ending: _Ending
) -> Planner:
    layout, dtype, saturate, post, out = ending
    add_post(job, chain, post, shape, out)
    default_layout = first_layout(job, operands, shape) if out is None and layout is None else None
    result = job.result(
        out, shape, default_type, dtype=dtype, layout=layout, default_layout=default_layout, in_place=chain.views
    )
    problem = chain.problem(job, result, default_type, saturate)
    return lambda traits: plan_map(problem, traits)
