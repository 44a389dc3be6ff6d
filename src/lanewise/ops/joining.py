"""concat, stack and split."""

from __future__ import annotations

import operator
from itertools import accumulate

from lanewise.core.checks import check_count, normal_axis
from lanewise.core.errors import ArgumentError, ArrayError, ShapeError
from lanewise.core.view import View
from lanewise.kernels.copy.planner import plan_concat, plan_split
from lanewise.ops.chain import Chain, Term, common_type, identity, in_words, real, to_real
from lanewise.ops.job import Job, Operand, Planner, Scalar, array_or_number, array_with_times, kind_of, several
from lanewise.ops.post import post_stages


def concat(
    job: Job,
    is_stack: bool,
    axis: int,
    layout: object,
    dtype: object,
    saturate: bool,
    xs: Operand,
    scales: Operand,
    post: Operand,
    out: Operand,
) -> Planner:
    views, axis = _inputs(xs, axis, is_stack)
    stops = list(accumulate([view.shape[axis] for view in views]))
    shape = (*views[0].shape[:axis], stops[-1], *views[0].shape[axis + 1 :])
    stages = post_stages(job, post, shape, out)
    whole_views = [
        term for term in [*views, *(term for _, terms in stages for term in terms)] if isinstance(term, View)
    ]
    # Beside times, a piece of any other type or unit is refused.
    default = next((view.dtype for view in views if view.dtype.is_time), None) or common_type(job, views)
    whole = job.result(out, shape, default, dtype=dtype, layout=layout, in_place=whole_views)

    pieces = []
    for index, (view, scale, start, stop) in enumerate(
        zip(views, several(scales, len(xs), "scales"), [0, *stops], stops)
    ):
        chain = Chain().add(identity if scale is None or view.dtype.is_float else to_real, view)
        if scale is not None:
            chain.add(operator.mul, _single(scale, view.shape, f"scales[{index}]"))
        for stage, terms in stages:
            chain.add(stage, *[term.slice(axis, start, stop) if isinstance(term, View) else term for term in terms])
        pieces.append(chain.problem(job, whole.slice(axis, start, stop), default, saturate))
    return lambda traits: plan_concat(pieces, in_words(whole), axis, traits)


def split(
    job: Job, sizes: tuple[int, ...], axis: int, layout: object, dtype: object, saturate: bool, x: Operand, out: Operand
) -> Planner:
    x = array_with_times(x, "x")
    axis = normal_axis(axis, len(x.shape))
    _check_count(len(sizes), "sizes")
    if any(size < 0 for size in sizes) or sum(sizes) != x.shape[axis]:
        raise ShapeError(
            f"sizes {sizes!r:.80} must not be negative, and must add up to {x.shape[axis]}, "
            f"the extent of axis {axis} of shape {x.shape}"
        )
    pieces, start = [], 0
    for index, (size, given) in enumerate(zip(sizes, several(out, len(sizes), "out"))):
        view = x.slice(axis, start, start + size)
        result = job.result(given, view.shape, x.dtype, dtype=dtype, layout=layout, in_place=(x,), name=f"out[{index}]")
        pieces.append(Chain().add(identity, view).problem(job, result, x.dtype, saturate))
        start += size
    job.assemble = tuple
    return lambda traits: plan_split(pieces, in_words(x), axis, traits)


def _check_count(count: int, name: str) -> None:
    if count == 0:
        raise ArgumentError(f"{name} is empty; it needs at least one entry")
    check_count(count, name)


def _inputs(xs: Operand, axis: int, is_stack: bool) -> tuple[list[View], int]:
    """The inputs, with the new axis if they are stacked, and the axis counted from the start."""
    if type(xs) is not tuple:
        raise ArrayError(f"xs must be a list or tuple of arrays, not {kind_of(xs)}")
    _check_count(len(xs), "xs")
    views = [array_with_times(x, f"xs[{index}]") for index, x in enumerate(xs)]
    first = views[0].shape
    axis = normal_axis(axis, len(first) + is_stack)
    rest = axis if is_stack else axis + 1
    for index, shape in enumerate([view.shape for view in views]):
        if len(shape) != len(first) or shape[:axis] != first[:axis] or shape[rest:] != first[rest:]:
            rule = "stack needs equal shapes" if is_stack else f"they may differ only along axis {axis}"
            raise ShapeError(f"xs[{index}] has shape {shape} but xs[0] has {first}; {rule}")
    return [view.insert_axis(axis) for view in views] if is_stack else views, axis


def _single(operand: Operand, shape: tuple[int, ...], name: str) -> Term:
    term = array_or_number(operand, name)
    if isinstance(term, Scalar):
        return real(term)
    if term.size != 1:
        raise ShapeError(f"{name} has shape {term.shape}; it must be a number, an array of one element or None")
    return term._replace(shape=(), digits=(), padded=(), starts=()).spread(shape)
