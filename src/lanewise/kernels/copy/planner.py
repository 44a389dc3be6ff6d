"""The map family's entry points."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.formula.typed import ZERO, compute, move
from lanewise.ir import Launch, Schedule
from lanewise.kernels.copy.cutting import launches_of, writes_whole_bytes
from lanewise.kernels.copy.half_bytes import in_place_and_mended, in_scratch, plan_packing, unpacked_twin
from lanewise.kernels.copy.problem import Problem
from lanewise.kernels.kinds import kernels_for


def plan_map(problem: Problem, traits: Traits) -> Schedule:
    if 0 in problem.outputs[0].shape:
        return Schedule()
    if min([view.dtype.bits for view in problem.outputs]) > 4 or writes_whole_bytes(problem):
        return Schedule(tuple(launches_of(problem, traits)))
    if traits.kind == "gpu" and (mended := in_place_and_mended(problem, traits)):
        return mended
    # Two threads would share a byte, so 4-bit outputs are first written an element to a byte.
    packing: list[Launch] = []
    outputs, scratch = [], 0
    for view in problem.outputs:
        if view.dtype.bits == 4:
            unpacked, scratch = unpacked_twin(view, scratch)
            packing += plan_packing(unpacked, view, traits)
            view = unpacked
        outputs.append(view)
    return Schedule((*launches_of(problem._replace(outputs=tuple(outputs)), traits), *packing), scratch)


def plan_copy(source: View, destination: View, traits: Traits) -> Schedule:
    """It converts if the types differ."""
    return plan_map(Problem(move(source.dtype, destination.dtype), (source,), (destination,)), traits)


def plan_zeros(view: View, traits: Traits) -> Schedule:
    return plan_map(Problem(compute(ZERO, (), (view.dtype,)), (), (view,)), traits)


def plan_concat(pieces: Sequence[Problem], whole: View, axis: int, traits: Traits) -> Schedule:
    """Each piece's output is a slice of `whole` along `axis`, in order, and its first input is its own array."""
    pieces = [piece for piece in pieces if 0 not in piece.outputs[0].shape]
    if whole.dtype.bits == 4 and not all(map(writes_whole_bytes, pieces)):
        unpacked, scratch = unpacked_twin(whole, 0)
        shift = unpacked.offset - whole.offset
        pieces = [piece._replace(outputs=tuple(in_scratch(view, shift) for view in piece.outputs)) for piece in pieces]
        joined = plan_concat(pieces, unpacked, axis, traits)
        return joined.then(Schedule(tuple(plan_packing(unpacked, whole, traits)), scratch))
    launches = kernels_for("concat", traits).plan_join(pieces, whole, axis, traits) if len(pieces) > 1 else None
    return _one_by_one(pieces, traits) if launches is None else Schedule(tuple(launches))


def plan_split(pieces: Sequence[Problem], whole: View, axis: int, traits: Traits) -> Schedule:
    """Each piece's first input is a slice of `whole` along `axis`, in order, and its output is its own array."""
    pieces = [piece for piece in pieces if 0 not in piece.outputs[0].shape]
    launches = kernels_for("concat", traits).plan_part(pieces, whole, axis, traits) if len(pieces) > 1 else None
    return _one_by_one(pieces, traits) if launches is None else Schedule(tuple(launches))


def _one_by_one(pieces: Sequence[Problem], traits: Traits) -> Schedule:
    among = sum(piece.outputs[0].size for piece in pieces) if len(pieces) > 1 else 0
    schedules = [plan_map(piece._replace(among=among), traits) for piece in pieces]
    launches = [launch for schedule in schedules for launch in schedule.launches]
    scratch = max((schedule.scratch_bytes for schedule in schedules), default=0)
    if traits.kind == "gpu" and not scratch:
        launches = kernels_for("copy", traits).merge_launches(launches, traits)
    return Schedule(tuple(launches), scratch)
