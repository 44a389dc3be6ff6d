"""Hands each kind of ordered output to its planner. Those that compose other problems get the router for them."""

from __future__ import annotations

from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.ir import Schedule
from lanewise.kernels.indexed.planner import Router
from lanewise.kernels.order.keeping import plan_kept
from lanewise.kernels.order.lexical import plan_lexical
from lanewise.kernels.order.marking import plan_marks
from lanewise.kernels.order.quantiles.planner import plan_quantiles
from lanewise.kernels.order.searching import plan_search
from lanewise.kernels.order.surveying import plan_survey
from lanewise.kernels.order.tallying import plan_tally
from lanewise.problem import Problem, Scalar
from lanewise.problem.ordering import Kept, Lexical, Marked, Ordered, Placed, Quantiles, Routed, Survey, Tally


def plan_ordered(problem: Problem, output: Ordered, traits: Traits, plan: Router) -> Schedule:
    views = [given for given in problem.inputs if isinstance(given, View)]
    if isinstance(output, Quantiles):
        return plan_quantiles(views[0], output, traits, plan)
    if isinstance(output, Lexical):
        return plan_lexical(views, output, traits, plan)
    if isinstance(output, Marked):
        return plan_marks(views[0], output, traits, plan)
    if isinstance(output, Survey):
        return plan_survey(views[0], output, traits)
    if isinstance(output, Placed):
        from lanewise.kernels.sort.placing import plan_placing

        return plan_placing(views[0], output, traits)
    if isinstance(output, Routed):
        from lanewise.kernels.sort.routing import plan_routing

        return plan_routing(views, output, traits)
    numbers = [given for given in problem.inputs if isinstance(given, Scalar)]
    if isinstance(output, Kept):
        return plan_kept(views, numbers[0] if numbers else None, output, traits, plan)
    if isinstance(output, Tally):
        return plan_tally(views[0], numbers[0], output, traits, plan)
    return plan_search(views[0], numbers[0] if numbers else views[1], output, traits)
