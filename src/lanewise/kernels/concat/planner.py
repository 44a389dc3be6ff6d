"""Concat and split: by a fast path if one takes the pieces, and else as a copy for each."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.ir import Schedule
from lanewise.kernels.copy.cutting import writes_whole_bytes
from lanewise.kernels.copy.half_bytes import part_of_twin, plan_packing, unpacked_twin
from lanewise.kernels.copy.planner import plan_copy, plan_maps
from lanewise.kernels.temporaries import Temporaries
from lanewise.problem.maps import Map


def plan_concat(pieces: Sequence[Map], whole: View, axis: int, traits: Traits) -> Schedule:
    """Each piece's output is a slice of `whole` along `axis`, in order, and its first input is its own array."""
    pieces = [piece for piece in pieces if 0 not in piece.outputs[0].shape]
    if whole.dtype.bits == 4 and not all(map(writes_whole_bytes, pieces)):
        temporaries = Temporaries(plan_copy, traits)
        twin = unpacked_twin(whole, temporaries)
        pieces = [piece._replace(outputs=(part_of_twin(piece.outputs[0], whole, twin),)) for piece in pieces]
        return temporaries.around(plan_concat(pieces, twin, axis, traits).then(plan_packing(twin, whole, traits)))
    return _plan_pieces(pieces, whole, axis, traits, is_split=False)


def plan_split(pieces: Sequence[Map], whole: View, axis: int, traits: Traits) -> Schedule:
    """Each piece's first input is a slice of `whole` along `axis`, in order, and its output is its own array."""
    return _plan_pieces(
        [piece for piece in pieces if 0 not in piece.outputs[0].shape], whole, axis, traits, is_split=True
    )


def _plan_pieces(pieces: Sequence[Map], whole: View, axis: int, traits: Traits, is_split: bool) -> Schedule:
    if len(pieces) < 2:
        return plan_maps(pieces, traits)
    if traits.kind == "gpu":
        from lanewise.kernels.concat.gpu import planner as gpu

        launches = gpu.plan_join(pieces, whole, axis, traits, is_split)
    else:
        from lanewise.kernels.concat.cpu import planner as cpu

        launches = cpu.plan_join(pieces, whole, axis, traits, is_split)
    return plan_maps(pieces, traits) if launches is None else Schedule(tuple(launches))
