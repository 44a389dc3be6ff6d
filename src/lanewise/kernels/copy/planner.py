"""The map family's entry points."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.formula.typed import ZERO, compute, move
from lanewise.ir import Schedule
from lanewise.kernels.copy.cutting import launches_of, writes_whole_bytes
from lanewise.kernels.copy.half_bytes import part_of_twin, plan_packing, unpacked_twin
from lanewise.kernels.copy.problem import Problem
from lanewise.kernels.kinds import kernels_for
from lanewise.kernels.temporaries import Temporaries


def plan_map(problem: Problem, traits: Traits) -> Schedule:
    if 0 in problem.outputs[0].shape:
        return Schedule()
    if min([view.dtype.bits for view in problem.outputs]) > 4 or writes_whole_bytes(problem):
        return Schedule(tuple(launches_of(problem, traits)))
    temporaries = Temporaries(plan_copy, traits)
    outputs = tuple([unpacked_twin(view, temporaries) if view.dtype.bits == 4 else view for view in problem.outputs])
    packing = [plan_packing(twin, view, traits) for twin, view in zip(outputs, problem.outputs) if twin is not view]
    return temporaries.around(Schedule.chain([plan_map(problem._replace(outputs=outputs), traits), *packing]))


def plan_copy(source: View, destination: View, traits: Traits) -> Schedule:
    """It converts if the types differ."""
    return plan_map(Problem(move(source.dtype, destination.dtype), (source,), (destination,)), traits)


def plan_zeros(view: View, traits: Traits) -> Schedule:
    return plan_map(Problem(compute(ZERO, (), (view.dtype,)), (), (view,)), traits)


def plan_concat(pieces: Sequence[Problem], whole: View, axis: int, traits: Traits) -> Schedule:
    """Each piece's output is a slice of `whole` along `axis`, in order, and its first input is its own array."""
    pieces = [piece for piece in pieces if 0 not in piece.outputs[0].shape]
    if whole.dtype.bits == 4 and not all(map(writes_whole_bytes, pieces)):
        temporaries = Temporaries(plan_copy, traits)
        twin = unpacked_twin(whole, temporaries)
        pieces = [piece._replace(outputs=(part_of_twin(piece.outputs[0], whole, twin),)) for piece in pieces]
        return temporaries.around(plan_concat(pieces, twin, axis, traits).then(plan_packing(twin, whole, traits)))
    launches = kernels_for("concat", traits).plan_join(pieces, whole, axis, traits) if len(pieces) > 1 else None
    return _one_by_one(pieces, traits) if launches is None else Schedule(tuple(launches))


def plan_split(pieces: Sequence[Problem], whole: View, axis: int, traits: Traits) -> Schedule:
    """Each piece's first input is a slice of `whole` along `axis`, in order, and its output is its own array."""
    pieces = [piece for piece in pieces if 0 not in piece.outputs[0].shape]
    launches = kernels_for("concat", traits).plan_part(pieces, whole, axis, traits) if len(pieces) > 1 else None
    return _one_by_one(pieces, traits) if launches is None else Schedule(tuple(launches))


def _one_by_one(pieces: Sequence[Problem], traits: Traits) -> Schedule:
    among = sum(piece.outputs[0].size for piece in pieces) if len(pieces) > 1 else 0
    schedule = Schedule.chain([plan_map(piece._replace(among=among), traits) for piece in pieces])
    if traits.kind == "gpu" and not schedule.scratch_bytes:
        return Schedule(tuple(kernels_for("copy", traits).merge_launches(schedule.launches, traits)))
    return schedule
