"""Makes an indexed problem into ones that the kernel of rows can take, and hands each back to the router."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import TypeAlias

from lanewise.core.dtypes import F32, S64
from lanewise.core.promotion import ONEDNN
from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.formula.tracing import SCANS
from lanewise.ir import Schedule
from lanewise.kernels.indexed.duplicates import capacity_for, launch_last_occurrences
from lanewise.kernels.indexed.fanning import fanned_out
from lanewise.kernels.indexed.merging import with_merged_rows
from lanewise.kernels.indexed.moves import launch_moves
from lanewise.kernels.temporaries import Temporaries, is_temporary
from lanewise.problem import Joined, Output, Problem, QuantisedStore, Scalar, Split, Store, Typing, views_written
from lanewise.problem.maps import as_bits, copying, stores_of, terms_of, with_views

Router: TypeAlias = Callable[[Problem, Traits], Schedule]

# A CPU writes with one thread, in the order of the indices, unless each index brings so many bytes and all so many.
_LEAST_THREADED_ROW, _LEAST_THREADED_BYTES = 128, 1 << 19


def plan_beforehand(problem: Problem, traits: Traits, plan: Router) -> Schedule | None:
    """Of an indexed problem that first needs another shape or a temporary. None if it is ready as it is."""
    temporaries = Temporaries(lambda source, target, traits: plan(copying(source, target), traits), traits)
    if any(_has_other_shape(output, problem) for output in problem.outputs):
        return _plan_spreading(problem, traits, plan, temporaries)
    if 0 in problem.shape:
        return None
    written = {view.slot for view in problem.indexed_outputs}
    has_scans = any(step.operation in SCANS for step in problem.formula.steps)

    def readable(view: View) -> View:
        # An element is read even where none exists, and is then replaced.
        if view.lookup and not view.lookup.extent and not is_temporary(view):
            junk = temporaries.array(view.dtype, (1,), "a stand-in for an empty array")
            return junk.without_axes().spread(view.shape)._replace(lookup=view.lookup)
        if view.slot in written:
            return temporaries.copy_of(view, "what the indexed result held")
        return temporaries.copy_of(view, "an indexed input of a scan") if view.lookup and has_scans else view

    before: list[Schedule] = []

    def writable(view: View) -> View:
        if view.lookup and has_scans:
            return temporaries.stand_in_for(view, "an indexed result of a scan")
        if traits.kind != "cpu" or not view.lookup or not view.lookup.may_repeat:
            return view
        if prod(_index_shape(view)) == 1:
            return view._replace(lookup=view.lookup._replace(may_repeat=False))
        return view if _is_written_in_order(problem, view) else _without_duplicates(view, temporaries, before)

    ready = with_views(problem, read=readable, written=writable)
    return None if ready == problem else temporaries.around(Schedule.chain([*before, plan(ready, traits)]))


def plan_indexed(problem: Problem, traits: Traits) -> Schedule:
    """Of a problem that is ready, and whose inputs and outputs are plain."""
    from lanewise.kernels.rows.planner import plan_rows

    def plan_move(move: Problem) -> Schedule:
        views = [*terms_of(move)[0], *[store.view for store in stores_of(move)]]
        launch = launch_moves(views[0], views[1], traits) if traits.kind == "cpu" and len(views) == 2 else None
        return Schedule((launch,)) if launch else plan_rows(with_merged_rows(move), traits)

    if 0 in problem.shape:
        return plan_rows(problem, traits)
    if _is_move(problem):
        return Schedule.chain(list(map(plan_move, _in_bits(problem))))
    if traits.kind == "gpu" or not any(view.lookup and view.lookup.may_repeat for view in problem.indexed_outputs):
        problem = fanned_out(problem)
    return plan_rows(with_merged_rows(problem), traits)


def _has_other_shape(output: Output, problem: Problem) -> bool:
    """Whether an indexed result is reduced, or its values broadcast against it."""
    is_stored = isinstance(output, (Store, QuantisedStore))
    return is_stored and any(view.lookup and view.shape != problem.shape for view in views_written(output)[:1])


def _plan_spreading(problem: Problem, traits: Traits, plan: Router, temporaries: Temporaries) -> Schedule:
    """Values that fill several places are made again for each, from the cache, unless that would change them."""
    stores, rank = stores_of(problem), len(problem.shape)
    shape = stores[0].view.shape
    if all(store.view.shape == shape for store in stores) and not (problem.joined or problem.has_reduced_results):
        grown = {axis for axis in range(-rank, 0) if problem.shape[axis] != shape[axis]}
        if grown.isdisjoint(problem.axes_of_steps):
            return plan(with_views(problem, read=lambda view: view.spread(shape))._replace(shape=shape), traits)
    outputs, spreading = list(stores), []
    for at, store in enumerate(stores):
        if _has_other_shape(store, problem):
            dtype, axes = (store.view.dtype, store.axes) if isinstance(store, Store) else (F32, ())
            own = [1 if axis in axes else problem.shape[axis] for axis in range(-rank, 0)]
            values = temporaries.array(dtype, own, "values, before they go to an indexed result")
            outputs[at] = Store(values, store.default, axes=axes)
            final = store._replace(axes=()) if isinstance(store, Store) else store
            spreading.append(copying(values.spread(store.view.shape), store.view)._replace(outputs=(final,)))
    problems = [problem._replace(outputs=tuple(outputs)), *spreading]
    return temporaries.around(Schedule.chain([plan(each, traits) for each in problems]))


def _index_shape(view: View) -> list[int]:
    """The shape of the indices, with an extent of 1 along the array's own axes."""
    return [1 if digits[-1][1] else extent for extent, digits in zip(view.shape, view.digits)]


def _is_written_in_order(problem: Problem, view: View) -> bool:
    """Whether a single task, which goes along every axis from its start, is both right and fast enough."""
    counts, size = [extent for extent in _index_shape(view) if extent > 1], view.size * view.dtype.bytes
    is_cut = any(isinstance(part, (Joined, Split)) for part in (*problem.inputs, *problem.outputs))
    is_small = size < max(_LEAST_THREADED_BYTES, _LEAST_THREADED_ROW * prod(counts))
    return len(counts) == 1 and is_small and not (problem.needs_groups or is_cut)


def _without_duplicates(view: View, temporaries: Temporaries, before: list[Schedule]) -> View:
    assert view.lookup
    indices = view.lookup.indices
    for axis, extent in enumerate(_index_shape(view)):
        indices = indices.slice(axis, 0, extent)
    positions = temporaries.copy_of(indices, "the last of equal indices", dtype=S64)
    seen = temporaries.array(S64, (capacity_for(indices.size),), "the set of indices")
    before.append(Schedule((launch_last_occurrences(view, positions, seen),)))
    lookup = view.lookup._replace(
        indices=positions.spread(view.lookup.indices.shape),
        indexing=view.lookup.indexing._replace(masked=True),
        may_repeat=False,
    )
    return view._replace(lookup=lookup)


def _is_move(problem: Problem) -> bool:
    formula = problem.formula
    if problem.needs_groups or any(formula.steps[result].operation != "argument" for result in formula.results):
        return False
    sources = [problem.inputs[int(formula.steps[result].attribute)] for result in formula.results]
    return all(
        not isinstance(source, Scalar) and source.dtype is store.view.dtype
        for source, store in zip(sources, stores_of(problem))
    )


def _in_bits(problem: Problem) -> list[Problem]:
    """A move, in unsigned types. complex128 is pairs of words, which are moved apart if their fills differ."""
    rank, moved = len(problem.shape), with_views(problem, read=as_bits, written=as_bits)
    stores = tuple([Store(store.view, store.view.dtype) for store in stores_of(moved)])
    moved = moved._replace(shape=stores[0].view.shape, outputs=stores, typing=Typing(ONEDNN, {}))
    halves = [divmod(view.lookup.missing, 1 << 64) for view in moved.indexed_inputs if view.lookup]
    if len(moved.shape) == rank or all(high == low for high, low in halves):
        return [moved]
    parts = [partial(_part_of_pairs, place) for place in (0, 1)]
    return [with_views(moved, read=part, written=part)._replace(shape=(*problem.shape, 1)) for part in parts]


def _part_of_pairs(place: int, view: View) -> View:
    lookup = view.lookup and view.lookup._replace(missing=view.lookup.missing >> 64 * place)
    return view._replace(lookup=lookup).slice(len(view.shape) - 1, place, place + 1)
