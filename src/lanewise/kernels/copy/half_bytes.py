"""4-bit outputs in which two threads would share a byte. Those elements go through the scratch, a byte each."""

from __future__ import annotations

from math import prod

from lanewise.core.dtypes import U4, U8
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.space import normalise
from lanewise.core.traits import Traits
from lanewise.core.view import ALIGNMENT, SCRATCH, View, strided
from lanewise.formula.typed import move
from lanewise.ir import Launch, Schedule
from lanewise.kernels.copy.cutting import launches_of, sliced, writes_whole_bytes
from lanewise.kernels.copy.problem import Problem

# A GPU writes odd rows in place if they are this long, and the array this large: mending their ends takes two launches
# more than a second pass. From bf16, rows of 185 take 1.57 x a copy in place and 1.80 in two passes, but rows of
# 73 take 2.44 and 1.99.
MENDED_ROW_ELEMENTS, MENDED_ELEMENTS = 160, 1 << 23


def in_place_and_mended(problem: Problem, traits: Traits) -> Schedule | None:
    """For one dense 4-bit output with long, odd rows. A GPU's kernel skips the half bytes at the ends of its runs.

    The rows' first and last elements go to the scratch, a byte each, and are packed from there.
    """
    output, *others = problem.outputs
    strides = output.strides
    if others or not strides or output.padded != output.shape:
        return None
    axis = min(range(len(strides)), key=lambda axis: (output.shape[axis] == 1, strides[axis]))
    length, (start, stop) = output.shape[axis], output.span()
    is_dense = stop - start == ceil_divide(output.size, 2) and output.offset % 2 == 0
    if not is_dense or length % 2 == 0 or length < MENDED_ROW_ELEMENTS or output.size < MENDED_ELEMENTS:
        return None
    if normalise([output, *problem.inputs]).modes[0].extent % length:  # then the kernel's runs also end inside the rows
        return None
    rows, ends = output.size // length, []
    for end, index in enumerate((0, length - 1)):
        column = sliced(problem, axis, index, index + 1)
        kept = strided(U8, column.outputs[0].shape, [stride // length * 2 for stride in strides], SCRATCH, offset=end)
        ends += launches_of(column._replace(outputs=(kept,)), traits)

    def shared(view: View, first: int, step: int) -> View:
        """Pairs: the end of an even row and the start of the next, which after the last row is padding."""
        digits = ((2, 1), (ceil_divide(rows, 2), step))
        return view._replace(shape=(rows,), digits=(digits,), padded=(round_up(rows, 2),), starts=(0,), offset=first)

    mending = Problem(move(U4, U4), (shared(kept, 1, 4),), (shared(output, output.offset + length - 1, 2 * length),))
    launches = (*ends, *launches_of(problem, traits), *launches_of(mending, traits))
    return Schedule(launches, round_up(2 * rows + 2, ALIGNMENT))


def in_scratch(view: View, shift: int) -> View:
    return view._replace(dtype=U8, slot=SCRATCH, misalignment=0, offset=view.offset + shift)


def unpacked_twin(view: View, scratch: int) -> tuple[View, int]:
    """A 4-bit view's twin with a byte an element, behind `scratch` bytes; and the scratch that both take."""
    start, stop = view.span()
    return in_scratch(view, scratch - 2 * start), scratch + round_up(2 * (stop - start), ALIGNMENT)


def plan_packing(unpacked: View, view: View, traits: Traits) -> list[Launch]:
    problem = Problem(move(U4, U4), (unpacked,), (view,))
    if not writes_whole_bytes(problem):
        # Only dense tensors have bytes that span two rows, and an odd count ends with half a byte of padding.
        count = prod(view.padded)
        source = strided(U8, (count,), slot=SCRATCH, offset=unpacked.offset)
        flat = strided(U4, (count,), slot=view.slot, misalignment=view.misalignment, offset=view.offset)
        problem = problem._replace(inputs=(source,), outputs=(flat._replace(padded=(round_up(count, 2),)),))
    return launches_of(problem, traits)
