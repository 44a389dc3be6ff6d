"""From a problem and a chosen block to the row kernel's launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lanewise import ir
from lanewise.core.integers import ceil_divide
from lanewise.ir import Entry, Launch
from lanewise.kernels.sort.problem import OPERANDS, Rows, Sort, Strip, strip_arguments
from lanewise.kernels.sort.rows.hook import Hook
from lanewise.kernels.sort.rows.kernel import RowSort, Sorting
from lanewise.kernels.sort.rows.sources import Numbering, Piece, Walk
from lanewise.kernels.sort.slabs import MULTIPLIER_ARGUMENTS, Block


class Shape(NamedTuple):
    """A group, as a planner chooses it."""

    block: Block
    threads: int
    resident_blocks: int = 0

    @property
    def rows(self) -> int:
        return self.threads // self.block.row_threads * (1 + self.block.is_paired)

    def __str__(self) -> str:
        return f"{self.rows} rows a group, each in {self.block.row_threads} threads of {self.block.height} keys"


def operands(sort: Sort) -> dict[str, Strip]:
    return {name: strip for name in OPERANDS if (strip := getattr(sort, name))}


def arguments(strips: dict[str, Strip], rows: Rows) -> dict[str, Sequence[Entry]]:
    gathered = {**Numbering.of(rows).arguments(rows), **MULTIPLIER_ARGUMENTS}
    for name, strip in strips.items():
        gathered.update(strip_arguments(name, strip))
    return gathered


def runs_across(strip: Strip) -> bool:
    """Whether the next row is nearer than the row's next element."""
    return bool(strip.strides) and strip.step != 1 and abs(strip.strides[0]) < abs(strip.step)


def walk_for(strip: Strip, length: int, shape: Shape) -> Walk:
    if strip.step != 1:
        return Walk(
            strip.dtype, is_dense=False, is_across=shape.threads > shape.block.row_threads and runs_across(strip)
        )
    height = shape.block.height
    width = min(ir.VECTOR_BYTES // strip.dtype.bytes, height & -height)
    is_aligned = length % width == 0 and strip.row_alignment >= width * strip.dtype.bytes
    return Walk(strip.dtype, width if is_aligned else 1)


def block_for(shape: Shape, walks: Sequence[Walk]) -> Block:
    return shape.block.for_columns(shape.threads) if any(walk.is_across for walk in walks) else shape.block


def sorting_for(sort: Sort, shape: Shape) -> Sorting:
    walks = {name: walk_for(strip, sort.rows.length, shape) for name, strip in operands(sort).items()}
    return Sorting(
        block_for(shape, list(walks.values())), shape.threads, sort.descending, cleans=False, hook=None, **walks
    )


def scalar_sorting(sort: Sort, shape: Shape) -> Sorting:
    """For rows whose starts and lengths only the device knows."""
    walks = {name: Walk(strip.dtype, is_dense=strip.step == 1) for name, strip in operands(sort).items()}
    return Sorting(shape.block, shape.threads, sort.descending, cleans=False, hook=None, **walks)


def sort_rows(sort: Sort, shape: Shape) -> Launch:
    spec = RowSort(sorting_for(sort, shape), Numbering.of(sort.rows), resident_blocks=shape.resident_blocks)
    return Launch(spec, ceil_divide(sort.rows.count, shape.rows), arguments(operands(sort), sort.rows), detail=shape)


def sort_pieces(sort: Sort, shape: Shape, length: int, cleans: bool = False, hook: Hook | None = None) -> Launch:
    """Sort each block of the first `length` keys of every row. The shape has one row."""
    sorting = replace(sorting_for(sort, shape), cleans=cleans, hook=hook)
    spec, pieces = (
        RowSort(sorting, Numbering.of(sort.rows), True, shape.resident_blocks),
        ceil_divide(length, shape.block.capacity),
    )
    given = {**arguments(operands(sort), sort.rows), **Piece.arguments(pieces)}
    return Launch(spec, pieces * sort.rows.count, given, detail=f"blocks of {shape.block.capacity}")
