"""Row statistics that a forward pass gives as hidden results, so that its backward pass need not find them again.

That pays where one statistic waits for another, as LayerNorm's variance does for its mean. A lone one is found again
in the same exchange as the gradient's own sums, at less cost than another result has.
"""

from __future__ import annotations

from lanewise.formula.tracing import STATISTICS, Formula
from lanewise.formula.typed import IDENTITY
from lanewise.ops.arithmetic import fused
from lanewise.ops.chain import default_types
from lanewise.ops.job import Call
from lanewise.problem import Store
from lanewise.runtime.call import prepare
from lanewise.runtime.prepared import Prepared

_SHORTEST_ROW = 128  # so that the statistics add little to the memory that is saved
_FUSED, _, _ = fused(IDENTITY, None, None, True, None, (), None)


def with_statistics(stated: Call, prepared: Prepared) -> Prepared | None:
    """The same call on the same operands, with further results after its own. None if it has no use for them."""
    (operation, options, operands), problem = stated, prepared.problem
    formula, steps = problem.formula, problem.formula.steps
    places = [place for place, step in enumerate(steps) if step.operation in STATISTICS and step.axes]
    if not all(steps[place].operation in ("sum", "mean") and steps[place].axes == (-1,) for place in places):
        return None
    if not any(set(formula.needed_by(steps[place].operands)).intersection(places) for place in places):
        return None
    if operation is not _FUSED or problem.shape[-1] < _SHORTEST_ROW or options[1] is not None:
        return None
    longer = Formula(steps, (*formula.results, *places), formula.argument_count, True)
    defaults = default_types(prepared.job, longer, problem.inputs)[len(formula.results) :]
    if not all(dtype.is_float for dtype in defaults):
        return None
    types = [output.view.dtype for output in problem.outputs if isinstance(output, Store)]
    widest = "f64" if any(dtype.bits == 64 for dtype in (*types, *defaults)) else "f32"
    types_asked = (*[dtype.name for dtype in types], *[widest] * len(places))
    _, options, _ = fused(longer, None, types_asked, problem.saturate, None, *operands)
    return prepare(operation, options, prepared.signature)
