"""Which sorts the row kernels take, and how. Times are an H100's."""

from __future__ import annotations

from dataclasses import replace

from lanewise.core.dtypes import U32
from lanewise.core.integers import ceil_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import Schedule
from lanewise.kernels.sort.keys import word_for
from lanewise.kernels.sort.problem import Sort, TopK
from lanewise.kernels.sort.rows.buckets import plan_buckets
from lanewise.kernels.sort.rows.launches import operands, runs_across, sort_rows
from lanewise.kernels.sort.rows.merges import plan_merges
from lanewise.kernels.sort.rows.selection import MOST_KEYS
from lanewise.kernels.sort.rows.shapes import BEST_BLOCK, Needs
from lanewise.kernels.sort.rows.topk import plan_row_topk

SECTOR_BYTES = 32
# Up to FEW_KEYS the time goes to launches and to one group's work, so blocks are small: 2^16 keys take 14 us in blocks
# of 2048, 21 of 4096, and 26 by radix passes, whose six launches take the host 36.
FEW_KEYS, SMALL_BLOCK = 1 << 18, 2048
# Big blocks need this many keys to fill the device: rows of 65536 take 46 us against 43 by radix passes with 2^20 keys
# in all, and 92 against 117 with 2^22.
MANY_KEYS = 1 << 21
MOST_RUNS = 16  # 2^25 keys in rows of 4, 16 and 32 runs: 531, 710 and 1108 us; by radix passes 1259, 928 and 920
# Whoever sorts in place may have no memory to spare, so merges are worth some time.
LONGEST_IN_PLACE = 1 << 18
# Radix passes that cannot wait on each other read the keys twice. HotSort's lead over them ends about here.
LONGEST_MERGED = 1 << 20
# 2^24 f32 keys. The top 256 of 8192 take 53 us selected here and 155 filtered; the top 64 of 16384, 48 and 44.
LONGEST_SELECTION = 8192


def plan_rows(sort: Sort, traits: Traits) -> Schedule | None:
    """None where a radix sort is faster."""
    length, needs = sort.rows.length, Needs.of(sort, traits)
    total = length * sort.rows.count
    rows = SECTOR_BYTES // sort.keys.dtype.bytes if any(map(runs_across, operands(sort).values())) else 1
    shape = needs.fit(length, needs.heights(length, total), rows)
    # One radix pass sorts bytes: 2^24 in rows of 16384 take 119 us with indices, and 204 here.
    is_one_pass = sort.is_stable and sort.keys.dtype.bits == 8
    if shape and (length <= BEST_BLOCK or (total > FEW_KEYS and not is_one_pass)):
        is_paired = traits.has_paired_minimum and not sort.is_stable and sort.keys.dtype.bits <= 16 and total > length
        return Schedule((sort_rows(sort, shape._replace(block=replace(shape.block, is_paired=is_paired))),))
    is_plain = not sort.is_stable
    spares_memory = is_plain and sort.keys == sort.values and length <= LONGEST_IN_PLACE
    if not spares_memory and (schedule := _plan_buckets(sort, needs)):
        return schedule
    if spares_memory or (is_plain and not traits.forward_progress and length <= LONGEST_MERGED):
        return plan_merges(sort, needs.largest(needs.best_height, BEST_BLOCK))
    return None


def _plan_buckets(sort: Sort, needs: Needs) -> Schedule | None:
    length, lanes = sort.rows.length, needs.traits.lanes
    total = length * sort.rows.count
    if total <= FEW_KEYS:
        # Twice the block still pays for a plain sort of 2^17 keys, 26 us against 37, but not with indices: 50 and 40.
        height = 8 if length <= SMALL_BLOCK * lanes or sort.is_stable else min(16, needs.best_height)
        shape = needs.largest(height, SMALL_BLOCK * height // 8)
        fits = length <= shape.block.capacity * lanes
        return plan_buckets(sort, shape, slack=2, waits=needs.traits.forward_progress) if fits else None
    shape = needs.largest(needs.best_height, BEST_BLOCK)
    # 2^24 f32 keys in rows of 40000 take 287 us so and 395 by radix passes; with indices 656 and 496; bf16 281 and 201.
    is_wide = not sort.is_stable and sort.keys.dtype.bits >= 32
    is_faster = is_wide and total >= MANY_KEYS and length <= shape.block.capacity * min(MOST_RUNS, lanes)
    return plan_buckets(sort, shape, slack=4) if is_faster else None


def plan_short_topk(problem: TopK, traits: Traits) -> Schedule | None:
    """None where filtering the row is faster."""
    length, word = problem.rows.length, word_for(problem.keys.dtype)
    needs = Needs(traits, (word, U32))
    heights, room = needs.heights(length, length * problem.rows.count), ceil_power_of_two(problem.k)
    # A second shelf of keys is room enough for a quarter of them with their places.
    shape = Needs(traits, (word, word)).fit(length, [height for height in heights if height <= MOST_KEYS])
    if shape and length <= LONGEST_SELECTION and 4 * room <= shape.block.capacity:
        if shape.block.row_threads > traits.lanes:  # a row that has its barriers to itself can stop early
            shape = shape._replace(threads=shape.block.row_threads)
        return plan_row_topk(problem, shape, selects=True)
    shape = needs.fit(length, heights)
    is_faster = length <= max(LONGEST_SELECTION, 4 * problem.k)
    return plan_row_topk(problem, shape, selects=False) if shape and is_faster else None
