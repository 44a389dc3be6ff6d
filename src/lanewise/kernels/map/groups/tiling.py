"""The tile for a launch, and the tuned numbers behind it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lanewise.core.integers import ceil_divide, ceil_power_of_two
from lanewise.core.traits import Traits
from lanewise.kernels.map.groups.problem import MAX_SPAN, WHOLE
from lanewise.kernels.map.groups.spec import Shape


class Tuning(NamedTuple):
    threads: int = 256
    # On an H100, bf16 to MXFP4 took 1.01 times a copy's time with these, and 1.07 with half the width or one cell.
    vector_bytes: int = 32  # of the widest array, in a thread's vector
    vector_elements: int = 16
    cells: int = 2  # vectors that a thread holds
    columns: int = 512  # of a tile whose groups lie along its rows
    row_threads: int = 1024  # the most that share a whole row
    # A tile whose groups or arrays lie along its columns is a square.
    # On an H200, both ways of 1x128 took 1.13 times a copy's time, and 1.4 with three groups resident, which spill.
    square: int = 128
    square_width: int = 8
    square_rows: int = 8
    square_resident: int = 2
    parts_per_processor: int = 4  # of a tensor's statistic
    # Longer columns and rows are reduced in parts of this length. It is fixed, so no sum depends on the batch size.
    part_spans: tuple[int, int] = (512, 1 << 16)
    few_rows: int = 2
    cpu_width: int = 32
    cpu_columns: int = 128  # on Zen 3, mxfp8 took 3.4 ms with these, 3.8 with 64 and 3.6 with 256
    cpu_ahead: int = 1024  # elements
    cpu_elements: int = 1 << 14  # that one group takes, so that decoding its place costs little


TUNING = Tuning()


def choose_shape(
    extents: tuple[int, int],
    spans: Sequence[tuple[int, int]],
    widest_bytes: int,
    is_crossed: bool,
    size: int,
    traits: Traits,
) -> Shape:
    """`spans` are those of the reductions to be done. `is_crossed`: some array's neighbours lie along the rows."""
    tuning, (rows, columns) = TUNING, extents
    across = [span for _, span in spans if 1 < span <= MAX_SPAN]
    least, reach = max(across, default=1), max(ceil_power_of_two(columns), 2)
    if traits.kind == "cpu":
        width = min(tuning.cpu_width, reach, *across)
        return Shape(width, max(min(tuning.cpu_columns, reach), least) // width, 1)
    if traits.registers <= 128:
        tuning = tuning._replace(vector_elements=8, cells=1)
    threads = min(tuning.threads, traits.group_threads)
    width = min(tuning.vector_bytes // widest_bytes, tuning.vector_elements, reach, *across)
    if columns < 4 * width and columns % (width // 2 or 1) == 0 != columns % width:
        width //= 2
    if is_crossed or any(span != 1 for span, _ in spans):
        width = min(width, tuning.square_width)
        # Few rows get a flatter tile. Its heights are far apart, so that few kernels serve all batch sizes.
        most_down = next((down for down in (1, 4) if rows <= down * tuning.square_rows), threads)
        side = max(tuning.square, threads // most_down * width)
        threads_across = min(max(min(side, reach), least) // width, threads)
        threads_down = min(
            threads // threads_across, max(most_down, traits.lanes // threads_across), tuning.square // 2
        )
        return Shape(width, 1, tuning.square_rows, threads_across, threads_down, tuning.square_resident)
    if any(span == WHOLE or span > MAX_SPAN for _, span in spans):
        return _for_whole_rows(ceil_divide(max(columns, least), width), width, threads, tuning, traits)
    if size <= traits.processors * threads * width * tuning.cells:
        tuning = tuning._replace(cells=1)
    if rows < threads * width // tuning.columns and columns >= threads * width:
        return Shape(width, tuning.cells, 1, threads)
    threads_across = max(min(tuning.columns, reach), least) // width
    return Shape(width, 1, tuning.cells, threads_across, threads // threads_across)


def _for_whole_rows(vectors: int, width: int, threads: int, tuning: Tuning, traits: Traits) -> Shape:
    chunks = tuning.cells * max(1, tuning.vector_elements // width)
    needed = ceil_power_of_two(ceil_divide(vectors, chunks))
    if (
        chunks % 2 == 0
        and 4 * traits.lanes <= needed <= min(tuning.row_threads, traits.group_threads)
        and vectors <= needed * chunks * 3 // 4
    ):
        needed, chunks = needed // 2, chunks * 3 // 2
    across = min(needed, tuning.row_threads, traits.group_threads)
    if across < traits.lanes:  # a short row is read by neighbouring lanes, and a thread takes several rows
        across = min(ceil_power_of_two(vectors), traits.lanes)
        used = ceil_power_of_two(ceil_divide(vectors, across))
        return Shape(width, used, min(chunks // used, tuning.few_rows), across, threads // across)
    return Shape(width, chunks, 1, across, max(1, threads // across))
