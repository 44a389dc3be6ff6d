"""Tables of offsets, which turn a loop nest of any depth into one flat loop.

All tiles of a launch have one shape, so a group fills its tables once. The planner describes each as levels, the
innermost first. A level of extent 10 and block 4 visits 0, 4 and 6: the last block steps back instead of being ragged.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import S64, U8
from lanewise.core.integers import ceil_divide, round_up
from lanewise.ir import Value
from lanewise.kernels.map.cpu.elements import LINE_BYTES

PREFETCH_BYTES = 8 << 10  # 4 to 16 KB measured alike, on a Zen 3 and on a Xeon
_MOST_LEVELS = 24  # each at least doubles a table
_STEP_FIELDS = 7


class Level(NamedTuple):
    extent: int
    block: int
    strides: Sequence[int]  # one a column


class LocalMemory:
    """Hands out a launch's local bytes, and collects the arguments that describe its tables."""

    def __init__(self) -> None:
        self.size = 0
        self._steps: list[int] = []
        self.arguments: dict[str, Sequence[int]] = {"table_steps": self._steps}

    def reserve(self, size: int) -> int:
        start = self.size
        self.size += round_up(size, LINE_BYTES)
        return start

    def add_table(self, name: str, levels: Sequence[Level], columns: int, entry_bytes: int) -> None:
        """`entry_bytes` is how much of an array is read for each entry."""
        first, words = self.size // 8, columns
        for extent, block, strides in levels:
            if extent > block:
                count = ceil_divide(extent, block)
                for column, stride in enumerate(strides):
                    self._steps += (first + column, words, columns, count, block, extent - block, stride)
                words *= count
        lead = min(ceil_divide(PREFETCH_BYTES, entry_bytes) * columns, words)
        self.arguments[name] = (self.reserve(8 * words), 8 * (first + words), 8 * lead)
        self.arguments["table_step_words"] = (len(self._steps),)


class Entry(NamedTuple):
    values: list[Value]
    later: Value  # the address of the entry to prefetch for
    wraps: Value  # whether that belongs to the next tile

    def ahead(self, column: int, to_next_tile: Value) -> Value:
        """From an element of this entry to the one that is to be prefetched."""
        return ir.load(self.later, column, S64) + ir.select(self.wraps, to_next_tile, 0) - self.values[column]


class Table:
    """A table as a kernel sees it."""

    def __init__(self, name: str, columns: int) -> None:
        self.start, self._stop, self._lead = ir.parameters(name, S64, 3)
        self.columns = columns

    @contextmanager
    def entries(self) -> Iterator[Entry]:
        with ir.count(self.start, self._stop, 8 * self.columns) as place:
            values = [ir.load(local_bytes(place), column, S64) for column in range(self.columns)]
            later = place + self._lead
            wraps = later >= self._stop
            yield Entry(values, local_bytes(ir.select(wraps, later - (self._stop - self.start), later)), wraps)


def local_bytes(offset: Value) -> Value:
    return ir.advance(ir.launch_local_memory(), offset, U8)


def fill_tables(tables: Sequence[Table]) -> None:
    """Each step repeats what one column holds so far, for one more level."""
    for table in tables:
        ir.store(local_bytes(table.start), 0, ir.constant(0, S64, table.columns))
    memory, capacity = ir.launch_local_memory(), _STEP_FIELDS * _MOST_LEVELS * sum(table.columns for table in tables)
    with ir.count(0, ir.parameter("table_step_words", S64), _STEP_FIELDS) as step:
        first, words, columns, count, block, last, stride = (
            ir.parameter("table_steps", S64, capacity, step + field) for field in range(_STEP_FIELDS)
        )
        with ir.count(1, count) as repeat:
            gain, distance = ir.minimum(repeat * block, last) * stride, repeat * words
            with ir.count(first, first + words, columns) as word:
                ir.store(memory, word + distance, ir.load(memory, word, S64) + gain)
