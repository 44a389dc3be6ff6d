"""Where the groups of a sorted row start."""

from __future__ import annotations

from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, U64, DType
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Value
from lanewise.kernels.sort.cpu.operands import Line, my_share, shared_out, strip_arguments
from lanewise.kernels.sort.cpu.segments import first_where
from lanewise.kernels.sort.cpu.words import number
from lanewise.kernels.sort.problem import Grouping
from lanewise.kernels.sort.scratch import Scratch


def _group_at(element: DType, position: Value) -> Value:
    wide = S64 if element.kind == "signed" else U64
    key = Line.parameter("values", element, ()).load(position).bits_as(element).to(wide)
    return key >> ir.parameter("shift", wide)


@dataclass(frozen=True)
class SearchGroups:
    element: DType

    def build(self, traits: Traits) -> ir.Kernel:
        with (
            ir.building("search_groups", traits) as builder,
            ir.count(*my_share(ir.parameter("entries", S64))) as group,
        ):

            def is_reached(position: Value) -> Value:
                found = _group_at(self.element, position)
                return found >= group.to(found.dtype)

            ir.store(ir.parameter("offsets", POINTER), group, first_where(0, ir.parameter("length", S64), is_reached))
        return builder.finish()


@dataclass(frozen=True)
class FindRuns:
    """Runs twice: first each group counts the runs that start in its share, and then it knows where to list them."""

    element: DType
    lists: bool

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("find_runs", traits) as builder:
            counts, offsets = ir.parameter("counts", POINTER), ir.parameter("offsets", POINTER)
            group, length = ir.group_index().to(S64), ir.parameter("length", S64)
            start, stop = my_share(length)
            runs = ir.Variable(number(0))
            if self.lists:
                with ir.count(0, group) as earlier:
                    runs.set(runs.get() + ir.load(counts, earlier, S64))
            spare = ir.advance(counts, ir.parameter("spare", S64) + 8 * group, S64)
            with ir.count(start, stop) as position:
                previous = _group_at(self.element, ir.maximum(position - 1, 0))
                is_start = position.equal(0) | _group_at(self.element, position).differs(previous)
                if self.lists:
                    # A branch here would be mispredicted whenever runs are a few keys long.
                    ir.store(ir.select(is_start, ir.advance(offsets, runs.get(), S64), spare), 0, position)
                runs.set(runs.get() + is_start.to(S64))
            if self.lists:
                with ir.when(stop.equal(length)):
                    ir.store(offsets, runs.get(), length)
                    ir.store(ir.parameter("run_count", POINTER), 0, runs.get())
            else:
                ir.store(counts, group, runs.get())
        return builder.finish()


def launch_grouping(problem: Grouping, scratch: Scratch, traits: Traits) -> list[Launch]:
    element, length = problem.sort.keys.dtype, problem.sort.rows.length
    arguments = {
        **strip_arguments("values", problem.sort.values),
        **strip_arguments("offsets", problem.offsets),
        **strip_arguments("run_count", problem.run_count),
        "length": [length],
        "shift": [problem.shift],
    }
    if problem.group_count is not None:
        entries = problem.group_count + 1
        groups, share = shared_out(entries, length.bit_length(), traits)
        arguments |= {**share, "entries": [entries]}
        return [Launch(SearchGroups(element), groups, arguments, work=512 * entries, detail="a bisection a group")]
    groups, share = shared_out(length, 1, traits)
    # After the counts, each group has a cache line for the stores that it discards.
    arguments |= {**share, "counts": [scratch.take(72 * groups)], "spare": [groups]}
    return [Launch(FindRuns(element, lists), groups, arguments, work=16 * length) for lists in (False, True)]
