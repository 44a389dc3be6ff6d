"""The tuned numbers of the GPU's map kernels."""

from typing import NamedTuple


class Tuning(NamedTuple):
    threads: int = 256
    unroll: int = 4  # chunks that a thread loads before it uses the first
    staged_bytes: int = 16384  # local memory that a tile aims at
    staged_chunks: int = 8  # the most chunks a thread takes of a staged tile
    # A contiguous stretch of memory costs as if it were this many bytes longer.
    aligned_overhead: int = 32
    band_rows: int = 4
    misaligned_read_overhead: int = 64
    misaligned_write_overhead: int = 96
    direct_bytes: int = 128  # an input that is contiguous for this long in the output's order is not staged
    cached_bytes: int = 16384  # a broadcast input of this size stays in the first-level cache
    long_run_chunks: int = 64  # a run this long has edges that cost less than decoding one more mode
    groups_per_processor: int = 4  # small problems take smaller tiles, to reach this many
    small_join_elements: int = 512  # for each processor: such concats go an element to a thread, and share a kernel
    wide_piece_bytes: int = 1024  # a piece whose part of a row is this long can be moved alone
    narrow_join_bytes: int = 4  # a thread's chunk, where it is made of several units
    join_units: int = 4  # the most units in a chunk: each costs three registers
    narrow_join_unroll: int = 16
    join_passes: int = 2  # of `unroll` rows, by one thread
    join_groups_per_processor: int = 32
    sectors: int = 1
    odd_scale: int = 2
    odd_threads: int = 2
    most_staged_bytes: int = 57344
    far_bytes: int = 128
    flat_bytes: int = 4096
    narrows: bool = True
    staged_join_bytes: int = 16384
    staged_join_units: int = 4


TUNING = Tuning()
