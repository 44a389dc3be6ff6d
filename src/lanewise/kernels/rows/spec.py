"""All that shapes the code of a map with reductions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from lanewise.core.dtypes import DType
from lanewise.core.traits import Traits
from lanewise.formula.typed import TypedFormula
from lanewise.ir import Kernel, Value
from lanewise.kernels.rows.problem import Kind
from lanewise.kernels.rows.recipes import Recipe

Cell: TypeAlias = tuple[int, int]  # one of a thread's vectors: its row, and its chunk in that row


class Shape(NamedTuple):
    """How the threads share a tile. Each holds `chunks` vectors in each of `rows` neighbouring rows."""

    width: int
    chunks: int
    rows: int
    threads_across: int = 1
    threads_down: int = 1
    resident: int = 0  # groups that should fit a processor, which caps their registers
    looks_ahead: bool = False  # too few groups fit a processor to hide a load, so each prefetches a later one's tile

    @property
    def threads(self) -> int:
        return self.threads_across * self.threads_down

    @property
    def chunk_columns(self) -> int:
        """From one of a thread's vectors to its next in the row."""
        return self.width * self.threads_across

    @property
    def extents(self) -> tuple[int, int]:
        """The tile's rows and columns."""
        return self.rows * self.threads_down, self.chunks * self.chunk_columns

    @property
    def is_tall(self) -> bool:
        """Whether a thread holds enough rows to have runs along them."""
        return self.rows > 2

    def corner_of(self, thread: Value) -> tuple[Value, Value]:
        """The row and column, within the tile, of a thread's first element."""
        if self.threads_down == 1:
            return thread & 0, thread * self.width
        return thread // self.threads_across * self.rows, thread % self.threads_across * self.width

    @property
    def cells(self) -> list[Cell]:
        return [(row, chunk) for row in range(self.rows) for chunk in range(self.chunks)]


class Access(NamedTuple):
    """How a view's elements lie: side by side along the columns or the rows, one for a whole vector, or anyhow."""

    view: int
    dtype: DType
    pattern: Literal["columns", "rows", "same", "scattered"]
    alignment: int  # in bytes, of a thread's run; 0 if a run of 4-bit elements may start or end inside a byte
    is_late: bool = False  # it is read when it is first used, rather than at the start
    shares_sectors: bool = False  # a result whose lines in a tile are short, and may start inside a sector


class Reduction(NamedTuple):
    step: int
    kind: Kind
    spans: tuple[int, int]  # in rows and columns
    is_cut: tuple[bool, bool]  # whether an edge may pass through a group, whose part beyond it is then left out
    # "tile": each tile has whole groups. "loop": the tiles of one group of threads do. "given": it is read from
    # `access`. "parts": it is the tensor's, and an earlier launch left a value for each of its groups of threads.
    # "relayed": earlier groups of threads of this launch leave it in `access`.
    source: Literal["tile", "loop", "given", "parts", "relayed"]
    access: Access | None = None


class TableAccess(NamedTuple):
    """How an array with an entry for each group is indexed."""

    view: int  # also the first of its coordinates' columns
    shifts: tuple[tuple[int, ...], ...]  # for each coordinate, where its digits start; none: by the group of threads
    is_padded: bool


class Write(NamedTuple):
    step: int
    access: Access
    recipe: Recipe | None
    reductions: tuple[int, ...]  # that the recipe takes
    tables: tuple[TableAccess, ...]  # for the scale that it makes of each


@dataclass(frozen=True)
class GroupSpec:
    computation: TypedFormula
    shape: Shape
    reads: tuple[tuple[int, Access], ...]  # with the position of each among the formula's arguments
    reductions: tuple[Reduction, ...]  # each after those that it needs
    statistics: tuple[tuple[int, int], ...]  # for each of the formula's, its step and its reduction
    writes: tuple[Write, ...]
    goals: tuple[tuple[int, TableAccess], ...]  # reductions that are themselves the results, in a launch without writes
    columns: int  # of strides: one for each view, and for each further coordinate of a table
    batch_modes: int
    index_type: DType
    overhangs: tuple[bool, bool]  # whether a tile may reach beyond the last row, and beyond the last column
    is_ragged: tuple[bool, bool]  # whether an edge may cut through a thread's rows, and through a vector
    loop: Literal["", "columns", "rows"]  # the direction in which a group of threads walks several tiles
    is_column_major: bool  # whether tiles are counted down the rows first

    def build(self, traits: Traits) -> Kernel:
        from lanewise.kernels.rows.kernel import build

        return build(self, traits)
