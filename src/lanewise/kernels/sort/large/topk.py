"""Plans of top-k for long rows: chunks give their best k as candidates, until one group can finish each row."""

from __future__ import annotations

from dataclasses import replace

from lanewise.core.dtypes import S64
from lanewise.core.integers import ceil_divide, ceil_power_of_two, floor_power_of_two, round_up
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Schedule
from lanewise.kernels.sort.large.addressing import Arguments, Input
from lanewise.kernels.sort.large.bounds import most_within_guess
from lanewise.kernels.sort.large.selection import Result, Select
from lanewise.kernels.sort.large.sieve import order_of, plan_head_of_sort, topk_arguments
from lanewise.kernels.sort.problem import TopK
from lanewise.kernels.sort.scratch import Scratch

THREADS = 512
LEAST_ROOM, MOST_ROOM = 64, 4096
LEAST_POOL = 8192  # items; two such pools fit a processor
# Another launch takes about 5 us, in which a group reads this many keys.
LONE_LENGTH = 1 << 15
SHORTEST_CHUNK = 4096
CHUNK_TO_K = 16


def plan_long_topk(problem: TopK, traits: Traits) -> Schedule:
    spec = _choose_select(problem, traits)
    return _plan_selection(problem, spec, traits) if spec else plan_head_of_sort(problem, traits)


def _choose_select(problem: TopK, traits: Traits) -> Select | None:
    """None if local memory has no room to collect twice k items."""
    room, threads = (
        max(ceil_power_of_two(problem.k), LEAST_ROOM),
        min(THREADS, floor_power_of_two(traits.group_threads)),
    )
    result = Result(problem.indices.dtype, problem.is_sorted, room)
    source = Input.of(problem.rows, [problem.keys], problem.lengths)
    spec = Select(order_of(problem), source, False, result, threads, max(3 * room, LEAST_POOL))
    while spec.local_bytes > traits.local_bytes and spec.capacity > 0:
        spec = replace(spec, capacity=spec.capacity - threads)
    return spec if spec.capacity >= 2 * max(room, threads, spec.window) and room <= MOST_ROOM else None


def _plan_selection(problem: TopK, spec: Select, traits: Traits) -> Schedule:
    rows, length, k = problem.rows.count, problem.rows.length, problem.k
    arguments, scratch, launches = topk_arguments(problem), Scratch(), []
    while True:
        chunk = _chunk_length(rows, length, k, spec, traits)
        arguments = {**arguments, "length": [length], "chunk_length": [chunk], "samples": [_samples(chunk, k, spec)]}
        if chunk >= length:
            launches.append(Launch(spec, rows, arguments, detail=f"top {k} of {length}, a group a row"))
            return Schedule(tuple(launches), scratch.size)
        groups, length = rows * ceil_divide(length, chunk), length // chunk * k + min(length % chunk, k)
        candidates, lengths = scratch.take(rows * length * 2 * spec.order.word.bytes), scratch.take(8 * rows)
        handing_on = replace(spec, result=None, prefetches=not (spec.reads_candidates or spec.input.is_strided))
        outputs: Arguments = {"next": [candidates], "next_pitch": [length], "next_lengths": [lengths]}
        launches.append(Launch(handing_on, groups, {**arguments, **outputs}, detail=f"top {k} of each {chunk}"))
        arguments = {**arguments, "candidates": [candidates], "candidates_pitch": [length]}
        arguments |= {"lengths": [lengths], "lengths_strides": [1]}
        spec = replace(spec, reads_candidates=True, input=replace(spec.input, lengths=spec.input.lengths and S64))


def _chunk_length(rows: int, length: int, k: int, spec: Select, traits: Traits) -> int:
    """Rows are cut until the device is full, but not into chunks so short that many of their keys are handed on."""
    chunks = 1 if length <= LONE_LENGTH else max(2 * traits.processors // rows, 1)
    shortest = max(SHORTEST_CHUNK, CHUNK_TO_K * k)
    while True:
        chunk = max(round_up(ceil_divide(length, chunks), spec.threads), shortest)
        if chunk <= spec.capacity or _samples(chunk, k, spec):
            return chunk
        chunks, shortest = 2 * chunks, max(shortest // 2, spec.capacity)


def _samples(chunk: int, k: int, spec: Select) -> int:
    """The smallest sample whose bound lets no more items pass than the pool holds; 0 if there is none."""
    sizes = (spec.threads << doublings for doublings in range((spec.capacity // spec.threads).bit_length()))
    return next((size for size in sizes if most_within_guess(chunk, k, size) <= spec.capacity - spec.window), 0)
