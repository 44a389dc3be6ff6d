"""Rows that one thread sorts alone, wholly or up to the ranks that are wanted."""

from __future__ import annotations

from dataclasses import dataclass

from lanewise import ir
from lanewise.core.dtypes import S64, U64, DType
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Value
from lanewise.kernels.sort.cpu.operands import (
    Operands,
    Row,
    digits_of,
    my_share,
    shared_out,
    sort_arguments,
    strip_arguments,
    valid_length,
)
from lanewise.kernels.sort.cpu.quicksort import quicksort, quicksort_arguments
from lanewise.kernels.sort.cpu.shortlist import Shortlist, read_shortlist
from lanewise.kernels.sort.cpu.words import sweep
from lanewise.kernels.sort.cpu.workspace import work_arguments, work_buffer
from lanewise.kernels.sort.keys import worst_bits
from lanewise.kernels.sort.problem import Sort, Strip
from lanewise.kernels.sort.scratch import Scratch


@dataclass(frozen=True)
class WholeRows:
    operands: Operands
    lengths_type: DType | None
    has_shortlist: bool

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("sort_rows", traits) as builder, ir.count(*my_share(ir.parameter("rows", S64))) as number:
            words, digits = self.operands.words, digits_of(number)
            row, work = Row(self.operands, digits), work_buffer(words, digits, ir.group_index().to(S64))
            count = length = valid_length(self.lengths_type, digits)
            if self.has_shortlist:
                count = read_shortlist(row, digits, length, work)
            else:
                sweep(length, words.reading_width, row.read, work.store)
            wanted = ir.parameter("wanted", S64)
            quicksort(work, count, ir.minimum(wanted, count), row.write, () if self.has_shortlist else row.upcoming(1))
            if self.lengths_type:
                _fill_empty_slots(row, count, wanted)
        return builder.finish()


def _fill_empty_slots(row: Row, start: Value, stop: Value) -> None:
    assert row.values and row.indices
    with ir.count(start, stop) as position:
        row.values.store(position, ir.parameter("worst", U64).to(row.values.dtype))
        row.indices.store(position, ir.constant(-1, row.indices.dtype))


def launch_whole_rows(
    problem: Sort, wanted: int, lengths: Strip | None, shortlist: Shortlist | None, scratch: Scratch, traits: Traits
) -> Launch:
    operands, rows = Operands.of(problem), problem.rows
    words = operands.words
    capacity = wanted * shortlist.block + words.lanes(traits) if shortlist else rows.length
    groups, share = shared_out(rows.count, capacity, traits)
    arguments = {
        **sort_arguments(problem, words),
        **share,
        **quicksort_arguments(words, traits),
        **work_arguments(problem, words, wanted, capacity, groups, scratch),
        **strip_arguments("lengths", lengths),
        **(shortlist.arguments() if shortlist else {}),
        "wanted": [wanted],
        "worst": [worst_bits(words.element, problem.descending)],
    }
    spec = WholeRows(operands, lengths and lengths.dtype, shortlist is not None)
    work = 8 * rows.count * capacity * words.bytes
    return Launch(spec, groups, arguments, work=work, detail="a thread a row: partitions, then slabs")
