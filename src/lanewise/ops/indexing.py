"""take, take_along_axis and put."""

from __future__ import annotations

from lanewise.core.checks import flag
from lanewise.core.errors import ArgumentError, DTypeError, ShapeError
from lanewise.core.view import Indexing, View
from lanewise.formula.typed import IDENTITY
from lanewise.ops.job import Job, Operand, array_or_number, array_with_times, states, takes_values
from lanewise.ops.lookups import indexed
from lanewise.ops.results import Ending, Formats, finish
from lanewise.problem import Problem, Store, Term


@states
def take(
    job: Job,
    indexing: Indexing,
    dtype: object,
    saturate: bool,
    formats: Formats,
    x: Operand,
    indices: Operand,
    out: Operand,
) -> Problem:
    view = indexed(x, indices, indexing, "x", "indices")
    return finish(job, view.shape, IDENTITY, [view], [view.dtype], Ending(None, dtype, saturate, formats, out))


@states
def put(
    job: Job, indexing: Indexing, reduce: str | None, saturate: bool, indices: Operand, values: Operand, target: Operand
) -> Problem:
    places = indexed(target, indices, indexing, "target", "indices")
    job.result(places, places.shape, places.dtype, name="target")
    return _filling(job, places, values, reduce, saturate)


@states
def put_in_copy(
    job: Job, indexing: Indexing, reduce: str | None, saturate: bool, target: Operand, indices: Operand, values: Operand
) -> Problem:
    target = array_with_times(target, "target")
    copy = job.result(None, target.shape, target.dtype)
    places = indexed(copy, indices, indexing, "target", "indices")
    return _filling(job, places, values, reduce, saturate)._replace(copies=((target, copy),))


def _filling(job: Job, places: View, values: Operand, reduce: str | None, saturate: bool) -> Problem:
    if reduce is not None:
        places = _combining(places, values, reduce)
    term: Term
    if isinstance(values, View):
        if not takes_values(places, array_with_times(values, "values").shape):
            raise ShapeError(
                f"values have shape {values.shape}, which does not broadcast to that of the indexed target, "
                f"{places.shape}"
            )
        term, default = values.spread(places.shape), values.dtype
    else:
        term, default = array_or_number(values, "values"), places.dtype
    return Problem(places.shape, IDENTITY, (term,), (Store(places, default),), job.typing, flag(saturate, "saturate"))


def _combining(places: View, values: Operand, reduce: str) -> View:
    if reduce not in ("sum", "max", "min"):
        raise ArgumentError(f'reduce must be "sum", "max", "min" or None, not {reduce!r:.40}')
    for name, view in (("target", places), ("values", values)):
        if isinstance(view, View) and (view.dtype.kind in ("complex", "void") or view.dtype.is_time):
            raise DTypeError(f"reduce={reduce!r} takes real numbers, but the type of {name} is {view.dtype}")
    if places.dtype.bits < 8:
        raise DTypeError(f"reduce={reduce!r} needs a target of 8 bits or more, not {places.dtype}")
    assert places.lookup
    return places._replace(lookup=places.lookup._replace(indexing=places.lookup.indexing._replace(reduce=reduce)))
