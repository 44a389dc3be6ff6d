"""The launches of a ragged sort: at most four where blocks may wait for each other."""

from __future__ import annotations

from lanewise.blocks.rows import RowReader
from lanewise.blocks.scratch import Scratch
from lanewise.core.dtypes import U32, DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.ir import VECTOR_BYTES, Launch, Schedule
from lanewise.kernels.sort.gpu.block.launches import BlockShape, arguments, scalar_sorting
from lanewise.kernels.sort.gpu.block.shapes import BEST_CAPACITY, SHORT_LENGTH, BlockSizer
from lanewise.kernels.sort.gpu.segments.checking import launch_check
from lanewise.kernels.sort.gpu.segments.long import plan_long_segments
from lanewise.kernels.sort.gpu.segments.short import MOST_CLASSES, ListedSegments, ShortSegments
from lanewise.kernels.sort.problem import Sort

BINNING_BLOCKS = 8  # a multiprocessor, where the segments are enough
COPYING_BLOCKS = 16  # a multiprocessor, for what lies outside the segments


def plan_segments(sort: Sort, traits: Traits) -> Schedule:
    sizer = BlockSizer.of(sort, traits)
    short = sizer.fit(SHORT_LENGTH, (8,))
    assert short
    return plan_in_shapes(sort, short, sizer.largest(sizer.best_height, BEST_CAPACITY), traits)


def plan_in_shapes(sort: Sort, short: BlockShape, listed: BlockShape, traits: Traits) -> Schedule:
    """The shapes sort the short segments and the listed ones. Their heights are powers of two."""
    assert sort.segments
    length, count, longest = sort.rows.length, sort.segments.count, listed.layout.capacity
    position = RowReader.of(sort.rows._replace(extents=(count,))).dtype
    classes = range(short.layout.capacity.bit_length(), longest.bit_length())
    rooms = [min(count, length // ((1 << each) // 2 + 1)) if each in classes else 0 for each in range(MOST_CLASSES)]
    share = min(ceil_divide(count, BINNING_BLOCKS * traits.processors), short.threads)
    blocks = max(ceil_divide(count, share), min(length // (16 * short.threads), COPYING_BLOCKS * traits.processors))
    scratch = Scratch()
    decreases, counts = scratch.take(U32.bytes * traits.warp_size), scratch.take(MOST_CLASSES * U32.bytes)
    long = plan_long_segments(sort, longest, scratch, traits) if length > longest else None
    cleared = long.cleared_bytes if long else scratch.size
    lists = Scratch()
    lists.take(cleared)  # the lists are done with before the radix passes need the same bytes
    given = {
        **(long.table if long else {}),
        **arguments({**sort.operands, "offsets": sort.segments.offsets}, sort.rows),
        "decreases": (decreases,),
        "counts": (counts,),
        "vectors": ((cleared - counts.offset) // VECTOR_BYTES,),
        "lists": (lists.take(2 * position.bytes * sum(rooms)),),
        "rooms": rooms,
        "list_starts": [sum(rooms[:exponent]) for exponent in range(MOST_CLASSES)],
        "longest": (longest,),
        "segments": (count, share, blocks * short.threads),
    }
    offsets, spans = sort.segments.offsets.dtype, long.position if long else None
    binning = ShortSegments(scalar_sorting(sort, short), offsets, position, spans, _copies(sort))
    launches = [launch_check(offsets, position, given, traits)]
    launches.append(Launch(binning, blocks, given, detail=f"segments of up to {short.layout.capacity}"))
    if classes and length > short.layout.capacity:
        spec = ListedSegments(scalar_sorting(sort, listed), classes, position, listed.resident_blocks)
        blocks = min(2 * length // (listed.threads * listed.layout.height) + len(classes), count)
        launches.append(Launch(spec, blocks, given, detail=f"segments of up to {longest}"))
    schedule = scratch.schedule([*launches, *(long.launches if long else ())])
    return schedule._replace(scratch_bytes=max(scratch.size, lists.size))


def _copies(sort: Sort) -> tuple[tuple[str, str, DType], ...]:
    arrays = sort.operands
    pairs = (("keys", "values"), ("", "indices"), ("payload", "sorted_payload"))
    return tuple(
        (source, target, arrays[target].dtype.raw)
        for source, target in pairs
        if target in arrays and arrays[target] != arrays.get(source)
    )
