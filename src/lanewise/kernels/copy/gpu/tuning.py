"""The tuned numbers of the GPU's map kernels. Figures are times over a copy's, on an H100."""

from typing import NamedTuple


class Tuning(NamedTuple):
    threads: int = 256  # 128 and 512 are within 2 % on large problems
    converting_threads: int = 128  # a staged tile that changes width has few chunks; on an H200, 1.11 against 1.28
    plain_threads: int = 512  # where a thread has little to decode: 1 to 2 % faster. With more, up to 29 % slower
    unroll: int = 4  # chunks that a thread loads before it uses one; a broadcast of rank 5 takes 1.29 with 1, else 1.07
    groups_per_processor: int = 4  # small problems take smaller tiles, to reach this many
    # From so many bytes a processor, wide elements that are staged or gathered take twice the groups, or a last wave of
    # large tiles would leave processors idle: five rows of s32 in 14 MB transpose in 0.61 of torch's time, not 0.84.
    middle_bytes: int = 63488
    # Up to so many elements a processor, a stage's barrier costs more than it saves. A stepped view of 12000 takes 1.48
    # staged and 0.95 by single elements; an interleaving of 700000 takes 1.63 staged and 1.14 in gathered chunks.
    tiny_elements: int = 256
    small_elements: int = 8192

    # Views with gaps. Memory fetches this much for any byte. A view is gathered where it lies if the output's order
    # fetches little more than its own would: that picks the faster route, to 6 %, for each of 191 views.
    fetch_bytes: int = 64
    gather_excess: float = 1.25
    gather_bits: int = 16  # the least fetched for an element; reversed bytes take 1.6 gathered, and 1.07 staged
    gather_span_bytes: int = 36  # a chunk spans about a sector; every tenth f32 takes 4.7, and 7.0 in chunks of 4
    gather_width: int = 4  # every fourth byte takes 2.1, and 2.7 in chunks of 16
    # From ragged blocks of 8 to channels last, these take up to 1.6 gathered and 2.5 not. Bytes lose as often as gain.
    gathered_block_bits: int = 16
    gather_elements: int = 8  # in flight in a thread; 16 are 1.5 % slower
    # Up to so many bytes of the widest array a processor, all stay in the cache, and a stage costs more than a second
    # fetch. On an H200, views of 32 bits or more take up to 30 % less time gathered, and five rows of f64 20 % less.
    cached_load_bytes: int = 98304
    cached_gather_excess: float = 2.1
    gathered_rows: int = 48  # of 64-bit elements, that the output takes in turn; beyond, the stage wins as often

    tile_bytes: int = 32768  # staged and written; a u8 transposition takes 1.12 with half of it, and 1.06 with it
    # Where rows overhang: 8191 x 8193 bf16 takes 1.13 with half of it, and 1.07 with it. Bytes from narrow
    # elements, and problems that would have few such tiles, lose up to 0.3 by it.
    odd_tile_bytes: int = 65536
    odd_groups_per_processor: int = 24
    most_shared_bytes: int = 57344  # four groups still share a multiprocessor
    # A contiguous stretch costs as if it were this much longer, in the first output and in a stage. Bytes transpose in
    # 1.04 with reads of 256 and writes of 64, and in 1.06 with 128 of each.
    written_overhead: int = 32
    staged_overhead: int = 72
    packed_overhead: int = 128  # in a 4-bit output; with 32, a stretch can be half a sector and take 2.3, not 1.15
    overhang_overhead: int = 32  # odd transpositions of bytes take up to 1.22, and to FP8 likewise; else 1.33 and 1.68
    direct_bytes: int = 128  # an input contiguous for this long is not staged; at 64 bytes, direct is 1.19, staged 1.01
    cached_bytes: int = 16384  # a broadcast input of this size stays in the first-level cache
    long_run_chunks: int = 64  # shorter odd runs take in another mode; rows of 231 f32 take 1.12 without it, else 0.97
    flat_bytes: int = 4096  # odd inner modes are flattened up to here; 900 bytes take 1.10, and 13500 take 1.08
    # Flattening with slips joins rows of at least the first into rows of at least the second. 34 rows of 152 bytes take
    # 1.16 with it and 1.52 without; 17 rows of 5 take 1.81 and 1.02.
    slipping_bytes: tuple[int, int] = (48, 512)
    most_slipping_byte_modes: int = 3  # with more, bytes take up to 1.99; unflattened, up to 1.74
    # Where a row's ends inside sectors come more often than this, tiles that hold the row whole are tried as well.
    # Of 191 such permutations, the mean went from 1.35 to 1.18 and the worst from 2.5 to 1.75.
    short_row_bytes: int = 800
    whole_row_bytes: int = 1024  # longer ones leave the stage short lines: 1168 bytes take 1.23 whole, and 1.12 cut
    # The estimate that picks among them, fitted to 736 timings: the bytes that a row's ends and a line cost, and what
    # is lost by staging everything twice and by each byte of local memory.
    end_cost: float = 62
    line_cost: float = 7.6
    restaging_cost: float = 0.24
    local_byte_cost: float = 0.08 / 32768
    line_threads: int = 32  # the fewest that copy a long line together; on an H200, 8 cost odd transpositions 3 %
    narrowing_line_threads: int = 8  # where copying lines is most of the work; f32 to s8 takes 1.14, and 1.22 with 32
    band_rows: int = 4  # 32 lanes are 8 chunks in each of this many rows

    tiny_join_elements: int = 512  # for each processor: such concats go an element to a thread, and share a kernel
    # For each processor. Up to here the map kernel's table of pieces is slow to start: 1.27 at 4 MB, and a join 1.09.
    small_join_bytes: int = 98304
    wide_piece_bytes: int = 1024  # a piece this wide is moved alone: 1.10 at 2 KB, but 4.4 at 30 bytes
    # A column of fewer bits cannot pay for a search for each unit. In 6 MB, three rows of s32 take 0.9 of torch's time
    # in units and 1.3 spliced, but one row 2.2 and 1.15.
    few_join_bits: int = 96
    large_piece_bytes: int = 655360  # repays a map of its own: four in 9 MB take 0.58 of torch's time, and 1.04 spliced
    aligned_join_unroll: int = 2  # rows in flight; 256 KB take 1.12, and 1.62 with 8
    join_unroll: int = 8  # where the search is dear: 400 pieces take 1.04, 1.08 with 4 and 1.92 with 1
    narrow_join_bytes: int = 4  # a chunk of several units, each of which costs three registers; 8 bytes take 1.10
    narrow_join_passes: int = 8  # of `join_unroll` rows, to pay for a search for each unit
    join_groups_per_processor: int = 24
    # Into blocks, bytes take 1.05 spliced and 1.24 in units; 16-bit elements take 1.04 and 1.01.
    blocked_splice_bits: int = 8
    # Chunks for each thread at one outer index. With fewer, laps are tried: blocked images of 2 x 2 take 0.9 to 1.3
    # with them and 8 to 115 without. With 4 here some joins take a fifth longer, and with 64 a tenth.
    ample_join_turns: int = 16
    least_join_turns: float = 1 / 8  # below it most of a group would be idle, so each piece is a map
    many_pieces: int = 32  # the search among more is dear

    few_sheet_rows: int = 16  # cannot pay for looking the pieces up
    least_sheet_bytes: int = 4096  # at one outer index, which a sheet keeps to: a chunk for each thread
    sheet_bytes: int = 12288  # of short rows; 8 and 16 KB are within 1 % on average
    share_bytes: int = 128  # of a piece in a sheet, so that lanes look few pieces up; 64 bytes take up to 1.9
    cut_sheet_bytes: int = 16384  # of long rows; 32 KB are up to 0.14 slower
    # The shortest lines into which long rows are cut. Written ones share sectors: 100 bytes take 3.5, and 768 take 1.1.
    read_line_bytes: int = 128
    written_line_bytes: int = 768
    sheets_per_processor: int = 2  # small problems take lower sheets, to reach this many
    sheet_unroll: int = 2  # chunks that a concat's thread has in flight; 1 and 4 are 2 to 3 % slower
    # Few, narrow byte pieces meet in the banks in a regular way. Splitting rows of 6 in two takes 0.99 rotated, else
    # 1.48; 16 pieces in rows of 74 take 1.07, else 0.97.
    rotated_row_bytes: int = 16
    launch_seams: int = 131072  # a split reads a seam's sectors twice, and so many of them cost as much as a launch


TUNING = Tuning()
