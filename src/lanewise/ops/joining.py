"""concat, stack and split."""

from __future__ import annotations

from lanewise.core.checks import check_count, flag, normal_axis
from lanewise.core.errors import ArgumentError, ArrayError, ShapeError
from lanewise.core.view import View
from lanewise.formula.typed import IDENTITY
from lanewise.ops.chain import Chain, common_type, identity, real
from lanewise.ops.job import Job, Operand, array_or_number, array_with_times, kind_of, several, states
from lanewise.ops.post import add_post
from lanewise.ops.results import Ending, Formats, finish
from lanewise.problem import Joined, Problem, Scalar, Split, Term


@states
def concat(
    job: Job,
    is_stack: bool,
    axis: int,
    layout: object,
    dtype: object,
    saturate: bool,
    formats: Formats,
    xs: Operand,
    scales: Operand,
    post: Operand,
    out: Operand,
) -> Problem:
    views, axis = _inputs(xs, axis, is_stack)
    shape = (*views[0].shape[:axis], sum([view.shape[axis] for view in views]), *views[0].shape[axis + 1 :])
    factors = [
        None if scale is None else _single(scale, view.shape, f"scales[{index}]")
        for index, (view, scale) in enumerate(zip(views, several(scales, len(xs), "scales")))
    ]
    if isinstance(formats, tuple):
        raise ArgumentError("concat and stack quantise to one format; for copies in several, call lw.quantize")
    common = common_type(job, views)
    chain = Chain().add(identity, Joined(tuple(views), tuple(factors), axis, is_stack, common))
    add_post(chain, post, shape, out)
    return finish(job, shape, chain.formula, chain.inputs, [common], Ending(layout, dtype, saturate, formats, out))


@states
def split(
    job: Job, sizes: tuple[int, ...], axis: int, layout: object, dtype: object, saturate: bool, x: Operand, out: Operand
) -> Problem:
    x = array_with_times(x, "x")
    axis = normal_axis(axis, len(x.shape))
    _check_count(len(sizes), "sizes")
    if any(size < 0 for size in sizes) or sum(sizes) != x.shape[axis]:
        raise ShapeError(
            f"sizes {sizes!r:.80} must not be negative, and must add up to {x.shape[axis]}, "
            f"the extent of axis {axis} of shape {x.shape}"
        )
    shapes = [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sizes]
    pieces = [
        job.result(given, shape, x.dtype, dtype=dtype, layout=layout, in_place=(x,), name=f"out[{index}]")
        for index, (shape, given) in enumerate(zip(shapes, several(out, len(sizes), "out")))
    ]
    job.assemble = tuple
    return Problem(
        x.shape, IDENTITY, (x,), (Split(tuple(pieces), axis, x.dtype),), job.typing, flag(saturate, "saturate")
    )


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
    return term.without_axes().spread(shape)
