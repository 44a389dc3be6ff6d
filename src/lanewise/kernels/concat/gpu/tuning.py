"""The tuned numbers of the GPU's concat and split. Figures are times over a copy's, on an H100."""

THREADS = 256
TINY_ELEMENTS = 512  # for each processor: such concats go an element to a thread, and share a kernel
TINY_BLOCKS_PER_PROCESSOR = 4
# For each processor. Up to here the copy kernel's table of pieces is slow to start: 1.27 at 4 MB, against 1.09.
SMALL_BYTES = 98304
MANY_PIECES = 32  # the search among more is dear
# A split reads the sector at a boundary twice, and so many of them cost as much as a launch.
LAUNCH_BOUNDARIES = 131072

# The direct kernel.
WIDE_PIECE_BYTES = 1024  # a piece this wide is moved alone: 1.10 at 2 KB, but 4.4 at 30 bytes
# A column of fewer bits cannot pay for a search for each unit, so wide pieces are then maps. In 6 MB, three rows of s32
# take 0.9 of torch's time here, but one row 2.2.
FEW_COLUMN_BITS = 96
ALIGNED_UNROLL = 2  # rows in flight; 256 KB take 1.12, and 1.62 with 8
SMALL_UNROLL = 4
SEARCHING_UNROLL = 8  # where the search is dear: 400 pieces take 1.04, 1.08 with 4 and 1.92 with 1
NARROW_VECTOR_BYTES = 4  # a vector of several units, each of which costs three registers; 8 bytes take 1.10
NARROW_PASSES = 8  # of SEARCHING_UNROLL rows, to pay for a search for each unit
BLOCKS_PER_PROCESSOR = 24
# Vectors for each thread at one outer index. With fewer, modes are fused into the row: blocked images of 2 x 2 take
# 0.9 to 1.3 so, and 8 to 115 otherwise. With 4 here some concats take a fifth longer, and with 64 a tenth.
AMPLE_VECTORS = 16
LEAST_VECTORS = 1 / 8  # below it most of a thread block would be idle, so each piece is a map

# The staged kernel.
FEW_ROWS = 16  # cannot pay for looking the pieces up
LEAST_TILE_BYTES = 4096  # at one outer index, which a tile keeps to: a vector for each thread
TILE_BYTES = 12288  # of short rows; 8 and 16 KB are within 1 % on average
CUT_TILE_BYTES = 16384  # of long rows; 32 KB are up to 0.14 slower
MOST_SHARED_BYTES = 57344  # for an occupancy of four thread blocks
SHARE_BYTES = 128  # of a piece in a tile, so that a warp looks few pieces up; 64 bytes take up to 1.9
# The shortest lines into which long rows are cut. Written ones share sectors: 100 bytes take 3.5, and 768 take 1.1.
READ_LINE_BYTES = 128
WRITTEN_LINE_BYTES = 768
TILES_PER_PROCESSOR = 2  # small problems take lower tiles, to reach this many
TILE_UNROLL = 2  # vectors that a concat's thread has in flight; 1 and 4 are 2 to 3 % slower
# Few, narrow byte pieces have regular bank conflicts. Splitting rows of 6 in two takes 0.99 rotated, else 1.48;
# 16 pieces in rows of 74 take 1.07, else 0.97.
ROTATED_ROW_BYTES = 16
