"""The tuned numbers of the GPU's map kernels. Figures are times over a copy's, on an H100."""

from typing import NamedTuple


class Tuning(NamedTuple):
    threads: int = 256  # 128 and 512 are within 2 % on large problems
    converting_threads: int = 128  # a staged tile that changes width has few chunks; on an H200, 1.11 against 1.28
    unroll: int = 4  # chunks that a thread loads before it uses one; a broadcast of rank 5 takes 1.29 with 1, else 1.07
    groups_per_processor: int = 4  # small problems take smaller tiles, to reach this many

    tile_bytes: int = 32768  # staged and written; a u8 transposition takes 1.12 with half of it, and 1.06 with it
    odd_tile_bytes: int = 65536  # where rows overhang: 8191 x 8193 bf16 takes 1.13 with half of it, and 1.07 with it
    most_local_bytes: int = 57344  # four groups still share a multiprocessor
    # A contiguous stretch costs as if it were this much longer. Odd f32 transposes in 1.04; with the two swapped, 1.08.
    stretch_overhead: int = 32
    misaligned_overhead: int = 64
    direct_bytes: int = 128  # an input contiguous for this long is not staged; at 64 bytes, direct is 1.19, staged 1.01
    cached_bytes: int = 16384  # a broadcast input of this size stays in the first-level cache
    long_run_chunks: int = 64  # shorter odd runs take in another mode; rows of 231 f32 take 1.12 without it, else 0.97
    flat_bytes: int = 4096  # odd inner modes are flattened up to here; 900 bytes take 1.10, and 13500 take 1.08
    line_threads: int = 32  # the fewest that copy a long line together; on an H200, 8 cost odd transpositions 3 %
    narrowing_line_threads: int = 8  # where copying lines is most of the work; f32 to s8 takes 1.14, and 1.22 with 32
    band_rows: int = 4  # 32 lanes are 8 chunks in each of this many rows

    small_join_elements: int = 512  # for each processor: such concats go an element to a thread, and share a kernel
    wide_piece_bytes: int = 1024  # a piece this wide is moved alone: 1.10 at 2 KB, but 4.4 at 30 bytes
    join_unroll: int = 8  # rows in flight; 400 pieces take 1.04, and 1.08 with 4
    narrow_join_bytes: int = (
        4  # a chunk of several units, each of which costs three registers: 8 bytes take 1.10, 4 take 1.0
    )
    narrow_join_passes: int = 8  # of `join_unroll` rows, to pay for a search for each unit
    join_groups_per_processor: int = 24
    staged_join_threads: int = 128  # for short rows, so that each takes more of them; on an H200, 1.13 against 1.21
    staged_join_pieces: int = 32
    staged_join_bytes: int = 16384  # three u8 planes take 1.04; with half of it 1.44, and unstaged 1.35


TUNING = Tuning()
