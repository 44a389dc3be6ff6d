"""The sort family's entry points: from views to rows, and on to the kernels of the device's kind."""

from __future__ import annotations

from lanewise.core.dtypes import S32, S64, U4, UNSIGNED
from lanewise.core.traits import Traits
from lanewise.core.view import APART, Aliases, Indexing, View
from lanewise.ir import Schedule
from lanewise.kernels.copy.planner import plan_zeros
from lanewise.kernels.indexed.planner import plan_indexed
from lanewise.kernels.sort.operands import RowFinder, in_parts, single_row
from lanewise.kernels.sort.problem import CACHED_LENGTH, Grouping, Segments, Sort, TopK, scratch_limit
from lanewise.problem import Problem, Runs, Selected
from lanewise.problem.maps import copying, terms_of

_SET_ASIDE = "a copy of an input that a result overwrites"


def plan_selected(problem: Problem, selected: Selected, traits: Traits, aliases: Aliases) -> Schedule:
    keys, payload = (*terms_of(problem)[0], None)[:2]
    assert keys is not None
    if selected.runs:
        return _plan_grouping(keys, selected, selected.runs, traits)

    def plan(keys: View, payload: View | None, *others: View | None) -> Schedule:
        part = selected._replace(keys=others[0], indices=others[1], values=others[2], lengths=others[3])
        return (
            _plan_topk(keys, part, traits, aliases) if part.is_top else _plan_sort(keys, payload, part, traits, aliases)
        )

    views = keys, payload, selected.keys, selected.indices, selected.values, selected.lengths
    most = scratch_limit(keys.size, keys.dtype, selected.indices and selected.indices.dtype, payload and payload.dtype)
    return in_parts(plan, views, selected.axis, most)


def _plan_for_device(rows: Sort | TopK | Grouping, traits: Traits) -> Schedule:
    """A process that uses one kind of device never imports the other's kernels."""
    if traits.kind == "gpu":
        from lanewise.kernels.sort.gpu.planner import plan_grouping, plan_sort, plan_topk
    else:
        from lanewise.kernels.sort.cpu.planner import plan_grouping, plan_sort, plan_topk
    if isinstance(rows, Sort):
        return plan_sort(rows, traits)
    return plan_topk(rows, traits) if isinstance(rows, TopK) else plan_grouping(rows, traits)


def _plan_grouping(keys: View, selected: Selected, runs: Runs, traits: Traits) -> Schedule:
    shift, offsets, run_count = runs
    if not keys.size:
        return Schedule.chain([plan_zeros(view, traits) for view in (offsets, run_count) if view])
    finder = RowFinder(0, traits)
    sort, group_count = _in_rows(keys, None, selected, finder, APART), None if run_count else offsets.size - 1
    grouping = Grouping(sort, shift, single_row(offsets), group_count, run_count and single_row(run_count))
    return finder.temporaries.around(_plan_for_device(grouping, traits))


def _plan_sort(keys: View, payload: View | None, selected: Selected, traits: Traits, aliases: Aliases) -> Schedule:
    if not keys.size:
        return Schedule()
    finder = RowFinder(selected.axis, traits)
    if payload and payload.dtype.bytes not in (1, 2, 4, 8):
        return _plan_wide_pairs(keys, payload, selected, finder, aliases)
    return finder.temporaries.around(_plan_for_device(_in_rows(keys, payload, selected, finder, aliases), traits))


def _plan_topk(keys: View, selected: Selected, traits: Traits, aliases: Aliases) -> Schedule:
    assert selected.keys and selected.indices
    if not selected.keys.size:
        return Schedule()
    if aliases and not selected.lengths:  # a result in place has the whole row
        return _plan_sort(keys, None, selected, traits, aliases)
    finder = RowFinder(selected.axis, traits)
    keys = finder.copy_of(keys, _SET_ASIDE) if aliases else keys
    rows, (key_rows, lengths), (values, indices) = finder.rows(
        [keys, selected.lengths], [selected.keys, _kernel_indices(selected.indices, keys, finder)]
    )
    assert key_rows and values and indices
    k = selected.keys.shape[selected.axis]
    top = TopK(rows, key_rows, k, values, indices, selected.descending, selected.is_sorted, lengths)
    return finder.temporaries.around(_plan_for_device(top, traits))


def _in_rows(keys: View, payload: View | None, selected: Selected, finder: RowFinder, aliases: Aliases) -> Sort:
    is_stable = bool(selected.indices or payload)
    # A CPU reads the inputs again by the sorted indices, so it needs them set aside.
    is_short = not selected.segments and keys.shape[selected.axis] <= CACHED_LENGTH
    sorts_in_place = not is_stable or is_short or finder.traits.kind == "gpu"

    def source(view: View, target: View | None) -> View:
        writers = {output for output, slot in aliases if slot == view.slot}
        if not writers:
            return view
        return target if sorts_in_place and target and writers == {target.slot} else finder.copy_of(view, _SET_ASIDE)

    inputs = [source(keys, selected.keys), payload and _as_bits(source(payload, selected.values))]
    indices = selected.indices and _kernel_indices(selected.indices, keys, finder)
    rows, (key_rows, payload_rows), outputs = finder.rows(
        inputs, [selected.keys, indices, selected.values and _as_bits(selected.values)]
    )
    assert key_rows
    segments = selected.segments and _segments(selected.segments)
    return Sort(rows, key_rows, selected.descending, outputs[0], outputs[1], payload_rows, outputs[2], segments)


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


def _plan_wide_pairs(keys: View, payload: View, selected: Selected, finder: RowFinder, aliases: Aliases) -> Schedule:
    """A payload that is no single word is gathered by the sorted indices afterwards."""
    assert selected.values
    shape, traits = keys.shape, finder.traits
    payload, sorted_payload = payload.as_words(), selected.values.as_words()
    if aliases or payload.strides is None:
        payload = finder.temporaries.copy_of(payload, "a row-major copy of the values")
    indices = finder.temporaries.array(S64, shape, "the indices by which the values are gathered")
    sort = _in_rows(keys, None, selected._replace(indices=indices, values=None), finder, aliases)
    gathered = payload.along(selected.axis, indices.insert_axis(len(shape)), Indexing((selected.axis,), is_along=True))
    gather = plan_indexed(copying(gathered, sorted_payload), traits)
    return finder.temporaries.around(_plan_for_device(sort, traits).then(gather))
