"""The sort family's entry points: from views to rows and strips, and on to the kernels of the device's kind."""

from __future__ import annotations

from typing import NamedTuple

from lanewise.core.dtypes import S32, S64, U4, UNSIGNED
from lanewise.core.traits import Traits
from lanewise.core.view import APART, Aliases, View, strided
from lanewise.ir import Schedule
from lanewise.kernels.copy.planner import plan_zeros
from lanewise.kernels.kinds import kernels_for
from lanewise.kernels.sort.gather import launch_gather
from lanewise.kernels.sort.problem import CACHED_LENGTH, Grouping, Segments, Sort, TopK, scratch_limit
from lanewise.kernels.sort.staging import Stage, in_parts, lone_strip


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
        fills = [plan_zeros(view, traits) for view in (offsets, run_count) if view]
        return Schedule(tuple(launch for fill in fills for launch in fill.launches))
    stage = Stage(0, traits)
    sort, group_count = _sort_problem(request.sort, stage, APART), None if run_count else offsets.size - 1
    problem = Grouping(sort, request.shift, lone_strip(offsets), group_count, run_count and lone_strip(run_count))
    return stage.around(kernels_for("sort", traits).plan_grouping(problem, traits))


def _scratch_limit(keys: View, indices: View | None, payload: View | None = None) -> int:
    return scratch_limit(keys.size, keys.dtype, indices and indices.dtype, payload and payload.dtype)


def _plan_sort(request: SortRequest, traits: Traits, aliases: Aliases) -> Schedule:
    if not request.keys.size:
        return Schedule()
    stage = Stage(request.axis, traits)
    if request.payload and request.payload.dtype.bytes not in (1, 2, 4, 8):
        return _plan_wide_pairs(request, stage, aliases)
    return stage.around(kernels_for("sort", traits).plan_sort(_sort_problem(request, stage, aliases), traits))


def _plan_topk(request: TopKRequest, traits: Traits, aliases: Aliases) -> Schedule:
    if not request.values.size:
        return Schedule()
    if aliases and not request.lengths:  # a result in place has the whole row
        sort = SortRequest(request.axis, request.descending, request.keys, request.values, request.indices)
        return _plan_sort(sort, traits, aliases)
    stage = Stage(request.axis, traits)
    keys = stage.copy_of(request.keys) if aliases else request.keys
    rows, (keys_strip, lengths), (values, indices) = stage.strips(
        [keys, request.lengths], [request.values, _kernel_indices(request.indices, keys, stage)]
    )
    assert keys_strip and values and indices
    k = request.values.shape[request.axis]
    problem = TopK(rows, keys_strip, k, values, indices, request.descending, request.is_sorted, lengths)
    return stage.around(kernels_for("sort", traits).plan_topk(problem, traits))


def _sort_problem(request: SortRequest, stage: Stage, aliases: Aliases) -> Sort:
    is_stable = bool(request.indices or request.payload)
    # A CPU reads the inputs again by the sorted indices, so it needs them set aside.
    is_short = not request.offsets and request.keys.shape[request.axis] <= CACHED_LENGTH
    sorts_in_place = not is_stable or is_short or stage.traits.kind == "gpu"

    def source(view: View | None, target: View | None) -> View | None:
        writers = {output for output, slot in aliases if view and slot == view.slot}
        if view is None or not writers:
            return view
        return target if sorts_in_place and target and writers == {target.slot} else stage.copy_of(view)

    keys, payload = source(request.keys, request.values), source(request.payload, request.sorted_payload)
    indices = request.indices and _kernel_indices(request.indices, request.keys, stage)
    rows, (keys_strip, payload_strip), outputs = stage.strips(
        [keys, payload and _as_bits(payload)],
        [request.values, indices, request.sorted_payload and _as_bits(request.sorted_payload)],
    )
    assert keys_strip
    segments = request.offsets and _segments(stage.plain(request.offsets))
    return Sort(rows, keys_strip, request.descending, outputs[0], outputs[1], payload_strip, outputs[2], segments)


def _segments(offsets: View) -> Segments:
    """A single offset stands for one empty segment."""
    strip = lone_strip(offsets)
    return Segments(strip, offsets.size - 1) if offsets.size > 1 else Segments(strip._replace(step=0), 1)


def _kernel_indices(indices: View, keys: View, stage: Stage) -> View:
    """A GPU's kernels write two types of index. A map converts to the others."""
    if indices.dtype in (S32, S64) or stage.traits.kind == "cpu":
        return indices
    return stage.stand_in_for(indices, S32 if keys.shape[stage.axis] <= 1 << 31 else S64)


def _as_bits(view: View) -> View:
    return view._replace(dtype=UNSIGNED[view.dtype.bits] if view.dtype.bits > 4 else U4)


def _plan_wide_pairs(request: SortRequest, stage: Stage, aliases: Aliases) -> Schedule:
    """A payload that is no single word is gathered by the sorted indices afterwards."""
    assert request.payload and request.sorted_payload
    shape, traits = request.keys.shape, stage.traits
    payload, sorted_payload = request.payload.as_words(), request.sorted_payload.as_words()
    if aliases or not _is_row_major(payload):
        payload = stage.copy_of(payload, is_axis_last=False)
    if not _is_row_major(sorted_payload):
        sorted_payload = stage.stand_in_for(sorted_payload, is_axis_last=False)
    indices = stage.temporary(S64, shape, is_axis_last=False)
    sort = _sort_problem(request._replace(indices=indices, payload=None, sorted_payload=None), stage, aliases)
    gather = launch_gather(indices, request.axis, payload, sorted_payload)
    return stage.around(kernels_for("sort", traits).plan_sort(sort, traits).then(Schedule((gather,))))


def _is_row_major(view: View) -> bool:
    return view.digits == strided(view.dtype, view.shape).digits
