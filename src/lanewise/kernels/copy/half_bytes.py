"""4-bit outputs in which two threads would share a byte. They are written to a temporary, and packed from there.

Rows of three share every third byte. The temporary is the output's *twin*: it has the same strides, and a byte for
each element. Packing it is a flat copy, in which each thread writes whole bytes:

    twin      a0  a1  a2  b0  b1  b2
    output    a1:a0   b0:a2   b2:b1
"""

from __future__ import annotations

from math import prod

from lanewise.core.dtypes import U4, U8
from lanewise.core.integers import round_up
from lanewise.core.traits import Traits
from lanewise.core.view import View, strided
from lanewise.formula.typed import move
from lanewise.ir import Schedule
from lanewise.kernels.copy.cutting import launches_of, writes_whole_bytes
from lanewise.kernels.temporaries import Temporaries
from lanewise.problem.maps import Map


def unpacked_twin(view: View, temporaries: Temporaries) -> View:
    start, stop = view.span()
    room = temporaries.array(U8, (2 * (stop - start),), "a 4-bit result, a byte an element")
    return view._replace(dtype=U8, slot=room.slot, misalignment=0, offset=room.offset + view.offset - 2 * start)


def part_of_twin(part: View, view: View, twin: View) -> View:
    """Where a slice of a view lies in the view's twin."""
    return part._replace(dtype=U8, slot=twin.slot, misalignment=0, offset=twin.offset + part.offset - view.offset)


def plan_packing(twin: View, view: View, traits: Traits) -> Schedule:
    problem = Map(move(U4, U4), (twin,), (view,))
    if not writes_whole_bytes(problem):
        # Only dense tensors have bytes that span two rows, and an odd count ends with half a byte of padding.
        count = prod(view.padded)
        source = strided(U8, (count,), slot=twin.slot, offset=twin.offset)
        flat = strided(U4, (count,), slot=view.slot, misalignment=view.misalignment, offset=view.offset)
        problem = problem._replace(inputs=(source,), outputs=(flat._replace(padded=(round_up(count, 2),)),))
    return Schedule(tuple(launches_of(problem, traits)))
