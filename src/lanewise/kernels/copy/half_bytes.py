"""4-bit outputs in which two threads would share a byte. They are written to a temporary, and packed from there.

Rows of three share every third byte. The temporary is the output's *twin*: it has the same strides, and a byte for
each element. Packing it is a flat copy, in which each thread writes whole bytes:

    twin      a0  a1  a2  b0  b1  b2
    output    a1:a0   b0:a2   b2:b1
"""

from __future__ import annotations

from math import prod

from lanewise.core.dtypes import U4, U8
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.space import normalise
from lanewise.core.traits import Traits
from lanewise.core.view import View, strided
from lanewise.formula.typed import move
from lanewise.ir import Schedule
from lanewise.kernels.copy.cutting import launches_of, sliced, writes_whole_bytes
from lanewise.kernels.temporaries import Temporaries
from lanewise.problem.maps import Map

# A GPU writes odd rows in place if they are this long, and the array this large, since their ends take two launches
# more than a second pass. On an H100, from bf16, rows of 185 take 1.57 x a copy in place and 1.80 in two passes, and
# rows of 73 take 2.44 and 1.99. A transposition of 4-bit elements into long rows takes 2.3 and 3.5.
IN_PLACE_ROW_ELEMENTS, IN_PLACE_ELEMENTS = 160, 1 << 23


def plan_odd_rows(problem: Map, temporaries: Temporaries, traits: Traits) -> Schedule | None:
    """For one dense output with long, odd rows. A GPU's kernel skips the half bytes at the ends of its runs.

    Only the rows' first and last elements go to a temporary, and the bytes that they share are packed from there.
    """
    output, *others = problem.outputs
    strides = output.strides
    if others or not strides or output.padded != output.shape or output.size < IN_PLACE_ELEMENTS:
        return None
    axis = min(range(len(strides)), key=lambda axis: (output.shape[axis] == 1, strides[axis]))
    length, (start, stop) = output.shape[axis], output.span()
    is_dense = stop - start == ceil_divide(output.size, 2) and output.offset % 2 == 0
    if not is_dense or length % 2 == 0 or length < IN_PLACE_ROW_ELEMENTS:
        return None
    if normalise([output, *problem.inputs]).modes[0].extent % length:  # then the kernel's runs also end inside the rows
        return None
    rows, launches = output.size // length, []
    ends = temporaries.array(U8, (2 * rows + 2,), "the ends of odd 4-bit rows, a byte an element")
    for end, index in enumerate((0, length - 1)):
        column, steps = sliced(problem, axis, index, index + 1), [stride // length * 2 for stride in strides]
        kept = strided(U8, column.outputs[0].shape, steps, ends.slot, offset=ends.offset + end)
        launches += launches_of(column._replace(outputs=(kept,)), traits)

    def shared(view: View, first: int, step: int) -> View:
        """Pairs: the end of an even row and the start of the next, which after the last row is padding."""
        digits = (((2, 1), (ceil_divide(rows, 2), step)),)
        first += view.offset
        return view._replace(shape=(rows,), digits=digits, padded=(round_up(rows, 2),), starts=(0,), offset=first)

    packing = Map(move(U4, U4), (shared(ends, 1, 4),), (shared(output, length - 1, 2 * length),))
    return Schedule((*launches, *launches_of(problem, traits), *launches_of(packing, traits)))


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
