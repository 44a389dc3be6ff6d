"""Which of the CPU's sorts takes a problem."""

from __future__ import annotations

from math import isqrt

from lanewise.core.dtypes import S64
from lanewise.core.integers import ceil_divide, floor_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Schedule
from lanewise.kernels.sort.cpu.counting import launch_counting, suits_counting
from lanewise.kernels.sort.cpu.grouping import launch_grouping
from lanewise.kernels.sort.cpu.long_rows import launch_long_rows
from lanewise.kernels.sort.cpu.segments import launch_segments
from lanewise.kernels.sort.cpu.short_rows import launch_short_rows, suits_short_rows
from lanewise.kernels.sort.cpu.shortlist import Shortlist, block_lanes, launch_block_bests
from lanewise.kernels.sort.cpu.whole_rows import launch_whole_rows
from lanewise.kernels.sort.problem import Grouping, Sort, TopK
from lanewise.kernels.sort.scratch import Scratch

SHARED_LENGTH = 1 << 16  # from here on threads share a row, unless each has several to itself
ROWS_PER_PROCESSOR = 4
SHORTLIST_LENGTH = 257  # shorter rows are faster side by side in the lanes
SHORTLIST_RATIO = 40  # of the length to k. At 50, a shortlist takes 1 ns a key and partitions 2
SHORTLIST_KEYS = 4096  # in all rows, to be worth two more launches


def plan_sort(problem: Sort, traits: Traits) -> Schedule:
    """A stable sort is not in place: it reads keys and payloads again by their sorted indices."""
    scratch = Scratch()
    return Schedule(tuple(_sort(problem, problem.rows.length, scratch, traits)), scratch.size)


def plan_topk(problem: TopK, traits: Traits) -> Schedule:
    scratch = Scratch()
    return Schedule(tuple(_topk(problem, scratch, traits)), scratch.size)


def plan_grouping(problem: Grouping, traits: Traits) -> Schedule:
    scratch = Scratch()
    launches = launch_grouping(problem, scratch, traits)
    return plan_sort(problem.sort, traits).then(Schedule(tuple(launches), scratch.size))


def _sort(problem: Sort, wanted: int, scratch: Scratch, traits: Traits) -> list[Launch]:
    rows = problem.rows
    if problem.segments:
        return [launch_segments(problem, problem.segments, scratch, traits)]
    if suits_short_rows(problem, traits):
        return [launch_short_rows(problem, wanted, traits)]
    if suits_counting(problem):
        return launch_counting(problem, scratch, traits)
    if rows.length >= SHARED_LENGTH and rows.count < ROWS_PER_PROCESSOR * traits.processors:
        return launch_long_rows(problem, wanted, scratch, traits)
    return [launch_whole_rows(problem, wanted, None, None, scratch, traits)]


def _topk(problem: TopK, scratch: Scratch, traits: Traits) -> list[Launch]:
    rows, k = problem.rows, problem.k
    sort = Sort(rows, problem.keys, problem.descending, problem.values, problem.indices)
    if rows.length >= max(SHORTLIST_LENGTH, SHORTLIST_RATIO * k, SHORTLIST_KEYS // rows.count):
        launches, shortlist = _shortlist(problem, scratch, traits)
        return [*launches, launch_whole_rows(sort, k, problem.lengths, shortlist, scratch, traits)]
    if problem.lengths:
        return [launch_whole_rows(sort, k, problem.lengths, None, scratch, traits)]
    return _sort(sort, k, scratch, traits)


def _shortlist(problem: TopK, scratch: Scratch, traits: Traits) -> tuple[list[Launch], Shortlist]:
    rows, k, element = problem.rows, problem.k, problem.keys.dtype
    # Ranking a block costs about what reading eight listed keys does, and this size evens out the two.
    block = max(floor_power_of_two(isqrt(8 * rows.length // k)), block_lanes(element))
    blocks = rows._replace(length=ceil_divide(rows.length, block))
    bests, listed = scratch.dense(element, blocks), rows._replace(length=k)
    shortlist = Shortlist(block, scratch.dense(element, listed), scratch.dense(S64, listed))
    ranking = TopK(blocks, bests, k, shortlist.bests, shortlist.numbers, problem.descending)
    return [launch_block_bests(problem, block, bests, traits), *_topk(ranking, scratch, traits)], shortlist
