"""Ragged segments that a group can hold, binned by size on the device.

One kernel appends each segment to the list of its *class*: the least power of two that holds it. Then a kernel for each
*tier* of classes sorts them, each group taking as many segments of one class as it has room for. The host knows only
how many groups a tier could need, and the spare ones leave at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U32, DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.core.view import SCRATCH
from lanewise.ir import Address, Launch, Schedule, Value
from lanewise.kernels.sort.problem import Sort
from lanewise.kernels.sort.rows.kernel import Sorting
from lanewise.kernels.sort.rows.launches import Shape, arguments, operands, scalar_sorting
from lanewise.kernels.sort.rows.tile import Numbering, Source, Tile, Walk, element_at

BIN_THREADS = 256
MOST_CLASSES = 16  # a class is named by its length's exponent


@dataclass(frozen=True)
class ClearCounts:
    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("clear_classes", traits, MOST_CLASSES) as builder:
            ir.store(ir.parameter("counts", POINTER), ir.thread_index(), ir.constant(0, U32))
        return builder.finish()


@dataclass(frozen=True)
class BinSegments:
    """Lists the segments as (start, length) by class, and copies what lies outside them all."""

    offsets: DType
    position: DType
    copies: tuple[tuple[str, str, DType], ...]  # from, to and the raw type; "" stands for the position itself
    threads: int

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("bin_segments", traits, self.threads) as builder:
            number = ir.group_index().to(self.position) * self.threads + ir.thread_index().to(self.position)
            count, length = ir.parameter("segments", self.position), ir.parameter("length", self.position)
            start, stop = self._offset(ir.minimum(number, count)), self._offset(ir.minimum(number + 1, count))
            self._list(start, ir.maximum(stop, start) - start)
            first = self._offset(ir.constant(0, self.position))
            skipped = ir.maximum(self._offset(count), first) - first
            with ir.count(number, length - skipped, ir.parameter("all_threads", self.position)) as outside:
                self._copy(ir.select(outside < first, outside, outside + skipped))
        return builder.finish()

    def _offset(self, number: Value) -> Value:
        offset = ir.load(_element("offsets", self.offsets, number), 0, self.offsets).to(S64)
        return ir.minimum(ir.maximum(offset, 0), ir.parameter("length", self.position).to(S64)).to(self.position)

    def _list(self, start: Value, length: Value) -> None:
        """The group counts in local memory first, and reserves its entries with one global atomic a class."""
        thread, counts = ir.thread_index(), ir.local_memory(4 * MOST_CLASSES)
        shortest, longest = ir.parameters("limits", U32, 2)
        is_listed = length.differs(0) & (length <= longest.to(self.position))
        exponent = 32 - ir.leading_zeros(ir.maximum(length.to(U32), shortest) - 1)
        slot = ir.Variable(ir.constant(0, U32))
        with ir.when(thread < MOST_CLASSES):
            ir.store(counts, thread, ir.constant(0, U32))
        ir.barrier()
        with ir.when(is_listed):
            slot.set(ir.atomic("add", counts, exponent, ir.constant(1, U32)))
        ir.barrier()
        with ir.when(thread < MOST_CLASSES):
            wanted = ir.load(counts, thread, U32)
            with ir.when(wanted.differs(0)):
                ir.store(counts, thread, ir.atomic("add", ir.parameter("counts", POINTER), thread, wanted))
        ir.barrier()
        with ir.when(is_listed):
            entry = slot.get() + ir.load(counts, exponent, U32)
            # Only segments that overlap can overfill a list.
            has_room = entry < ir.parameter("rooms", U32, MOST_CLASSES, exponent)
            pointer = _entry(exponent, entry, self.position)
            ir.store(pointer, 0, ir.join([start, length]), alignment=2 * self.position.bytes, mask=has_room)

    def _copy(self, position: Value) -> None:
        for source, target, dtype in self.copies:
            bits = ir.load(_element(source, dtype, position), 0, dtype) if source else position.to(dtype)
            ir.store(_element(target, dtype, position), 0, bits)


def _element(name: str, dtype: DType, position: Value) -> Value:
    return element_at(name, Walk(dtype, is_dense=False), ir.parameter(name, POINTER), position)


def _entry(exponent: Value, entry: Value, position: DType) -> Value:
    number = ir.parameter("list_starts", S64, MOST_CLASSES, exponent) + entry.to(S64)
    return ir.advance(ir.parameter("lists", POINTER), number * 2, position)


class _OwnSegment(Source):
    def __init__(self, start: Value, length: Value) -> None:
        self._start, self._length = start, length

    def origin(self, name: str, walk: Walk, row: Value, later: int) -> Value:
        return element_at(name, walk, ir.parameter(name, POINTER), self._start)

    def length(self, row: Value, later: int) -> Value:
        return self._length

    def first_index(self) -> Value:
        return self._start


@dataclass(frozen=True)
class SegmentSort:
    """Sorts a tier's classes, the longest first, so that the launch ends on short work."""

    sorting: Sorting
    exponents: range
    position: DType
    resident_groups: int

    def build(self, traits: Traits) -> ir.Kernel:
        sorting, block = self.sorting, self.sorting.block
        with ir.building("segment_sort", traits, sorting.threads, self.resident_groups) as builder:
            memories = [ir.local_memory(size) for size in sorting.shelf_sizes]
            exponent, first, count = self._find_work()
            with ir.when(first < count):
                level = exponent - (block.height.bit_length() - 1)
                entry = first + (ir.thread_index() >> level)
                pointer, size = _entry(exponent, entry, self.position), self.position.bytes
                start, length = ir.load(pointer, 0, self.position, 2, alignment=2 * size, mask=entry < count).elements()
                sorting.run([Tile(block, sorting.threads, _OwnSegment(start, length.to(U32)), 1 << level)], memories)
        return builder.finish()

    def _find_work(self) -> list[Value]:
        """This group's class, its first entry in that list, and the list's length; zeros if it is a spare one."""
        found, group = ir.constant(0, U32, 3), ir.group_index()
        for exponent in reversed(self.exponents):
            room = ir.parameter("rooms", U32, MOST_CLASSES, exponent)
            count = ir.minimum(ir.load(ir.parameter("counts", POINTER), exponent, U32), room)
            rows = self.sorting.threads * self.sorting.block.height >> exponent
            groups = (count + (rows - 1)) // rows
            found = ir.select(group < groups, ir.join([ir.constant(exponent, U32), group * rows, count]), found)
            group -= groups  # wraps around once the class is found, and so matches no later one
        return found.elements()


def plan_short_segments(sort: Sort, tiers: Sequence[Shape]) -> Schedule:
    """Sort the segments that the last tier can hold. Tiers ascend, and their heights are powers of two."""
    assert sort.segments
    length, count, position = sort.rows.length, sort.segments.count, _position_type(sort)
    shortest, longest = tiers[0].block.height, tiers[-1].block.capacity
    rooms = [
        min(count, length // (1 if size == shortest else size // 2 + 1)) if shortest <= size <= longest else 0
        for size in (1 << exponent for exponent in range(MOST_CLASSES))
    ]
    threads = min(BIN_THREADS, tiers[-1].threads)
    groups = max(ceil_divide(count, threads), min(ceil_divide(length, 16 * threads), 2048))
    given = {
        **arguments({**operands(sort), "offsets": sort.segments.offsets}, sort.rows),
        "counts": (Address(SCRATCH),),
        "lists": (Address(SCRATCH, 4 * MOST_CLASSES),),
        "rooms": rooms,
        "list_starts": [sum(rooms[:exponent]) for exponent in range(MOST_CLASSES)],
        "limits": (shortest, longest),
        "segments": (count,),
        "all_threads": (groups * threads,),
    }
    binning = BinSegments(sort.segments.offsets.dtype, position, _copies(sort), threads)
    launches, first = [Launch(ClearCounts(), 1, given, detail="clear the counts")], shortest.bit_length() - 1
    launches.append(Launch(binning, groups, given, detail="list the segments by length"))
    for shape in tiers:
        exponents, slots = range(first, shape.block.capacity.bit_length()), shape.threads * shape.block.height
        if rooms[first]:
            padded = min(2 * length + rooms[first] * shortest, count * shape.block.capacity)
            spec = SegmentSort(scalar_sorting(sort, shape), exponents, position, shape.resident_groups)
            detail = f"segments of up to {shape.block.capacity}"
            launches.append(Launch(spec, min(padded // slots + len(exponents), count), given, detail=detail))
        first = exponents.stop
    return Schedule(tuple(launches), 4 * MOST_CLASSES + 2 * position.bytes * sum(rooms))


def _position_type(sort: Sort) -> DType:
    assert sort.segments
    return Numbering.of(sort.rows._replace(extents=(sort.segments.count,))).dtype


def _copies(sort: Sort) -> tuple[tuple[str, str, DType], ...]:
    strips = operands(sort)
    pairs = (("keys", "values"), ("", "indices"), ("payload", "sorted_payload"))
    return tuple(
        (source, target, strips[target].dtype.raw)
        for source, target in pairs
        if target in strips and strips[target] != strips.get(source)
    )
