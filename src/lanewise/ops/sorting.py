"""Sort, argsort, top-k and grouping: the checks, the results and the problem."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lanewise.arrays.types import element_type
from lanewise.core.checks import MAX_ELEMENTS, normal_axis
from lanewise.core.dtypes import S32, S64, TIME
from lanewise.core.errors import ArgumentError, DTypeError, LayoutError, LimitError, ShapeError
from lanewise.core.view import View
from lanewise.formula.tracing import trace
from lanewise.formula.typed import IDENTITY
from lanewise.ops.job import Job, Operand, array, array_with_times, several, states
from lanewise.problem import Problem, Runs, Selected

_PAIR = trace(lambda keys, values: (keys, values), 2)


@states
def sort(job: Job, axis: int, descending: bool, x: Operand, offsets: Operand, out: Operand) -> Problem:
    x = _keys(x, "x")
    return _sorted(job, axis, descending, offsets, [x], keys=_like(job, x, out, [x], "out"))


@states
def argsort(
    job: Job, axis: int, descending: bool, index_dtype: object, x: Operand, offsets: Operand, out: Operand
) -> Problem:
    x = _keys(x, "x")
    return _sorted(
        job, axis, descending, offsets, [x], indices=_indices(job, x, axis, x.shape, index_dtype, out, "out")
    )


@states
def sort_with_indices(
    job: Job, axis: int, descending: bool, index_dtype: object, x: Operand, offsets: Operand, out: Operand
) -> Problem:
    x, outs = _keys(x, "x"), several(out, 2, "out")
    values = _like(job, x, outs[0], [x], "out[0]")
    indices = _indices(job, x, axis, x.shape, index_dtype, outs[1], "out[1]")
    return _sorted(job, axis, descending, offsets, [x], keys=values, indices=indices)


@states
def sort_pairs(
    job: Job, axis: int, descending: bool, keys: Operand, values: Operand, offsets: Operand, out: Operand
) -> Problem:
    keys, values, outs = _keys(keys, "keys"), array(values, "values", any_type=True), several(out, 2, "out")
    if values.shape != keys.shape:
        raise ShapeError(f"values has shape {values.shape}, but keys has shape {keys.shape}")
    sorted_keys = _like(job, keys, outs[0], [keys, values], "out[0]")
    sorted_values = _like(job, values, outs[1], [keys, values], "out[1]")
    return _sorted(job, axis, descending, offsets, [keys, values], keys=sorted_keys, values=sorted_values)


@states
def topk(
    job: Job,
    k: int,
    axis: int,
    largest: bool,
    is_sorted: bool,
    index_dtype: object,
    x: Operand,
    lengths: Operand,
    out: Operand,
) -> Problem:
    x, outs = _keys(x, "x"), several(out, 2, "out")
    axis, length = _axis(x, axis)
    if not 0 <= k <= length:
        raise ArgumentError(f"k is {k}, but axis {axis} of x has {length} elements; k must be from 0 to {length}")
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :]) if x.shape or not k else ()
    values = job.result(outs[0], shape, x.dtype, dtype=x.dtype, in_place=[x], name="out[0]")
    indices = _indices(job, x, axis, shape, index_dtype, outs[1], "out[1]")
    if lengths is not None:
        if indices.dtype.kind != "signed":
            raise DTypeError(f"with lengths an index may be -1, which {indices.dtype.long_name} cannot hold")
        lengths = _positions(lengths, "lengths")
        if lengths.shape != (rows := (*x.shape[:axis], *x.shape[axis + 1 :])):
            raise ShapeError(f"lengths has shape {lengths.shape}, but x without axis {axis} has shape {rows}")
        lengths = lengths.insert_axis(axis)
    selected = Selected(axis, largest, _row(values), _row(indices), is_top=True, is_sorted=is_sorted, lengths=lengths)
    return _problem(job, [x], selected)


@states
def sort_and_group(job: Job, shift: int, num_groups: int | None, has_indices: bool, keys: Operand) -> Problem:
    keys = _keys(keys, "keys")
    if not keys.dtype.is_integer:
        raise DTypeError(f"keys must be integers to be grouped, not {keys.dtype.long_name}")
    if len(keys.shape) != 1:
        raise ShapeError(f"keys must have one axis to be grouped, not shape {keys.shape}")
    if not 0 <= shift < keys.dtype.bits:
        raise ArgumentError(f"shift is {shift}; for {keys.dtype.long_name} it must be from 0 to {keys.dtype.bits - 1}")
    if num_groups is not None and not 0 <= num_groups < MAX_ELEMENTS:
        raise (ArgumentError if num_groups < 0 else LimitError)(
            f"num_groups is {num_groups}; it must be from 0 to 2^48"
        )
    values = job.result(None, keys.shape, keys.dtype)
    indices = job.result(None, keys.shape, S64) if has_indices else None
    offsets = job.result(None, ((keys.size if num_groups is None else num_groups) + 1,), S64)
    run_count = job.result(None, (1,), S64) if num_groups is None else None

    def assemble(results: list[Any]) -> tuple[Any, Any, Any]:
        starts = _written_part(results[-2], results[-1]) if run_count else results[-1]
        return results[0], results[1] if has_indices else None, starts

    job.assemble = assemble
    return _problem(job, [keys], Selected(0, False, values, indices, runs=Runs(shift, offsets, run_count)))


def _written_part(offsets: Any, count: Any) -> Any:
    """A copy, since a view would carry the unwritten rest of its array along, into a saved file too."""
    part = offsets[: int((count.get() if hasattr(count, "get") else count)[0]) + 1]  # pyopencl's must be fetched
    return part.clone() if hasattr(part, "clone") else part.copy()


def _sorted(
    job: Job,
    axis: int,
    descending: bool,
    offsets: Operand,
    inputs: Sequence[View],
    keys: View | None = None,
    indices: View | None = None,
    values: View | None = None,
) -> Problem:
    axis, shape = _axis(inputs[0], axis)[0], inputs[0].shape
    if offsets is not None:
        offsets = _positions(offsets, "offsets")
        if len(shape) != 1:
            raise ShapeError(f"offsets cut an array of one axis into segments, not one of shape {shape}")
        if len(offsets.shape) != 1 or not offsets.size:
            raise ShapeError(f"offsets must hold n + 1 positions for n segments, but has shape {offsets.shape}")
    keys, indices, values = (view and _row(view) for view in (keys, indices, values))
    return _problem(job, inputs, Selected(axis, descending, keys, indices, values, offsets))


def _problem(job: Job, inputs: Sequence[View], selected: Selected) -> Problem:
    rows = tuple(map(_row, inputs))
    return Problem(rows[0].shape, IDENTITY if len(rows) == 1 else _PAIR, rows, (selected,), job.typing)


def _keys(operand: Operand, name: str) -> View:
    keys = array_with_times(operand, name)
    if keys.dtype.kind == "complex" or (keys.dtype.holds or keys.dtype).bits < 8:
        raise DTypeError(f"{name} has type {keys.dtype.long_name}; keys must be bool, times or reals of 8 to 64 bits")
    return keys


def _axis(keys: View, axis: int) -> tuple[int, int]:
    """The axis counted from the start, and its length."""
    shape = _row(keys).shape
    axis = normal_axis(axis, len(shape))
    return axis, shape[axis]


def _row(view: View) -> View:
    """The view as kernels take it. An array of rank 0 is a row of one element, and times have no unit."""
    view = view._replace(dtype=TIME) if view.dtype.is_time else view
    return view if view.shape else view.insert_axis(0)


def _like(job: Job, source: View, out: Operand, inputs: Sequence[View], name: str) -> View:
    return job.result(out, source.shape, source.dtype, dtype=source.dtype, in_place=inputs, name=name)


def _indices(
    job: Job, keys: View, axis: int, shape: Sequence[int], index_dtype: object, out: Operand, name: str
) -> View:
    asked = None if index_dtype is None else element_type(index_dtype)
    dtype = asked or (S64 if out is None else array(out, name).dtype)
    if not dtype.is_integer or (dtype.holds or dtype).bits < 8:
        raise DTypeError(f"indices must be integers of 8 to 64 bits, not {dtype.long_name}")
    _, length = _axis(keys, axis)
    if length - 1 > dtype.limits[1]:
        raise DTypeError(f"{dtype.long_name} is too narrow for the indices of an axis of {length} elements")
    return job.result(out, shape, dtype, dtype=dtype, in_place=[keys], name=name)


def _positions(operand: Operand, name: str) -> View:
    view = array(operand, name)
    if view.dtype not in (S32, S64):
        raise DTypeError(f"{name} must be int32 or int64, not {view.dtype.long_name}")
    if view.strides is None:
        raise LayoutError(f"{name} must be an ordinary array, not one in a blocked layout")
    return view
