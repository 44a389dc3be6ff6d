"""Where the groups of a sorted row start.

Numbered groups are found by bisection. Runs are found as HotSort finds them, by the sort itself: each *part* of the row
marks its changes of key in a bit each, while the keys are still in the first-level cache. Once all parts know their
counts, the marks become offsets.
"""

from __future__ import annotations

from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U32, U64, DType
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Value
from lanewise.kernels.sort.cpu.loops import first_where, number
from lanewise.kernels.sort.cpu.operands import Arguments, Line, my_share, shared_out
from lanewise.kernels.sort.problem import Grouping, strip_arguments
from lanewise.kernels.sort.scratch import Scratch

_WORD_MARKS = 32


def _values(element: DType) -> Line:
    return Line.parameter("values", element, (), is_dense=True)


@dataclass(frozen=True)
class SearchGroups:
    element: DType

    def build(self, traits: Traits) -> ir.Kernel:
        wide = S64 if self.element.kind == "signed" else U64
        with (
            ir.building("search_groups", traits) as builder,
            ir.count(*my_share(ir.parameter("entries", S64))) as group,
        ):

            def is_reached(position: Value) -> Value:
                key = _values(self.element).load(position).bits_as(self.element).to(wide)
                return key >> ir.parameter("shift", wide) >= group.to(wide)

            ir.store(ir.parameter("offsets", POINTER), group, first_where(0, ir.parameter("length", S64), is_reached))
        return builder.finish()


def _changes(element: DType, position: Value, width: int = 1) -> Value:
    """A bit for each of these keys, set if its group is not that of the key before."""
    values = _values(element)
    difference = values.load(position, width) ^ values.load(position - 1, width)
    return ir.mask_bits((difference & ir.parameter("group_bits", U64).to(values.dtype)).differs(0))


def _marks_of(part: Value, start: Value) -> Value:
    """Bit i says that a run starts at `start + 1 + i`. Each part has words of its own."""
    return ir.advance(ir.parameter("marks", POINTER), start // _WORD_MARKS + part, U32)


class RunMarks:
    """Marks the runs that start inside a part. Whether its first key starts one depends on another part."""

    def __init__(self, element: DType, part: Value, start: Value) -> None:
        self._element, self._part, self._start, self._marks = element, part, start, _marks_of(part, start)
        self._words, self._runs = ir.Variable(number(0)), ir.Variable(number(0))

    def add(self, written: Value) -> None:
        """The part's first keys, so many of them, are now in the result."""
        with ir.count(self._words.get(), (written - 1) // _WORD_MARKS) as word:
            self._store(word, _changes(self._element, self._start + 1 + word * _WORD_MARKS, _WORD_MARKS))
            self._words.set(word + 1)

    def finish(self, size: Value) -> None:
        self.add(size)
        word, marks = self._words.get(), ir.Variable(ir.constant(0, U32))
        with ir.count(word * _WORD_MARKS, size - 1) as place:
            bit = (place & _WORD_MARKS - 1).to(U32)
            marks.set(marks.get() | _changes(self._element, self._start + 1 + place) << bit)
        self._store(word, marks.get())
        ir.store(ir.parameter("records", POINTER), 3 * self._part, self._start)
        ir.store(ir.parameter("records", POINTER), 3 * self._part + 1, ir.join([size, self._runs.get()]))

    def _store(self, word: Value, marks: Value) -> None:
        ir.store(self._marks, word, marks)
        self._runs.set(self._runs.get() + ir.popcount(marks).to(S64))


@dataclass(frozen=True)
class MarkRuns:
    """After a sort that marks none: one that is short enough to be in cache still, or one by counting."""

    element: DType

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("mark_runs", traits) as builder:
            start, stop = my_share(ir.parameter("length", S64))
            RunMarks(self.element, ir.block_index().to(S64), start).finish(stop - start)
        return builder.finish()


@dataclass(frozen=True)
class ListRuns:
    """A group for each part."""

    element: DType

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("list_runs", traits) as builder:
            part, offsets, runs = ir.block_index().to(S64), ir.parameter("offsets", POINTER), ir.Variable(number(0))

            def append(position: Value) -> None:
                ir.store(offsets, runs.get(), position)
                runs.set(runs.get() + 1)

            with ir.count(0, part) as earlier:
                _, _, opens, inner = self._record(earlier)
                runs.set(runs.get() + opens.to(S64) + inner)
            start, size, opens, _ = self._record(part)
            with ir.when(opens):
                append(start)
            with ir.count(0, (size + _WORD_MARKS - 2) // _WORD_MARKS) as word:
                marks = ir.Variable(ir.load(_marks_of(part, start), word, U32))
                with ir.repeat():
                    left = marks.get()
                    ir.leave_if(left.equal(0))
                    append(start + 1 + word * _WORD_MARKS + ir.popcount(~left & left - 1).to(S64))
                    marks.set(left & left - 1)
            with ir.when((size > 0) & (start + size).equal(ir.parameter("length", S64))):
                ir.store(ir.parameter("run_count", POINTER), 0, runs.get())
                append(start + size)
        return builder.finish()

    def _record(self, part: Value) -> tuple[Value, Value, Value, Value]:
        """A part's start and size, whether its first key starts a run, and how many others do."""
        start, size, inner = (ir.load(ir.parameter("records", POINTER), 3 * part + field, S64) for field in range(3))
        opens = ir.Variable(ir.constant(1, U32))
        with ir.when((size > 0) & (start > 0)):
            opens.set(_changes(self.element, start))
        return start, size, (size > 0) & opens.get().differs(0), inner


def _arguments(problem: Grouping) -> Arguments:
    return {
        **strip_arguments("values", problem.sort.values),
        **strip_arguments("offsets", problem.offsets),
        **strip_arguments("run_count", problem.run_count),
        "length": [problem.sort.rows.length],
        "shift": [problem.shift],
        "group_bits": [-1 << problem.shift],
    }


def launch_search(problem: Grouping, group_count: int, traits: Traits) -> Launch:
    entries, spec = group_count + 1, SearchGroups(problem.sort.keys.dtype)
    groups, share = shared_out(entries, problem.sort.rows.length.bit_length(), traits)
    arguments = {**_arguments(problem), **share, "entries": [entries]}
    return Launch(spec, groups, arguments, work=512 * entries, detail="a bisection a group")


def marking_arguments(problem: Grouping, parts: int, scratch: Scratch) -> Arguments:
    """What `RunMarks` and `ListRuns` read."""
    words = problem.sort.rows.length // _WORD_MARKS + parts
    return {**_arguments(problem), "marks": [scratch.take(4 * words)], "records": [scratch.take(24 * parts)]}


def launch_listing(problem: Grouping, parts: int, marking: Arguments) -> Launch:
    spec, work = ListRuns(problem.sort.keys.dtype), 4 * problem.sort.rows.length
    return Launch(spec, parts, marking, work=work, detail="marks become offsets")


def launch_marking_and_listing(problem: Grouping, scratch: Scratch, traits: Traits) -> list[Launch]:
    element, length = problem.sort.keys.dtype, problem.sort.rows.length
    parts, share = shared_out(length, 1, traits)
    marking = marking_arguments(problem, parts, scratch) | share
    mark = Launch(MarkRuns(element), parts, marking, work=element.bytes * length, detail="a mark where a run starts")
    return [mark, launch_listing(problem, parts, marking)]
