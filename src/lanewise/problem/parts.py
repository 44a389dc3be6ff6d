"""Cutting a problem with reduced results into ones that a kernel can take."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

from lanewise.core.view import View
from lanewise.formula.tracing import REDUCTIONS, SCANS, Formula, Step, Traced, as_traced, trace
from lanewise.problem import Input, Problem, Scalar, Store

_OF_NOTHING = {"sum": 0, "mean": math.nan, "logsumexp": -math.inf}


def with_results(problem: Problem, kept: Sequence[int], empty: tuple[int, ...] = ()) -> Problem:
    """Only these results, and the inputs that they need. Reductions along the `empty` axes become constants."""
    formula, needed = _keeping(problem.formula, tuple(kept), empty)
    inputs, outputs = tuple([problem.inputs[at] for at in needed]), tuple([problem.outputs[at] for at in kept])
    return problem._replace(formula=formula, inputs=inputs, outputs=outputs)


@lru_cache(maxsize=1024)
def _keeping(formula: Formula, kept: tuple[int, ...], empty: tuple[int, ...]) -> tuple[Formula, list[int]]:
    def unless_empty(value: Traced) -> Traced:
        if set(value.axes).isdisjoint(empty):
            return value
        return as_traced(_OF_NOTHING.get(value.operation, 0)) if value.operation in (*_OF_NOTHING, "count") else value

    def results(*arguments: Traced) -> list[Traced]:
        values = formula.replay(arguments, finish=unless_empty)
        return [values[formula.results[at]] for at in kept]

    whole = trace(results, formula.argument_count, is_limited=False)
    needed = sorted([int(step.attribute) for step in whole.steps if step.operation == "argument"])
    steps = [
        Step("argument", (), needed.index(int(step.attribute))) if step.operation == "argument" else step
        for step in whole.steps
    ]
    return Formula(steps, whole.results, len(needed), True), needed


def of_nothing(problem: Problem) -> Iterator[Problem]:
    """For a shape with no elements: each reduced result that has some all the same."""
    empty = tuple([axis for axis in range(-len(problem.shape), 0) if problem.shape[axis] == 0])
    for at, output in enumerate(problem.outputs):
        if isinstance(output, Store) and output.view.size:
            yield with_results(problem, [at], empty)


def narrowed(problem: Problem) -> Problem:
    """Without the axes that no result has and no step looks along, since every index of those gives the same."""
    looking = (*REDUCTIONS, *SCANS, "count")
    axes = set.intersection(*[set(each.axes if isinstance(each, Store) else ()) for each in problem.outputs])
    axes -= {axis for step in problem.formula.steps if step.operation in looking for axis in step.axes}
    if not axes:
        return problem
    rank = len(problem.shape)

    def first(given: Input) -> Input:
        for axis in () if isinstance(given, Scalar) else axes:
            assert isinstance(given, View)
            given = given.slice(axis + rank, 0, 1)
        return given

    return problem._replace(
        shape=tuple([1 if axis in axes else problem.shape[axis] for axis in range(-rank, 0)]),
        inputs=tuple(map(first, problem.inputs)),
        outputs=tuple(
            each._replace(axes=tuple([axis for axis in each.axes if axis not in axes]))
            for each in problem.outputs
            if isinstance(each, Store)
        ),
    )


def separated(problem: Problem) -> list[Problem]:
    """The reduced results that need no statistic, one by one, and then the rest. Only those may overwrite an input."""
    formula = problem.formula
    alone = [
        at
        for at, output in enumerate(problem.outputs)
        if isinstance(output, Store) and output.axes and not _keeping(formula, (at,), ())[0].has_statistics
    ]
    if not alone or len(problem.outputs) == 1:
        return [problem]
    rest = [at for at in range(len(problem.outputs)) if at not in alone]
    return [with_results(problem, kept) for kept in (*[[at] for at in alone], rest) if kept]
