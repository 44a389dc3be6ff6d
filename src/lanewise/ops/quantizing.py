"""quantize, and the functions of `fuse` that quantise or take row statistics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from lanewise.core.checks import flag
from lanewise.core.dtypes import F32, U8, DType
from lanewise.core.errors import ArgumentError, ArrayError, DTypeError, ShapeError
from lanewise.core.layout import plain_layout
from lanewise.core.traits import Traits
from lanewise.core.view import View, strided
from lanewise.formula.tracing import Formula
from lanewise.formula.typed import IDENTITY, typed_formula
from lanewise.ir import Schedule
from lanewise.kernels.copy.planner import plan_map
from lanewise.kernels.copy.problem import Problem
from lanewise.kernels.rows.problem import WHOLE, GroupProblem, Output, Statistic, Table
from lanewise.kernels.rows.recipes import EmptyScale
from lanewise.ops.arithmetic import first_layout, for_each, fused_terms
from lanewise.ops.chain import Term, default_types
from lanewise.ops.formats import Format, Quantized, merged
from lanewise.ops.job import Job, Operand, Planner, array, is_quantized, kind_of, named_outs
from lanewise.ops.scales import ScaleArray

ALWAYS_SATURATES = "quantised elements always saturate; for a cast that does not, use lw.reorder"


class _Result(NamedTuple):
    output: Output
    scale_views: tuple[View, ...] = ()
    assemble: Callable[[Sequence[Any]], Any] = itemgetter(0)  # from the output's arrays to what the caller gets


def quantize(job: Job, formats: Format | tuple[Format, ...], x: Operand, out: Operand) -> Planner:
    x = array(x, "x")
    copies = formats if isinstance(formats, tuple) else (formats,)
    results = [
        _quantized_result(job, 0, format, x.shape, given, name)
        for format, (name, given) in zip(copies, named_outs(out, len(copies), isinstance(formats, tuple)))
    ]
    return _planner(job, IDENTITY, [x], results, True, isinstance(formats, tuple))


def fused(
    job: Job,
    formula: Formula,
    layout: object,
    dtype: object,
    saturate: bool,
    formats: Format | tuple[Format | None, ...] | None,
    args: Operand,
    out: Operand,
) -> Planner:
    """A function with one result gives a copy of it for each of a tuple of formats."""
    terms, shape = fused_terms(args)
    returns_tuple = formula.returns_tuple or isinstance(formats, tuple)
    copies = len(formats) if isinstance(formats, tuple) and not formula.returns_tuple else 1
    count, views = len(formula.results) * copies, [term for term in terms if isinstance(term, View)]
    if formats is not None and not views:
        raise ArrayError("a fused function that quantises needs an array among its arguments")
    if not flag(saturate, "saturate") and None not in for_each(formats, count, "quantize"):
        raise ArgumentError(ALWAYS_SATURATES)
    results = []
    for step, default, (name, given), format, asked, tag in zip(
        [*range(len(formula.results))] * copies,
        default_types(job, formula, args) * copies,
        named_outs(out, count, returns_tuple),
        for_each(formats, count, "quantize"),
        for_each(dtype, count, "dtype"),
        for_each(layout, count, "layout"),
    ):
        if not isinstance(format, Format):
            usual = first_layout(job, args, shape)
            view = job.result(
                given, shape, default, dtype=asked, layout=tag, default_layout=usual, in_place=views, name=name
            )
            results.append(_Result(Output(step, view)))
        elif _is_misplaced(asked, dtype, formats) or _is_misplaced(tag, layout, formats):
            raise ArgumentError(
                "a quantised result takes its type and layout from its format, not from dtype or layout"
            )
        else:
            results.append(_quantized_result(job, step, format, shape, given, name))
    return _planner(job, formula, terms, results, bool(saturate), returns_tuple)


def _is_misplaced(entry: object, option: object, formats: object) -> bool:
    """Whether an option reaches a quantised result. One that is given once is for the plain results, if any."""
    return entry is not None and (type(option) is tuple or not (isinstance(formats, tuple) and None in formats))


def quantized_parts(operand: Operand, name: str, new: Format | None = None) -> tuple[View, View, Operand, Format]:
    """They must suit the operand's own format, or the new one that it is about to be written in."""
    if not is_quantized(operand):
        raise ArrayError(f"{name} must be an lw.Quantized, not {kind_of(operand)}")
    data, scales, tensor_scale, held = operand
    format = new or held
    if (tensor_scale is not None) != format._recipe.has_tensor_scale:
        raise ArgumentError(f"{name} {'needs a' if tensor_scale is None else 'can have no'} tensor_scale in {format}")
    if isinstance(tensor_scale, View) and (tensor_scale.size != 1 or tensor_scale.dtype is not F32):
        raise ArgumentError(f"{name}.tensor_scale must be one f32, not {tensor_scale.size} of {tensor_scale.dtype}")
    return array(data, f"{name}.data"), array(scales, f"{name}.scales"), tensor_scale, held


def as_elements(data: View, element: DType, name: str) -> View:
    """The data as the format's elements. Bytes may stand for them, two 4-bit ones to a byte along the last axis."""
    if (data.dtype.holds or data.dtype) is element:
        return data
    if data.dtype is U8 and element.bits == 8:
        return data._replace(dtype=element)
    if data.dtype is not U8 or not data.strides:
        raise DTypeError(f"{name} has type {data.dtype}, but the format's elements are {element}")
    *leading, last = data.shape
    if last > 1 and data.size and data.strides[-1] != 1:
        raise ArgumentError(f"{name} holds pairs of {element}, so its last axis must be contiguous")
    strides = [*(2 * stride for stride in data.strides[:-1]), 1]
    return strided(element, (*leading, 2 * last), strides, data.slot, data.misalignment, 2 * data.offset)


def _quantized_result(job: Job, step: int, format: Format, shape: tuple[int, ...], out: Operand, name: str) -> _Result:
    recipe, scales, rank = format._recipe, ScaleArray(format, shape), len(shape)
    if out is None:
        is_swapped = format.data_layout == "col_major" and rank > 1
        layout = plain_layout((*range(rank - 2), rank - 1, rank - 2)) if is_swapped else None
        data = job.result(None, shape, recipe.element, layout=layout)
        views = [job.result(None, scales.storage[0], scales.dtype, layout=scales.storage[1])]
        views += [job.result(None, (), F32)] if recipe.has_tensor_scale else []
    else:
        stored, stored_scales, tensor_scale, held = quantized_parts(out, name, format)
        if held != format:
            if merged(format, held) != format:  # the call's one format for several results has taken on none of theirs
                raise ArgumentError(f"{name} is in {held}, but the call asks for {format}")
            job.new_formats[stored.slot] = format
        data = as_elements(stored, recipe.element, f"{name}.data")
        if data.shape != shape:
            raise ShapeError(f"{name}.data has elements of shape {data.shape}, but the result has shape {shape}")
        scales.check(stored_scales, f"{name}.scales")
        views = [stored_scales, *([array(tensor_scale, f"{name}.tensor_scale")] if recipe.has_tensor_scale else [])]
        for view in (stored, *views):
            job.result(view, view.shape, view.dtype, name=name)

    def assemble(arrays: Sequence[Any]) -> Quantized:
        return Quantized(arrays[0], arrays[1], format, *arrays[2:])

    def assemble_padded(arrays: Sequence[Any]) -> Quantized:
        return Quantized._with_padding(arrays[0], scales.visible(arrays[1]), arrays[1], format, *arrays[2:])

    is_padded = scales.hides_rows and (out is None or views[0].shape == scales.storage[0] != scales.grid)
    statistics = Statistic(step, "amax", scales.spans), Statistic(step, "amax", (WHOLE,) * rank)
    tables = scales.table(views[0]), *(Table.of(view, rank) for view in views[1:])
    output = Output(step, data, recipe, statistics[: len(views)], tables)
    return _Result(output, tuple(views), assemble_padded if is_padded else assemble)


def _planner(
    job: Job, formula: Formula, terms: Sequence[Term], results: list[_Result], saturate: bool, returns_tuple: bool
) -> Planner:
    bounds = list(pairwise(accumulate([1 + len(each.scale_views) for each in results], initial=0)))

    def assemble(arrays: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([each.assemble(arrays[start:stop]) for each, (start, stop) in zip(results, bounds)])

    job.assemble = assemble if returns_tuple else results[0].assemble
    outputs = tuple(result.output for result in results)
    # A quantised result counts as f32, and of the copies of one result the widest decides the arithmetic's type.
    typed = [output.view._replace(dtype=F32) if output.recipe else output.view for output in outputs]
    if len(typed) > len(formula.results):
        typed = [max(typed, key=lambda view: view.dtype.bits)]
    for view in (*terms, *typed):
        if view.dtype.kind == "complex":
            raise DTypeError("complex arrays cannot be quantised or reduced; pass their real parts")

    def plan(traits: Traits) -> Schedule:
        from lanewise.kernels.rows.planner import plan_groups

        if outputs[0].view.size == 0:
            return _plan_empty(results, traits)
        types = tuple(map(job.type_of, terms))
        computation = typed_formula(formula, types, tuple(view.dtype for view in typed), saturate, job.promotion)
        steps = computation.formula.results
        placed = tuple(
            each._replace(
                step=steps[each.step], statistics=tuple(s._replace(step=steps[s.step]) for s in each.statistics)
            )
            for each in outputs
        )
        inputs = tuple(term for term in terms if isinstance(term, View))
        numbers = tuple(term.position for term in terms if not isinstance(term, View))
        return plan_groups(GroupProblem(computation, inputs, placed, numbers), traits)

    return plan


def _plan_empty(results: Sequence[_Result], traits: Traits) -> Schedule:
    """A row or a tensor without elements still has a scale."""
    schedule = Schedule()
    for output, views, _ in results:
        for level, (view, table) in enumerate(zip(views, output.scales)):
            assert output.recipe is not None
            target = table.view if table.is_padded else view
            schedule = schedule.then(plan_map(Problem(EmptyScale(output.recipe, level > 0), (), (target,)), traits))
    return schedule
