"""`sort_and_group` without a number of groups: a sort, and then the positions at which its keys change."""

from __future__ import annotations

from lanewise.core.dtypes import S64
from lanewise.core.traits import Traits
from lanewise.ir import Schedule
from lanewise.kernels.copy.planner import plan_copy
from lanewise.kernels.indexed.planner import Router
from lanewise.kernels.order.keeping import plan_kept
from lanewise.kernels.order.marking import plan_marks
from lanewise.kernels.temporaries import Temporaries
from lanewise.problem import Problem, Selected
from lanewise.problem.ordering import Kept, Marked, Marks


def plan_runs(problem: Problem, selected: Selected, traits: Traits, plan: Router) -> Schedule:
    keys, runs, temporaries = selected.keys, selected.runs, Temporaries(plan_copy, traits)
    assert keys and runs and runs.run_count
    marks = Marks(keys.size, temporaries.array(S64, (Marks.table_size(keys.size),), "the marks of the runs' starts"))
    steps = [
        plan(problem._replace(outputs=(selected._replace(runs=None),)), traits),
        plan_marks(keys, Marked(marks, runs.run_count.without_axes(), runs.shift), traits, plan),
        plan_kept((), None, Kept(marks, runs.offsets.size, None, (), runs.offsets, is_padded=False), traits, plan),
    ]
    return temporaries.around(Schedule.chain(steps))
