"""The map family's entry points. What would complicate every kernel is settled here, by splitting a problem."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd, prod

from lanewise.core.dtypes import U4, U8
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.traits import SECTOR_BITS, Traits
from lanewise.core.view import ALIGNMENT, SCRATCH, View, strided
from lanewise.ir import Launch, Schedule
from lanewise.kernels.kinds import kernels_for
from lanewise.kernels.map.computation import ZERO, compute, move
from lanewise.kernels.map.problem import Problem
from lanewise.kernels.map.space import normalise

# Below this many elements, finding a ragged block's elements one by one costs less than a second launch.
SPLIT_ELEMENTS = 1 << 18
# On a GPU, shorter rows of the output are not split inside a sector. Rows of 230 bytes take 1.21 x a copy whole, and
# 2.88 split.
SPLIT_ROW_BYTES = 2048
# Unless the axis is the innermost, where lanes that read from as many blocks are dearer still. From blocks to channels
# last, 1445 channels of bytes take 1.14 split and 5.1 whole, and 172 take 2.3 and 1.3. Wider elements need more.
SPLIT_CHANNELS = 200
# On a GPU, odd rows of 4-bit elements are written in place if mending their ends is cheaper than a second pass. Rows of
# 185 from bf16 take 1.57 so and 1.80 otherwise, and rows of 73 take 2.44 and 1.99. It costs two more launches.
MENDED_ROW_ELEMENTS, MENDED_ELEMENTS = 160, 1 << 23


def plan_map(problem: Problem, traits: Traits) -> Schedule:
    if 0 in problem.outputs[0].shape:
        return Schedule()
    if min([view.dtype.bits for view in problem.outputs]) > 4 or _writes_whole_bytes(problem):
        return Schedule(tuple(_launches(problem, traits)))
    if traits.kind == "gpu" and (mended := _in_place_and_mended(problem, traits)):
        return mended
    # Two threads would share a byte, so 4-bit outputs are first written an element to a byte.
    packing: list[Launch] = []
    outputs, scratch = [], 0
    for view in problem.outputs:
        if view.dtype.bits == 4:
            unpacked, scratch = _unpacked(view, scratch)
            packing += _pack(unpacked, view, traits)
            view = unpacked
        outputs.append(view)
    return Schedule((*_launches(problem._replace(outputs=tuple(outputs)), traits), *packing), scratch)


def plan_copy(source: View, destination: View, traits: Traits) -> Schedule:
    """It converts if the types differ."""
    return plan_map(Problem(move(source.dtype, destination.dtype), (source,), (destination,)), traits)


def plan_zeros(view: View, traits: Traits) -> Schedule:
    return plan_map(Problem(compute(ZERO, (), (view.dtype,)), (), (view,)), traits)


def plan_concat(pieces: Sequence[Problem], whole: View, axis: int, traits: Traits) -> Schedule:
    """Each piece's output is a slice of `whole` along `axis`, in order, and its first input is its own array."""
    pieces = [piece for piece in pieces if 0 not in piece.outputs[0].shape]
    if whole.dtype.bits == 4 and not all(map(_writes_whole_bytes, pieces)):
        unpacked, scratch = _unpacked(whole, 0)
        shift = unpacked.offset - whole.offset
        pieces = [piece._replace(outputs=tuple(_in_scratch(view, shift) for view in piece.outputs)) for piece in pieces]
        joined = plan_concat(pieces, unpacked, axis, traits)
        return joined.then(Schedule(tuple(_pack(unpacked, whole, traits)), scratch))
    launches = kernels_for("map", traits).plan_join(pieces, whole, axis, traits) if len(pieces) > 1 else None
    return _one_by_one(pieces, traits) if launches is None else Schedule(tuple(launches))


def plan_split(pieces: Sequence[Problem], whole: View, axis: int, traits: Traits) -> Schedule:
    """Each piece's first input is a slice of `whole` along `axis`, in order, and its output is its own array."""
    pieces = [piece for piece in pieces if 0 not in piece.outputs[0].shape]
    launches = kernels_for("map", traits).plan_part(pieces, whole, axis, traits) if len(pieces) > 1 else None
    return _one_by_one(pieces, traits) if launches is None else Schedule(tuple(launches))


def _one_by_one(pieces: Sequence[Problem], traits: Traits) -> Schedule:
    among = sum(piece.outputs[0].size for piece in pieces) if len(pieces) > 1 else 0
    schedules = [plan_map(piece._replace(among=among), traits) for piece in pieces]
    launches = [launch for schedule in schedules for launch in schedule.launches]
    scratch = max((schedule.scratch_bytes for schedule in schedules), default=0)
    if traits.kind == "gpu" and not scratch:
        launches = kernels_for("map", traits).merge_launches(launches, traits)
    return Schedule(tuple(launches), scratch)


def _launches(problem: Problem, traits: Traits) -> list[Launch]:
    plan_launches = kernels_for("map", traits).plan_launches
    parts = _with_equal_padding(problem) if len(problem.outputs) > 1 else (problem,)
    pieces = [piece for part in parts for piece in _with_whole_blocks(part, traits)]
    return [launch for piece in pieces for launch in plan_launches(piece, traits)]


def _with_equal_padding(problem: Problem) -> Iterator[Problem]:
    """One kernel walks one padded shape. Outputs that disagree on it get their zeros from launches of their own."""
    if all(view.padded == problem.outputs[0].padded for view in problem.outputs[1:]):
        yield problem
        return
    yield problem._replace(outputs=tuple(view._replace(padded=view.shape) for view in problem.outputs))
    for view in problem.outputs:
        full = view._replace(shape=view.padded)
        for axis, (extent, padded) in enumerate(zip(view.shape, view.padded)):
            if extent < padded:
                yield Problem(compute(ZERO, (), (view.dtype.raw,)), (), (full.slice(axis, extent, padded),))


def _with_whole_blocks(problem: Problem, traits: Traits) -> Iterator[Problem]:
    """Cut off a ragged last block, so that the rest of its axis has plain strides and can be tiled."""
    leader = problem.outputs[0]
    blocked = [
        (axis, prod([size for size, _ in digits[:-1]]))
        for view in (*problem.outputs, *problem.inputs)
        for axis, digits in enumerate(view.digits)
        if len(digits) > 1 and view.starts[axis] == 0
    ]
    for axis, block in blocked if blocked and leader.size >= SPLIT_ELEMENTS else ():
        extent = leader.shape[axis]
        seam = extent - extent % block
        if leader.padded[axis] % block and 0 < seam < extent and not _shares_lines(leader, axis, seam, traits):
            parts = [_sliced(problem, axis, start, stop) for start, stop in ((0, seam), (seam, extent))]
            if leader.dtype.bits > 4 or all(map(_writes_whole_bytes, parts)):
                for part in parts:
                    yield from _with_whole_blocks(part, traits)
                return
    yield problem


def _sliced(problem: Problem, axis: int, start: int, stop: int) -> Problem:
    inputs, outputs = (
        tuple(view.slice(axis, start, stop) for view in views) for views in (problem.inputs, problem.outputs)
    )
    return problem._replace(inputs=inputs, outputs=outputs)


def _shares_lines(output: View, axis: int, seam: int, traits: Traits) -> bool:
    """Whether launches on the two sides of a seam would each write parts of many of the same cache lines."""
    ((size, stride), *blocks), extent = output.digits[axis], output.shape[axis]
    if len(blocks) == 1 and seam % size == 0:  # the seam lies between the output's own blocks
        (_, stride), blocks, seam, extent = blocks[0], [], seam // size, ceil_divide(extent, size)
    if blocks:
        return abs(stride) == 1
    if traits.kind != "gpu":  # a CPU would find the elements one by one, in ten times as long
        return False
    if abs(stride) == 1:
        return extent < SPLIT_CHANNELS * output.dtype.bytes
    seam_bits, row_bits = (abs(stride) * output.dtype.bits * index for index in (seam, extent))
    return row_bits < SPLIT_ROW_BYTES * 8 and gcd(seam_bits, row_bits) % SECTOR_BITS != 0


def _writes_whole_bytes(problem: Problem) -> bool:
    """Whether all outputs have 4 bits and lie alike, with the two halves of each byte side by side in mode 0."""
    leader = problem.outputs[0]
    if any(view._replace(dtype=leader.dtype, slot=leader.slot) != leader for view in problem.outputs):
        return False
    space = normalise([*problem.outputs, *problem.inputs])
    first, *others = space.modes
    return (
        all(view.dtype.bits == 4 for view in problem.outputs)
        and first.strides[0] == 1
        and not any(number % 2 for number in (first.extent, space.bases[0], *(mode.strides[0] for mode in others)))
        and not any(fold.column == 0 for fold in space.folds)
    )


def _in_place_and_mended(problem: Problem, traits: Traits) -> Schedule | None:
    """For one dense 4-bit output with long, odd rows. A GPU's kernel leaves out the bytes that two rows share.

    The rows' first and last elements go to the scratch, a byte each, and are packed from there.
    """
    output, *others = problem.outputs
    strides = output.strides
    if others or strides is None or output.padded != output.shape:
        return None
    axis = min(range(len(strides)), key=lambda axis: (output.shape[axis] == 1, strides[axis]))
    length, (start, stop) = output.shape[axis], output.span()
    is_dense = stop - start == ceil_divide(output.size, 2) and output.offset % 2 == 0
    if not is_dense or length % 2 == 0 or length < MENDED_ROW_ELEMENTS or output.size < MENDED_ELEMENTS:
        return None
    rows, ends = output.size // length, []
    for end, index in enumerate((0, length - 1)):
        column = _sliced(problem, axis, index, index + 1)
        kept = strided(U8, column.outputs[0].shape, [stride // length * 2 for stride in strides], SCRATCH, offset=end)
        ends += _launches(column._replace(outputs=(kept,)), traits)

    def shared(view: View, first: int, step: int) -> View:
        """Pairs: the end of an even row and the start of the next, which after the last row is padding."""
        digits = ((2, 1), (ceil_divide(rows, 2), step))
        return view._replace(shape=(rows,), digits=(digits,), padded=(round_up(rows, 2),), starts=(0,), offset=first)

    mending = Problem(move(U4, U4), (shared(kept, 1, 4),), (shared(output, output.offset + length - 1, 2 * length),))
    launches = (*ends, *_launches(problem, traits), *_launches(mending, traits))
    return Schedule(launches, round_up(2 * rows + 2, ALIGNMENT))


def _in_scratch(view: View, shift: int) -> View:
    return view._replace(dtype=U8, slot=SCRATCH, misalignment=0, offset=view.offset + shift)


def _unpacked(view: View, scratch: int) -> tuple[View, int]:
    """A 4-bit view's twin with a byte an element, behind `scratch` bytes; and the scratch that both take."""
    start, stop = view.span()
    return _in_scratch(view, scratch - 2 * start), scratch + round_up(2 * (stop - start), ALIGNMENT)


def _pack(unpacked: View, view: View, traits: Traits) -> list[Launch]:
    problem = Problem(move(U4, U4), (unpacked,), (view,))
    if not _writes_whole_bytes(problem):
        # Only dense tensors have bytes that span two rows, and an odd count ends with half a byte of padding.
        count = prod(view.padded)
        source = strided(U8, (count,), slot=SCRATCH, offset=unpacked.offset)
        flat = strided(U4, (count,), slot=view.slot, misalignment=view.misalignment, offset=view.offset)
        problem = problem._replace(inputs=(source,), outputs=(flat._replace(padded=(round_up(count, 2),)),))
    return _launches(problem, traits)
