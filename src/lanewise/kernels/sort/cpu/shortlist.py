"""Top-k of rows much longer than k: the best k elements lie in the k blocks whose best elements are the best.

That holds for ties too, since blocks are contiguous and the earlier wins. So one pass at the speed of memory finds each
block's best, a smaller top-k ranks the blocks, and only k of them are read again, whatever the values are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import S64, DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import CPU_LINE_BYTES, Traits
from lanewise.ir import Launch, Value
from lanewise.kernels.sort.cpu.lookahead import prefetch_bytes
from lanewise.kernels.sort.cpu.loops import folded, number, visit_once
from lanewise.kernels.sort.cpu.operands import (
    Arguments,
    Line,
    Row,
    digits_of,
    my_share,
    row_arguments,
    shared_out,
    valid_length,
)
from lanewise.kernels.sort.cpu.partition import append_chosen
from lanewise.kernels.sort.cpu.words import Buffer
from lanewise.kernels.sort.keys import from_key, is_less, to_key
from lanewise.kernels.sort.problem import Strip, TopK, strip_arguments

STRETCH_BLOCKS = 64  # neighbouring blocks of one row, which are the least that a group takes
PREFETCH_BYTES = 4096  # 33 MB take 3.0 ms on one Zen 3 core at 512, and 2.6 from 2048 on
PREFETCH_BLOCKS = 4  # listed blocks lie anywhere, so the hardware foresees none


class Shortlist(NamedTuple):
    """The best blocks of each row, in order."""

    block: int  # keys
    bests: Strip
    numbers: Strip  # S64

    def arguments(self) -> Arguments:
        strips = strip_arguments("listed_bests", self.bests) | strip_arguments("listed_blocks", self.numbers)
        return {"block": [self.block], **strips}


@dataclass(frozen=True)
class BlockBests:
    """The best element of each block. One that lies beyond its row's length gets the last in the order."""

    element: DType
    descending: bool
    is_dense: bool
    lengths_type: DType | None

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("block_bests", traits) as builder:
            block, blocks, stretches = (ir.parameter(name, S64) for name in ("block", "blocks", "stretches"))
            with ir.count(*my_share(ir.parameter("rows", S64) * stretches)) as stretch:
                digits, first = digits_of(stretch // stretches), stretch % stretches * STRETCH_BLOCKS
                keys = Line.parameter("keys", self.element, digits, self.is_dense)
                bests = Line.parameter("bests", self.element, digits, is_dense=True)
                length = valid_length(self.lengths_type, digits)
                with ir.count(first, ir.minimum(first + STRETCH_BLOCKS, blocks)) as place:
                    bests.store(place, self._best(keys, place * block, ir.minimum((place + 1) * block, length)))
        return builder.finish()

    def _best(self, line: Line, start: Value, stop: Value) -> Value:
        """Keys stay as narrow as their elements here, so that a vector holds as many as it can."""
        raw, lanes = self.element.raw, block_lanes(self.element)
        least = ir.Variable(ir.constant(raw.limits[1], raw, lanes))

        def take(position: Value, width: int) -> None:
            if line.is_dense and width > 1:
                ir.prefetch(line.at(position + PREFETCH_BYTES // raw.bytes).pointer)
            least.set(ir.minimum(least.get(), to_key(line.load(position, width), self.element, self.descending)))

        visit_once(start, stop, lanes, take)
        return from_key(folded(ir.minimum, least.get()), self.element, self.descending)


def block_lanes(element: DType) -> int:
    """Elements that are read at once: the least that a block should have."""
    return min(CPU_LINE_BYTES // element.bytes, 32)


def read_shortlist(row: Row, digits: Sequence[Value], length: Value, work: Buffer) -> Value:
    """Gather the listed blocks' words, but for those that come after the last block's best. Gives their number."""
    words, block, wanted = row.words, ir.parameter("block", S64), ir.parameter("wanted", S64)
    bests = Line.parameter("listed_bests", words.element, digits, is_dense=True)
    numbers = Line.parameter("listed_blocks", S64, digits, is_dense=True)
    last_position = ir.minimum((numbers.load(wanted - 1).to(S64) + 1) * block, ir.parameter("length", S64)) - 1
    bar = words.encode(bests.load(wanted - 1), last_position)
    count = ir.Variable(number(0))

    def keep_contenders(position: Value, width: int) -> None:
        key = row.read(position, width)
        contends = ir.mask_bits(~is_less(bar, key))
        with ir.when(contends.differs(0)):
            append_chosen(work, count, key, contends)

    with ir.count(0, wanted) as place:
        if row.keys.is_dense:
            later = numbers.load(ir.minimum(place + PREFETCH_BLOCKS, wanted - 1)).to(S64) * block
            prefetch_bytes(row.keys.at(later).pointer, block * words.element.bytes)
        start = numbers.load(place).to(S64) * block
        visit_once(start, ir.minimum(start + block, length), words.reading_width, keep_contenders)
    return count.get()


def launch_block_bests(problem: TopK, block: int, bests: Strip, traits: Traits) -> Launch:
    keys, rows = problem.keys, problem.rows
    blocks = ceil_divide(rows.length, block)
    stretches = ceil_divide(blocks, STRETCH_BLOCKS)
    groups, share = shared_out(rows.count * stretches, min(STRETCH_BLOCKS * block, rows.length), traits)
    arguments = {
        **row_arguments(rows),
        **share,
        **strip_arguments("keys", keys),
        **strip_arguments("bests", bests),
        **strip_arguments("lengths", problem.lengths),
        "block": [block],
        "blocks": [blocks],
        "stretches": [stretches],
    }
    spec = BlockBests(keys.dtype, problem.descending, keys.step == 1, problem.lengths and problem.lengths.dtype)
    work = 4 * rows.count * rows.length
    return Launch(spec, groups, arguments, work=work, detail=f"the best of every {block} keys")
