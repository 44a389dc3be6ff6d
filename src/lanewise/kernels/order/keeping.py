"""The second half of a stream compaction: the marked elements move to the front, in their order.

    elements    a b c d e f g
    marks       1 0 1 1 0 0 1     an element's slot is the number of marks before it
    kept        a c d g

On a GPU, 32 threads go through a tile a word at a time, each taking the element of its own bit. On a CPU, a task goes
from one set bit to the next. Slices of more than one element are gathered by the marks' positions instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import sub

from lanewise import ir
from lanewise.blocks.control import each_bit
from lanewise.blocks.rows import Row, RowReader, Rows, open_row
from lanewise.core.dtypes import POINTER, S64, U32, DType
from lanewise.core.traits import Traits
from lanewise.core.view import Indexing, View
from lanewise.ir import VECTOR_BYTES, Address, Launch, Schedule, Value
from lanewise.kernels.copy.planner import plan_copy
from lanewise.kernels.indexed.planner import Router
from lanewise.kernels.order.marking import LEAST_TILES_OF_TASK, TILE_WORDS
from lanewise.kernels.sort.items import block_threads, own_items, share_items
from lanewise.kernels.sort.merging import flat_input, flat_result
from lanewise.kernels.sort.operands import single_row
from lanewise.kernels.temporaries import Temporaries
from lanewise.problem import Problem
from lanewise.problem.maps import computing, copying
from lanewise.problem.ordering import MARK_BITS, MARK_TILE, Kept

GPU_DEPTH = 16  # words whose elements a thread loads before it stores any


def plan_kept(inputs: Sequence[View], output: Kept, traits: Traits, plan: Router) -> Schedule:
    if not output.count:
        return Schedule()
    temporaries, count = Temporaries(plan_copy, traits), output.count
    pairs, moved, gathered = [pair for pair in zip(inputs, output.results) if pair[1].size], {}, []
    for source, result in pairs:
        if result.size == count and source.dtype.bytes in (1, 2, 4, 8):
            moved[flat_result(result, temporaries)] = flat_input(source, temporaries)
        else:
            gathered.append((flat_input(source, temporaries) if output.axis is None else source, result))
    positions, later = output.positions, []
    if output.distances or (gathered and not positions):
        positions = temporaries.array(S64, (count + 1,), "the positions of what is kept")
    if positions and output.distances:
        later.append(computing(sub, [positions.slice(0, 1, count + 1), positions.slice(0, 0, count)], output.distances))
    for source, result in gathered:
        assert positions
        later.append(_gathering(source, output.axis or 0, positions.slice(0, 0, count), result, temporaries))
    inverse = output.inverse and (inputs[-1], flat_result(output.inverse, temporaries))
    keeping = Schedule((_launch(output, moved, positions, inverse, traits),) if moved or positions else ())
    return temporaries.around(Schedule.chain([keeping, *[plan(problem, traits) for problem in later]]))


def _gathering(source: View, axis: int, positions: View, result: View, temporaries: Temporaries) -> Problem:
    if source.strides is None:
        source = temporaries.copy_of(source, "a plain copy of a blocked input")
    for other in range(len(source.shape)):
        positions = positions if other == axis else positions.insert_axis(other)
    if source.dtype.kind == "void":
        source, result, positions = source.as_words(), result.as_words(), positions.insert_axis(len(source.shape))
    return copying(source.along(axis, positions, Indexing((axis,), is_along=True)), result)


def _launch(
    output: Kept, moved: dict[View, View], positions: View | None, inverse: tuple[View, View] | None, traits: Traits
) -> Launch:
    length, words, ends = output.marks
    views = {f"result{number}": view for number, view in enumerate(moved)}
    views |= {f"source{number}": view for number, view in enumerate(moved.values())}
    views |= {"positions": positions} if positions else {}
    views |= {"order": inverse[0], "inverse": inverse[1]} if inverse else {}
    rows = {name: single_row(view) for name, view in views.items()}
    items = ends.size * (MARK_BITS if traits.kind == "gpu" else 1)
    blocks, arguments = share_items(items, traits, LEAST_TILES_OF_TASK)
    arguments |= RowReader().arguments(Rows(length), rows) | {
        "words": (Address.of(words),),
        "ends": (Address.of(ends),),
    }
    arguments |= {"count": (output.count,), "notes_end": (int(bool(positions and positions.size > output.count)),)}
    spec = Keep(
        tuple([view.dtype.raw for view in moved]),
        positions is not None,
        inverse and inverse[0].dtype,
        are_dense=all(row.step == 1 for row in rows.values()),
    )
    work = length // 8 + 4 * sum([view.size * view.dtype.bytes for view in views.values()])
    return Launch(spec, blocks, arguments, work=work, detail="keep the marked elements")


@dataclass(frozen=True)
class Keep:
    types: tuple[DType, ...]  # of the arrays whose elements are moved
    notes_positions: bool
    order: DType | None  # of the places that get the inverse
    are_dense: bool

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("keep_marked", traits, block_threads(traits)) as builder, own_items() as item:
            tile = item >> MARK_BITS.bit_length() - 1 if traits.kind == "gpu" else item
            first_slot = ir.load(ir.parameter("ends", POINTER), ir.maximum(tile - 1, 0), S64, mask=tile > 0)
            words = ir.advance(ir.parameter("words", POINTER), tile * TILE_WORDS, U32)
            (self._keep_by_lanes if traits.kind == "gpu" else self._keep_by_bits)(words, tile * MARK_TILE, first_slot)
            if self.notes_positions:
                is_last = item.equal(0) & ir.parameter("notes_end", U32).differs(0)
                self._open("positions", S64).store(ir.parameter("count", S64), ir.parameter("length", S64), is_last)
        return builder.finish()

    def _keep_by_lanes(self, words: Value, start: Value, first_slot: Value) -> None:
        lane, taken = ir.thread_index() % MARK_BITS, ir.Variable(ir.constant(0, U32))
        own_bit, width = 1 << lane, VECTOR_BYTES // U32.bytes
        results = [result.at(first_slot) for result in self._arrays("result")]
        with ir.count(0, TILE_WORDS, GPU_DEPTH) as number:
            vectors = [ir.load(words, number + at, U32, width, alignment=16) for at in range(0, GPU_DEPTH, width)]
            marks, first = ir.join(vectors).elements(), start + (number * MARK_BITS + lane).to(S64)
            sources, are_kept = self._arrays("source"), [(word & own_bit).differs(0) for word in marks]
            loaded = [
                [source.at(first).load(turn * MARK_BITS, mask=is_kept) for source in sources]
                for turn, is_kept in enumerate(are_kept)
            ]
            before = taken.get()
            for turn, (word, is_kept, elements) in enumerate(zip(marks, are_kept, loaded)):
                slot, position = before + ir.popcount(word & own_bit - 1), first + turn * MARK_BITS
                for result, element in zip(results, elements):
                    result.store(slot, element, is_kept)
                if self.notes_positions:
                    self._open("positions", S64).at(first_slot).store(slot, position, is_kept)
                if self.order:
                    with ir.when(position < ir.parameter("length", S64)):
                        self._invert(position, first_slot + (slot + is_kept.to(U32)).to(S64))
                before += ir.popcount(word)
            taken.set(before)

    def _keep_by_bits(self, words: Value, start: Value, first_slot: Value) -> None:
        taken, length = ir.Variable(first_slot), ir.parameter("length", S64)
        with ir.count(0, TILE_WORDS) as number:
            word, first, before = ir.load(words, number, U32), start + (number * MARK_BITS).to(S64), taken.get()
            with each_bit(word, before, length) as (bit, slot):
                for source, result in zip(self._arrays("source"), self._arrays("result")):
                    result.store(slot, source.at(first).load(bit))
                if self.notes_positions:
                    self._open("positions", S64).store(slot, first + bit.to(S64))
            if self.order:
                with ir.count(first, ir.minimum(first + MARK_BITS, length)) as position:
                    up_to_here = word << MARK_BITS - 1 - (position - first).to(U32)
                    self._invert(position, before + ir.popcount(up_to_here).to(S64))
            taken.set(before + ir.popcount(word).to(S64))

    def _invert(self, position: Value, marks_up_to_here: Value) -> None:
        assert self.order
        self._open("inverse", S64).store(self._open("order", self.order).load(position), marks_up_to_here - 1)

    def _arrays(self, name: str) -> list[Row]:
        return [self._open(f"{name}{number}", dtype) for number, dtype in enumerate(self.types)]

    def _open(self, name: str, dtype: DType) -> Row:
        return open_row(name, dtype, (), self.are_dense)
