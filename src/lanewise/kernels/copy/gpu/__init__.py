"""The map family on GPUs. One kernel moves every map, a tile to a group.

A *tile* is a box of the normalised space. Its inner modes that are contiguous in the output are a *run*, and the others
count its *rows*. In a *sweep*, each thread takes aligned chunks of a run and writes each with one store; what is left
at the two ends of a misaligned run, its *edges*, goes an element to a thread.

An input with gaps that lies in about the output's order is *gathered* from where it is, in short chunks. One in another
order is *staged*: its share of the tile, a few contiguous *lines*, is copied into local memory in aligned chunks, and
the sweep picks its elements from there. The local copy has strides that equal the global ones modulo a chunk, so an odd
extent or an offset view needs no special case. An output in another order than the first is staged too, and written by
a sweep of its own.

`tiling` picks the tile by the costs in `shape`, `plan` derives the rest, `spec` is what is compiled in, and `tile` and
`access` build the kernel. `sheet` concatenates and splits dense pieces, and `join` any others.
`lanes` has the two maps that devices with block accesses do in registers alone.
"""

from lanewise.kernels.copy.gpu.join_plan import plan_join, plan_part
from lanewise.kernels.copy.gpu.merging import merge_launches
from lanewise.kernels.copy.gpu.plan import plan_launches

__all__ = ["merge_launches", "plan_join", "plan_launches", "plan_part"]
