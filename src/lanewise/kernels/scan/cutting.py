"""Cutting a formula at its first scan, where one kernel cannot take all of it.

If the scan's terms need a statistic, they go to a temporary. Otherwise its sums do. What is left has
one more input, and is planned afresh:

    p = softmax(x); cumsum(p) - p            t = softmax(x)       then cumsum(t) - t
    c = cumsum(x); c / max(c)                t = cumsum(x)        then t / max(t)
"""

from __future__ import annotations

from collections.abc import Callable

from lanewise.core.dtypes import F32, F64, S64, U64, DType
from lanewise.core.traits import Traits
from lanewise.core.view import View, strided
from lanewise.formula.promotion import promote, reaches
from lanewise.formula.tracing import REDUCTIONS, SCANS, Formula, Step
from lanewise.ir import Schedule
from lanewise.kernels.copy.planner import plan_copy
from lanewise.kernels.temporaries import Temporaries
from lanewise.problem import Problem, Store, views_of
from lanewise.problem.maps import stores_of
from lanewise.problem.parts import with_results


def scans_of(formula: Formula) -> list[int]:
    return [place for place, step in enumerate(formula.steps) if step.axes and step.operation in SCANS]


def is_one_pass(problem: Problem) -> bool:
    """Whether the scans go side by side, between plain inputs and plain results."""
    formula, scans = problem.formula, scans_of(problem.formula)
    steps = [formula.steps[place] for place in scans]
    return (
        not formula.has_statistics
        and all(isinstance(output, Store) and not output.axes for output in problem.outputs)
        and len({(step.operation, step.axes) for step in steps}) == 1
        and set(scans).isdisjoint(formula.needed_by([step.operands[0] for step in steps]))
    )


def plan_cut(problem: Problem, traits: Traits, route: Callable[[Problem, Traits], Schedule]) -> Schedule:
    place, purpose = scans_of(problem.formula)[0], "a scan's sums"
    temporaries, dtype = Temporaries(plan_copy, traits), _type_of(problem, place)
    reduced: tuple[int, ...] = ()
    if not is_one_pass(_storing(problem, place, Store(strided(dtype, problem.shape), dtype))):
        (place,), purpose = problem.formula.steps[place].operands, "a scan's terms"
        dtype, reduced = _type_of(problem, place), _reduced_axes(problem, place)
    shape = [1 if axis in reduced else problem.shape[axis] for axis in range(-len(problem.shape), 0)]
    temporary = temporaries.array(dtype, shape, purpose)
    first = _storing(problem, place, Store(temporary, dtype, axes=reduced))
    rest = _reading(problem, place, temporary.spread(problem.shape))
    return temporaries.around(route(first, traits).then(route(rest, traits)))


def _storing(problem: Problem, place: int, store: Store) -> Problem:
    """With that step as its only result."""
    formula = Formula(problem.formula.steps, [place], problem.formula.argument_count, True)
    return with_results(problem._replace(formula=formula, outputs=(store,)), [0])


def _reading(problem: Problem, place: int, view: View) -> Problem:
    """With an input in place of that step."""
    steps, count = list(problem.formula.steps), problem.formula.argument_count
    steps[place] = Step("argument", (), count)
    formula = Formula(steps, problem.formula.results, count + 1, True)
    return with_results(problem._replace(formula=formula, inputs=(*problem.inputs, view)), range(len(problem.outputs)))


def _type_of(problem: Problem, place: int) -> DType:
    """One that holds the step as it would have been computed."""
    operation, _, attribute, _ = problem.formula.steps[place]
    if operation == "argument":
        return problem.inputs[int(attribute)].dtype
    arguments = [problem.typing.of(given) for given in problem.inputs]
    default = promote(reaches(problem.formula, arguments)[place], problem.typing.promotion)
    if not default.is_float:
        # A sum of bools is a bool only by default.
        return U64 if default is U64 else S64
    results = [dtype for store in stores_of(problem) for dtype in (store.view.dtype, store.default)]
    return F64 if F64 in (default, *results) else F32


def _reduced_axes(problem: Problem, place: int) -> tuple[int, ...]:
    """Those along which a reduction has left the step the same."""
    rank, varying, reduced = len(problem.shape), list[set[int]](), set[int]()
    for operation, operands, attribute, axes in problem.formula.steps[: place + 1]:
        own = set[int]().union(*[varying[operand] for operand in operands])
        if operation == "argument":
            views = views_of(problem.inputs[int(attribute)])
            own = {axis for view in views for axis in range(-rank, 0) if any(step for _, step in view.digits[axis])}
        elif operation in (*REDUCTIONS, "narrow"):
            own, reduced = own - set(axes), reduced | set(axes)
        elif operation == "position":
            own = set(axes)
        varying.append(own)
    return tuple(sorted(reduced - varying[place]))
