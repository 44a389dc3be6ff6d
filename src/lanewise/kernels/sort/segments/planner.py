"""The launches of a ragged sort: at most four where groups may wait for each other."""

from __future__ import annotations

from lanewise.core.dtypes import U32, DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Schedule
from lanewise.kernels.sort.large.counting import clear_scratch
from lanewise.kernels.sort.problem import Sort
from lanewise.kernels.sort.rows.launches import Shape, arguments, operands, scalar_sorting
from lanewise.kernels.sort.rows.shapes import BEST_BLOCK, SHORT_LENGTH, Needs
from lanewise.kernels.sort.rows.sources import Numbering
from lanewise.kernels.sort.scratch import Scratch
from lanewise.kernels.sort.segments.long import plan_long_segments
from lanewise.kernels.sort.segments.short import MOST_CLASSES, ListedSegments, ShortSegments

BINNING_GROUPS = 8  # a processor, where the segments are enough
COPYING_GROUPS = 16  # a processor, for what lies outside the segments


def plan_segments(sort: Sort, traits: Traits) -> Schedule:
    needs = Needs.of(sort, traits)
    short = needs.fit(SHORT_LENGTH, (8,))
    assert short
    return plan_in_shapes(sort, short, needs.largest(needs.best_height, BEST_BLOCK), traits)


def plan_in_shapes(sort: Sort, short: Shape, listed: Shape, traits: Traits) -> Schedule:
    """The shapes sort the short segments and the listed ones. Their heights are powers of two."""
    assert sort.segments
    length, count, longest = sort.rows.length, sort.segments.count, listed.block.capacity
    position = Numbering.of(sort.rows._replace(extents=(count,))).dtype
    classes = range(short.block.capacity.bit_length(), longest.bit_length())
    rooms = [min(count, length // ((1 << each) // 2 + 1)) if each in classes else 0 for each in range(MOST_CLASSES)]
    share = min(ceil_divide(count, BINNING_GROUPS * traits.processors), short.threads)
    groups = max(ceil_divide(count, share), min(length // (16 * short.threads), COPYING_GROUPS * traits.processors))
    scratch = Scratch()
    counts = scratch.take(MOST_CLASSES * U32.bytes)
    long = plan_long_segments(sort, longest, scratch, traits) if length > longest else None
    cleared = long.cleared_bytes if long else scratch.size
    lists = Scratch()
    lists.take(cleared)  # the lists are done with before the radix passes need the same bytes
    given = {
        **(long.table if long else {}),
        **arguments({**operands(sort), "offsets": sort.segments.offsets}, sort.rows),
        "counts": (counts,),
        "lists": (lists.take(2 * position.bytes * sum(rooms)),),
        "rooms": rooms,
        "list_starts": [sum(rooms[:exponent]) for exponent in range(MOST_CLASSES)],
        "longest": (longest,),
        "segments": (count, share, groups * short.threads),
    }
    offsets, spans = sort.segments.offsets.dtype, long.position if long else None
    binning = ShortSegments(scalar_sorting(sort, short), offsets, position, spans, _copies(sort))
    launches = [Launch(binning, groups, given, detail=f"segments of up to {short.block.capacity}")]
    if length <= short.block.capacity:
        return Schedule(tuple(launches))
    if classes:
        spec = ListedSegments(scalar_sorting(sort, listed), classes, position, listed.resident_blocks)
        groups = min(2 * length // (listed.threads * listed.block.height) + len(classes), count)
        launches.append(Launch(spec, groups, given, detail=f"segments of up to {longest}"))
    clear = clear_scratch(0, cleared, short.threads)
    return Schedule((clear, *launches, *(long.launches if long else ())), max(scratch.size, lists.size))


def _copies(sort: Sort) -> tuple[tuple[str, str, DType], ...]:
    strips = operands(sort)
    pairs = (("keys", "values"), ("", "indices"), ("payload", "sorted_payload"))
    return tuple(
        (source, target, strips[target].dtype.raw)
        for source, target in pairs
        if target in strips and strips[target] != strips.get(source)
    )
