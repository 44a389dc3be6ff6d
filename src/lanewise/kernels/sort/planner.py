"""The sort family's entry points: from views to rows, and on to the kernels of the device's kind."""

from __future__ import annotations

from typing import NamedTuple

from lanewise.core.dtypes import S32, S64, U4, UNSIGNED
from lanewise.core.traits import Traits
from lanewise.core.view import APART, Aliases, View, strided
from lanewise.ir import Schedule
from lanewise.kernels.copy.planner import plan_zeros
from lanewise.kernels.kinds import kernels_for
from lanewise.kernels.sort.gather import launch_gather
from lanewise.kernels.sort.operands import RowFinder, in_parts, single_row
from lanewise.kernels.sort.problem import CACHED_LENGTH, Grouping, Segments, Sort, TopK, scratch_limit

_SET_ASIDE = "a copy of an input that a result overwrites"


class SortRequest(NamedTuple):
    """`Sort` in views of one shape. Payloads have any type, and indices any integer type that holds them."""

    axis: int
    descending: bool
    keys: View
    values: View | None = None
    indices: View | None = None
    payload: View | None = None
    sorted_payload: View | None = None
    offsets: View | None = None


class TopKRequest(NamedTuple):
    axis: int
    descending: bool
    is_sorted: bool
    keys: View
    values: View
    indices: View
    lengths: View | None = None  # with an extent of 1 along the axis


class GroupingRequest(NamedTuple):
    sort: SortRequest
    shift: int
    offsets: View
    run_count: View | None  # None if the offsets are indexed by the group


def plan_sort(request: SortRequest, traits: Traits, aliases: Aliases = APART) -> Schedule:
    def plan(keys: View, *others: View | None) -> Schedule:
        return _plan_sort(SortRequest(request.axis, request.descending, keys, *others), traits, aliases)

    return in_parts(plan, request[2:], request.axis, _scratch_limit(request.keys, request.indices, request.payload))


def plan_topk(request: TopKRequest, traits: Traits, aliases: Aliases = APART) -> Schedule:
    def plan(*views: View) -> Schedule:
        return _plan_topk(TopKRequest(request.axis, request.descending, request.is_sorted, *views), traits, aliases)

    return in_parts(plan, request[3:], request.axis, _scratch_limit(request.keys, request.indices))


def plan_grouping(request: GroupingRequest, traits: Traits) -> Schedule:
    offsets, run_count = request.offsets, request.run_count
    if not request.sort.keys.size:
        return Schedule.chain([plan_zeros(view, traits) for view in (offsets, run_count) if view])
    finder = RowFinder(0, traits)
    sort, group_count = _sort_problem(request.sort, finder, APART), None if run_count else offsets.size - 1
    problem = Grouping(sort, request.shift, single_row(offsets), group_count, run_count and single_row(run_count))
    return finder.temporaries.around(kernels_for("sort", traits).plan_grouping(problem, traits))


def _scratch_limit(keys: View, indices: View | None, payload: View | None = None) -> int:
    return scratch_limit(keys.size, keys.dtype, indices and indices.dtype, payload and payload.dtype)


def _plan_sort(request: SortRequest, traits: Traits, aliases: Aliases) -> Schedule:
    if not request.keys.size:
        return Schedule()
    finder = RowFinder(request.axis, traits)
    if request.payload and request.payload.dtype.bytes not in (1, 2, 4, 8):
        return _plan_wide_pairs(request, finder, aliases)
    return finder.temporaries.around(
        kernels_for("sort", traits).plan_sort(_sort_problem(request, finder, aliases), traits)
    )


def _plan_topk(request: TopKRequest, traits: Traits, aliases: Aliases) -> Schedule:
    if not request.values.size:
        return Schedule()
    if aliases and not request.lengths:  # a result in place has the whole row
        sort = SortRequest(request.axis, request.descending, request.keys, request.values, request.indices)
        return _plan_sort(sort, traits, aliases)
    finder = RowFinder(request.axis, traits)
    keys = finder.copy_of(request.keys, _SET_ASIDE) if aliases else request.keys
    rows, (key_rows, lengths), (values, indices) = finder.rows(
        [keys, request.lengths], [request.values, _kernel_indices(request.indices, keys, finder)]
    )
    assert key_rows and values and indices
    k = request.values.shape[request.axis]
    problem = TopK(rows, key_rows, k, values, indices, request.descending, request.is_sorted, lengths)
    return finder.temporaries.around(kernels_for("sort", traits).plan_topk(problem, traits))


def _sort_problem(request: SortRequest, finder: RowFinder, aliases: Aliases) -> Sort:
    is_stable = bool(request.indices or request.payload)
    # A CPU reads the inputs again by the sorted indices, so it needs them set aside.
    is_short = not request.offsets and request.keys.shape[request.axis] <= CACHED_LENGTH
    sorts_in_place = not is_stable or is_short or finder.traits.kind == "gpu"

    def source(view: View | None, target: View | None) -> View | None:
        writers = {output for output, slot in aliases if view and slot == view.slot}
        if view is None or not writers:
            return view
        return target if sorts_in_place and target and writers == {target.slot} else finder.copy_of(view, _SET_ASIDE)

    keys, payload = source(request.keys, request.values), source(request.payload, request.sorted_payload)
    indices = request.indices and _kernel_indices(request.indices, request.keys, finder)
    rows, (key_rows, payload_rows), outputs = finder.rows(
        [keys, payload and _as_bits(payload)],
        [request.values, indices, request.sorted_payload and _as_bits(request.sorted_payload)],
    )
    assert key_rows
    segments = request.offsets and _segments(request.offsets)
    return Sort(rows, key_rows, request.descending, outputs[0], outputs[1], payload_rows, outputs[2], segments)


def _segments(offsets: View) -> Segments:
    """A single offset stands for one empty segment."""
    row = single_row(offsets)
    return Segments(row, offsets.size - 1) if offsets.size > 1 else Segments(row._replace(step=0), 1)


def _kernel_indices(indices: View, keys: View, finder: RowFinder) -> View:
    """A GPU's kernels write two types of index. A copy converts to the others."""
    if indices.dtype in (S32, S64) or finder.traits.kind == "cpu":
        return indices
    return finder.stand_in_for(
        indices, "indices before they are converted", S32 if keys.shape[finder.axis] <= 1 << 31 else S64
    )


def _as_bits(view: View) -> View:
    return view._replace(dtype=UNSIGNED[view.dtype.bits] if view.dtype.bits > 4 else U4)


def _plan_wide_pairs(request: SortRequest, finder: RowFinder, aliases: Aliases) -> Schedule:
    """A payload that is no single word is gathered by the sorted indices afterwards."""
    assert request.payload and request.sorted_payload
    shape, traits = request.keys.shape, finder.traits
    payload, sorted_payload = request.payload.as_words(), request.sorted_payload.as_words()
    if aliases or not _is_row_major(payload):
        payload = finder.temporaries.copy_of(payload, "a row-major copy of the values")
    if not _is_row_major(sorted_payload):
        sorted_payload = finder.temporaries.stand_in_for(sorted_payload, "the sorted values in row-major order")
    indices = finder.temporaries.array(S64, shape, "the indices by which the values are gathered")
    sort = _sort_problem(request._replace(indices=indices, payload=None, sorted_payload=None), finder, aliases)
    gather = launch_gather(indices, request.axis, payload, sorted_payload)
    return finder.temporaries.around(kernels_for("sort", traits).plan_sort(sort, traits).then(Schedule((gather,))))


def _is_row_major(view: View) -> bool:
    return view.digits == strided(view.dtype, view.shape).digits
