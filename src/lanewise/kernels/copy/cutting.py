"""Cutting a map into parts that have one padding and whole layout blocks, which spares every kernel those cases."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from lanewise.core.integers import ceil_divide
from lanewise.core.space import normalise
from lanewise.core.symbols import gcd
from lanewise.core.traits import SECTOR_BITS, Traits
from lanewise.core.view import View
from lanewise.formula.typed import ZERO, compute
from lanewise.ir import Launch
from lanewise.problem.maps import Map

# Below this many elements, finding a ragged block's elements one by one costs less than a second launch.
SPLIT_ELEMENTS = 1 << 18
# On a GPU, shorter rows of the output are not cut inside a sector. Rows of 230 bytes take 1.21 x a copy whole, and
# 2.88 cut.
SPLIT_ROW_BYTES = 2048
# On a GPU, the output's innermost axis is cut if it has this many elements for each byte of one. From blocks to
# channels last, 1445 channels of bytes take 1.14 cut and 5.1 whole, and 172 take 2.3 cut and 1.3 whole.
SPLIT_CHANNELS = 200


def launches_of(problem: Map, traits: Traits) -> list[Launch]:
    if traits.kind == "gpu":  # a process that uses one kind of device never imports the other's kernels
        from lanewise.kernels.copy.gpu.plan import plan_launches
    else:
        from lanewise.kernels.copy.cpu.planner import plan_launches
    parts = _with_equal_padding(problem) if len(problem.outputs) > 1 else (problem,)
    pieces = [piece for part in parts for piece in _with_whole_blocks(part, traits)]
    return [launch for piece in pieces for launch in plan_launches(piece, traits)]


def _with_equal_padding(problem: Map) -> Iterator[Map]:
    """One kernel walks one padded shape. Outputs that disagree on it get their zeros from launches of their own."""
    if all(view.padded == problem.outputs[0].padded for view in problem.outputs[1:]):
        yield problem
        return
    yield problem._replace(outputs=tuple(view._replace(padded=view.shape) for view in problem.outputs))
    for view in problem.outputs:
        full = view._replace(shape=view.padded)
        for axis, (extent, padded) in enumerate(zip(view.shape, view.padded)):
            if extent < padded:
                yield Map(compute(ZERO, (), (view.dtype.raw,)), (), (full.slice(axis, extent, padded),))


def _with_whole_blocks(problem: Map, traits: Traits) -> Iterator[Map]:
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
        cut = extent - extent % block
        if leader.padded[axis] % block and 0 < cut < extent and not _is_cut_dear(leader, axis, cut, traits):
            parts = [sliced(problem, axis, start, stop) for start, stop in ((0, cut), (cut, extent))]
            if leader.dtype.bits > 4 or all(map(writes_whole_bytes, parts)):
                for part in parts:
                    yield from _with_whole_blocks(part, traits)
                return
    yield problem


def sliced(problem: Map, axis: int, start: int, stop: int) -> Map:
    inputs, outputs = (
        tuple(view.slice(axis, start, stop) for view in views) for views in (problem.inputs, problem.outputs)
    )
    return problem._replace(inputs=inputs, outputs=outputs)


def _is_cut_dear(output: View, axis: int, cut: int, traits: Traits) -> bool:
    """Whether two launches, one on each side of the cut, would lose more by sharing cache lines than they gain."""
    ((size, stride), *blocks), extent = output.digits[axis], output.shape[axis]
    if len(blocks) == 1 and cut % size == 0:  # the cut lies between the output's own blocks
        (_, stride), blocks, cut, extent = blocks[0], [], cut // size, ceil_divide(extent, size)
    if blocks:
        return abs(stride) == 1
    if traits.kind != "gpu":  # a CPU would find the elements one by one, in ten times as long
        return False
    if abs(stride) == 1:
        return extent < SPLIT_CHANNELS * output.dtype.bytes
    cut_bits, row_bits = (abs(stride) * output.dtype.bits * index for index in (cut, extent))
    return row_bits < SPLIT_ROW_BYTES * 8 and gcd(cut_bits, row_bits) % SECTOR_BITS != 0


def writes_whole_bytes(problem: Map) -> bool:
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
