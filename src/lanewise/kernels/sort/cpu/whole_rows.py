"""Rows that one thread sorts alone, wholly or up to the ranks that are wanted."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from lanewise import ir
from lanewise.core.dtypes import S64, U64, DType
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Value
from lanewise.kernels.sort.cpu.loops import sweep
from lanewise.kernels.sort.cpu.operands import (
    Operands,
    Row,
    digits_of,
    my_share,
    shared_out,
    sort_arguments,
    valid_length,
)
from lanewise.kernels.sort.cpu.quicksort import quicksort, quicksort_arguments
from lanewise.kernels.sort.cpu.shortlist import Shortlist, read_shortlist
from lanewise.kernels.sort.cpu.sieve import read_sieved, sieve_arguments, suits_sieve
from lanewise.kernels.sort.cpu.workspace import LOCAL_WORK_BYTES, global_work, local_work, result_planes, work_arguments
from lanewise.kernels.sort.keys import worst_bits
from lanewise.kernels.sort.problem import CACHED_LENGTH, Sort, Strip, strip_arguments
from lanewise.kernels.sort.scratch import Scratch

Reading = Literal["all keys", "sieved keys", "listed blocks"]


@dataclass(frozen=True)
class WholeRows:
    operands: Operands
    lengths_type: DType | None
    reading: Reading
    works_locally: bool

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("sort_rows", traits) as builder, ir.count(*my_share(ir.parameter("rows", S64))) as number:
            words, digits = self.operands.words, digits_of(number)
            work = local_work(words) if self.works_locally else global_work(words, digits, 0)
            row, wanted = Row(self.operands, digits), ir.parameter("wanted", S64)
            count = length = valid_length(self.lengths_type, digits)
            upcoming = row.upcoming(1) if self.reading == "all keys" else []
            if self.operands.is_in_place:
                row.set_inputs_aside(length, CACHED_LENGTH)
            if self.reading == "listed blocks":
                count = read_shortlist(row, digits, length, work)
            elif self.reading == "sieved keys":
                count = read_sieved(row, length, wanted, work)
            else:
                sweep(length, words.reading_width, row.read, work.store)
            quicksort(work, count, ir.minimum(wanted, count), row.write, upcoming)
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
    operands, rows = Operands.of(problem, traits), problem.rows
    words = operands.words
    capacity = wanted * shortlist.block + words.lanes if shortlist else rows.length
    groups, share = shared_out(rows.count, capacity, traits)
    is_local, results = capacity * words.bytes <= LOCAL_WORK_BYTES, result_planes(problem, words, wanted)
    arguments = {
        **sort_arguments(problem, words),
        **share,
        **quicksort_arguments(words),
        **({"capacity": [capacity]} if is_local else work_arguments(words, results, capacity, groups, scratch)),
        **strip_arguments("lengths", lengths),
        **(shortlist.arguments() if shortlist else sieve_arguments()),
        "wanted": [wanted],
        "worst": [worst_bits(words.element, problem.descending)],
    }
    is_sieved = suits_sieve(rows.length, wanted)
    reading: Reading = "listed blocks" if shortlist else "sieved keys" if is_sieved else "all keys"
    spec = WholeRows(operands, lengths and lengths.dtype, reading, is_local)
    shared_bytes, work = is_local * capacity * words.bytes, 8 * rows.count * capacity * words.bytes
    return Launch(spec, groups, arguments, shared_bytes, work, f"a thread a row: {reading}, partitions, then slabs")
