"""Arrays whose elements alternate in memory, as `x[..., ::2]` and `x[..., 1::2]` do in an interleaved RoPE.

Apart, each would be written element by element. Only a call's addresses tell that two arrays alternate. The second is
then restated from the first one's slot, where the kernel of rows sees it, and moves both in whole vectors.
"""

from __future__ import annotations

from itertools import permutations

from lanewise.core.view import Aliases, View
from lanewise.problem import Input, Problem, Scalar, Store
from lanewise.problem.maps import with_views

_MOST_CANDIDATES = 8  # among the inputs, and among the results. Each call tests every two


def may_alternate(problem: Problem) -> list[tuple[View, View]]:
    """Two inputs of a map, or two results, that alternate if the second starts an element further on."""
    if len(problem.inputs) < 2 and len(problem.outputs) < 2:
        return []
    if problem.needs_groups or not all(isinstance(output, Store) for output in problem.outputs) or problem.joined:
        return []
    results = [output.view for output in problem.outputs if isinstance(output, Store)]
    pairs: list[tuple[View, View]] = []
    for arrays in (problem.inputs, results):
        views = [view for view in arrays if isinstance(view, View) and _has_gaps(view)][:_MOST_CANDIDATES]
        pairs += [(a, b) for a, b in permutations(views, 2) if a.dtype is b.dtype and a.digits == b.digits]
    return pairs if pairs and (problem.is_indexed or all(map(_lies_along_rows, (*problem.inputs, *results)))) else []


def _lies_along_rows(given: Input) -> bool:
    """Any other operand is better left to the copy kernel, which can transpose it."""
    return isinstance(given, Scalar) or (isinstance(given, View) and (given.strides or (-1,))[-1] in (0, 1, 2))


def _has_gaps(view: View) -> bool:
    return not view.lookup and view.dtype.bits >= 8 and (view.strides or (0,))[-1] == 2


def with_pairs(problem: Problem, alternating: Aliases) -> Problem:
    restated: dict[View, View] = {}
    for first, second in may_alternate(problem):
        if (first.slot, second.slot) in alternating and first not in restated and second not in restated:
            restated |= {first: first, second: first._replace(offset=first.offset + 1)}

    def restate(view: View) -> View:
        return restated.get(view, view)

    return with_views(problem, read=restate, written=restate)
