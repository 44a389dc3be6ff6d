"""Checks that hold for the problems of all operations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from lanewise.core.errors import ArgumentError, DTypeError, LimitError, ShapeError
from lanewise.core.view import View
from lanewise.formula.tracing import REDUCTIONS
from lanewise.formula.typed import ONLY_MOVED
from lanewise.problem import Problem, Selected, Split, Store, views_of
from lanewise.problem.parts import of_nothing

# Each array has a pointer and strides among a launch's arguments, of which OpenCL promises only 1 KB.
MAX_OPERANDS = 256


def check_operand_count(count: int) -> None:
    if count > MAX_OPERANDS:
        raise LimitError(f"a call has {count} operands and results; the limit is {MAX_OPERANDS}")


def check(problem: Problem) -> None:
    check_operand_count(len(problem.inputs) + len(problem.outputs))
    views = [view for given in problem.inputs for view in views_of(given)]
    for output in problem.outputs:
        if isinstance(output, Selected):
            return
        views += output.pieces if isinstance(output, Split) else [output.view]
    if 0 in problem.shape and problem.has_reduced_results:
        _check_reductions_of_nothing(problem)
    types = dict.fromkeys([view.dtype for view in views])
    if any([dtype.kind in ("complex", "void") for dtype in types]) and not (len(types) == 1 and _is_move(problem)):
        if any(dtype.is_time for dtype in types):
            listed = " and ".join(map(str, types))
            raise DTypeError(
                f"times can be moved and sorted, but not computed with or converted; this call has {listed}"
            )
        raise DTypeError(ONLY_MOVED)


def _check_reductions_of_nothing(problem: Problem) -> None:
    for part in of_nothing(problem):
        for operation, _, _, axes in part.formula.steps:
            if operation in REDUCTIONS and any(problem.shape[axis] == 0 for axis in axes):
                raise ShapeError(f"{operation} of nothing has no value: it reduces an empty axis of {problem.shape}")


def _is_move(problem: Problem) -> bool:
    return (
        all(step.operation == "argument" for step in problem.formula.steps)
        and all(map(views_of, problem.inputs))
        and all(isinstance(output, (Store, Split)) for output in problem.outputs)
        and not (problem.joined and any(scale is not None for scale in problem.joined.scales))
    )


def value_checks(problem: Problem) -> list[tuple[View, Callable[[Any], None]]]:
    """For arrays on the host, where it costs no wait: each is called with its view's elements before every launch."""
    selected, keys = problem.selected, problem.inputs[0] if problem.inputs else None
    if selected is None or not isinstance(keys, View):
        return []
    length = keys.shape[selected.axis]
    found = (selected.segments, _check_offsets), (selected.lengths, _check_lengths)
    return [(view, partial(check, length)) for view, check in found if view is not None]


def _check_offsets(length: int, offsets: Any) -> None:
    falls = offsets[1:] < offsets[:-1]
    if falls.any():
        at = int(falls.argmax())
        raise ArgumentError(
            f"offsets must not decrease, but offsets[{at}] is {offsets[at]} and the next {offsets[at + 1]}"
        )
    if offsets[0] < 0 or int(offsets[-1]) > length:
        raise ArgumentError(f"offsets run from {offsets[0]} to {offsets[-1]}, but must lie from 0 to {length}")


def _check_lengths(length: int, lengths: Any) -> None:
    least, greatest = (int(lengths.min()), int(lengths.max())) if lengths.size else (0, 0)
    if least < 0 or greatest > length:
        raise ArgumentError(f"lengths run from {least} to {greatest}, but must lie from 0 to the axis's {length}")
