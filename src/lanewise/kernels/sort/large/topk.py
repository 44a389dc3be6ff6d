"""Plans of top-k for long rows: chunks give their best k as candidates, until one group can finish each row."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import sqrt

from lanewise import ir
from lanewise.core.dtypes import S64, U32, U64, DType
from lanewise.core.integers import ceil_divide, ceil_power_of_two, floor_power_of_two, round_up
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Schedule
from lanewise.kernels.sort.keys import worst_bits
from lanewise.kernels.sort.large.addressing import (
    Arguments,
    Scratch,
    count_modes,
    divisor_arguments,
    open_row,
    row_arguments,
    split_number,
    split_row,
    strip_arguments,
    valid_length,
)
from lanewise.kernels.sort.large.digits import word_type
from lanewise.kernels.sort.large.radix import Part, plan_radix
from lanewise.kernels.sort.large.selection import DEVIATIONS, SAMPLE_RUN, Select
from lanewise.kernels.sort.problem import Rows, Sort, Strip, TopK

FEWEST_WINNERS = 64
MOST_WINNERS = 4096
TUNE: dict = {}
KNOBS = {"alone": 1 << 15, "resident": 2, "least": 4096, "samples": 512, "ratio": 16}


def plan_long_topk(problem: TopK, traits: Traits) -> Schedule:
    spec = _choose_select(problem, traits)
    return _plan_selection(problem, spec, traits) if spec else _plan_head_of_sort(problem, traits)


def _choose_select(problem: TopK, traits: Traits) -> Select | None:
    """None if local memory has no room to collect twice k items."""
    winners = max(ceil_power_of_two(problem.k), FEWEST_WINNERS)
    spec = Select(
        problem.keys.dtype,
        problem.descending,
        U32 if problem.rows.length < 1 << 31 else U64,
        count_modes(problem.rows),
        problem.keys.step != 1,
        problem.lengths.dtype if problem.lengths else None,
        False,
        problem.indices.dtype,
        problem.is_sorted,
        min(512, floor_power_of_two(traits.group_threads)),
        max(3 * winners, 4096),
        winners,
        16 if problem.keys.dtype.bits < 64 else 8,
    )
    spec = replace(spec, **TUNE)
    while spec.local_bytes > traits.local_bytes and spec.capacity > 0:
        spec = replace(spec, capacity=spec.capacity - spec.threads)
    return spec if spec.capacity >= 2 * max(winners, spec.threads) and winners <= MOST_WINNERS else None


def _plan_selection(problem: TopK, spec: Select, traits: Traits) -> Schedule:
    rows, k, scratch, launches = problem.rows, problem.k, Scratch(), []
    arguments: Arguments = {
        "k": [k],
        "position_bits": [rows.length.bit_length()],
        **divisor_arguments("row_count", [rows.count]),
        **row_arguments(rows),
        **strip_arguments("keys", rows, problem.keys),
        **strip_arguments("values", rows, problem.values),
        **strip_arguments("indices", rows, problem.indices),
        **(strip_arguments("lengths", rows, problem.lengths) if problem.lengths else {}),
    }

    def take(dtype: DType, length: int, *names: str) -> list[Arguments]:
        strip = Strip(dtype, scratch.take(dtype.byte_count(rows.count * length)), 1, (length,))
        return [strip_arguments(name, Rows(length, (rows.count,)), strip) for name in names]

    length = rows.length
    while True:
        chunk = _chunk_length(rows.count, length, k, spec, traits)
        arguments = {**arguments, "length": [length], "chunk_length": [chunk], "samples": [_samples(chunk, k, spec)]}
        if chunk >= length:
            launches.append(Launch(spec, rows.count, arguments, detail=f"top {k} of {length}, a group a row"))
            return Schedule(tuple(launches), scratch.size)
        groups, detail = rows.count * ceil_divide(length, chunk), f"top {k} of each chunk of {chunk}"
        length = length // chunk * k + min(length % chunk, k)
        written, read = zip(
            take(word_type(spec.dtype), length, "next_keys", "candidates_keys"),
            take(spec.position, length, "next_positions", "candidates_positions"),
            take(S64, 1, "next_lengths", "lengths"),
        )
        handing_on = replace(spec, indices=None, is_sorted=False, winners=0)
        launches.append(Launch(handing_on, groups, arguments | written[0] | written[1] | written[2], detail=detail))
        arguments = arguments | read[0] | read[1] | read[2]
        spec = replace(spec, reads_candidates=True, lengths=spec.lengths and S64)


def _chunk_length(rows: int, length: int, k: int, spec: Select, traits: Traits) -> int:
    """Rows are cut until the device is full, but not into chunks so short that most of their keys would be handed on."""
    chunks = 1 if length <= KNOBS["alone"] else max(traits.processors * KNOBS["resident"] // rows, 1)
    shortest = max(KNOBS["least"], KNOBS["ratio"] * k)
    while True:
        chunk = max(round_up(ceil_divide(length, chunks), spec.threads), shortest)
        if chunk <= spec.capacity or _samples(chunk, k, spec):
            return chunk
        chunks, shortest = 2 * chunks, max(shortest // 2, spec.capacity)


def _samples(chunk: int, k: int, spec: Select) -> int:
    """The smallest sample whose bound very likely lets no more items pass than the pool holds; 0 if there is none."""
    samples = min(KNOBS["samples"], spec.threads)
    while samples <= spec.capacity:
        expected = k * samples / chunk
        rank = (expected + DEVIATIONS * sqrt(expected) + SAMPLE_RUN + 1) * 9 / 8
        if (rank + DEVIATIONS * sqrt(rank)) * chunk / samples <= spec.capacity:
            return samples
        samples *= 2
    return 0


def _plan_head_of_sort(problem: TopK, traits: Traits) -> Schedule:
    rows, k = problem.rows, problem.k
    sort = Sort(rows, problem.keys, problem.descending, problem.values, problem.indices)
    schedule = plan_radix(sort, Part(k, problem.lengths), traits)
    if problem.lengths is None:
        return schedule
    threads = min(256, traits.group_threads)
    spec = FillShortRows(problem.keys.dtype, problem.indices.dtype, problem.lengths.dtype, count_modes(rows), threads)
    spans = min(ceil_divide(k, 16 * threads), 4 * traits.processors)
    arguments = {
        "length": [k],
        "spans": [spans],
        "worst": [worst_bits(problem.keys.dtype, problem.descending)],
        **divisor_arguments("row_count", [rows.count]),
        **row_arguments(rows),
        **strip_arguments("values", rows, problem.values),
        **strip_arguments("indices", rows, problem.indices),
        **strip_arguments("lengths", rows, problem.lengths),
    }
    return schedule.then(Schedule((Launch(spec, rows.count * spans, arguments, detail="fill short rows"),)))


@dataclass(frozen=True)
class FillShortRows:
    """Writes the slots that a short row leaves empty."""

    dtype: DType
    indices: DType
    lengths: DType
    modes: int
    threads: int

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("fill_short_rows", traits, self.threads) as builder:
            row, order = split_number("row_count", ir.group_index(), 2)
            digits = split_row(row, self.modes)
            first = valid_length(digits, U64, self.lengths) + (order * self.threads + ir.thread_index()).to(U64)
            with ir.count(first, ir.parameter("length", U64), ir.parameter("spans", U64) * self.threads) as slot:
                open_row("values", self.dtype.raw, digits).store(slot, ir.parameter("worst", U64))
                open_row("indices", self.indices, digits).store(slot, ir.constant(-1, self.indices))
        return builder.finish()
