"""Top-k of rows much longer than k: the best k elements lie in the k blocks whose best elements are the best.

That holds for ties too, since blocks are contiguous and the earlier wins. So one pass at the speed of memory finds each
block's best, a smaller top-k ranks the blocks, and only k of them are read again, whatever the values are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import S64, DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.ir import Launch, Value
from lanewise.kernels.sort.cpu.operands import (
    Arguments,
    Line,
    Row,
    digits_of,
    my_share,
    row_arguments,
    shared_out,
    strip_arguments,
    valid_length,
)
from lanewise.kernels.sort.cpu.partition import compress
from lanewise.kernels.sort.cpu.words import Buffer, Words, number
from lanewise.kernels.sort.keys import is_less
from lanewise.kernels.sort.problem import Strip, TopK

STRETCH_BLOCKS = 64  # neighbouring blocks of one row, which are the least that a group takes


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

    def _best(self, keys: Line, start: Value, stop: Value) -> Value:
        words = Words.narrowest(self.element, 1, is_stable=False)
        least = ir.Variable(words.greatest(words.lanes())[0])
        _visit(
            start,
            stop,
            words.lanes(),
            lambda at, width: least.set(ir.minimum(least.get(), words.rank(keys.load(at, width)))),
        )
        folded = least.get()
        while folded.width > 1:
            folded = ir.minimum(folded[: folded.width // 2], folded[folded.width // 2 :])
        return words.bits((folded,))


def _visit(start: Value, stop: Value, lanes: int, visit: Callable[[Value, int], None]) -> None:
    """Each position once: by pairs of vectors, and what is left one by one."""
    whole = start + (ir.maximum(stop - start, 0) & -2 * lanes)
    with ir.count(start, whole, 2 * lanes) as position:
        visit(position, lanes)
        visit(position + lanes, lanes)
    with ir.count(whole, stop) as position:
        visit(position, 1)


def read_shortlist(row: Row, digits: Sequence[Value], length: Value, work: Buffer) -> Value:
    """Gather the words of the listed blocks, but for those that come after the last block's best. Gives their number."""
    words, block, wanted = row.words, ir.parameter("block", S64), ir.parameter("wanted", S64)
    bests = Line.parameter("listed_bests", words.element, digits, is_dense=True)
    numbers = Line.parameter("listed_blocks", S64, digits, is_dense=True)
    last_position = ir.minimum((numbers.load(wanted - 1).to(S64) + 1) * block, ir.parameter("length", S64)) - 1
    bar = words.encode(bests.load(wanted - 1), last_position)
    count = ir.Variable(number(0))

    def keep_contenders(position: Value, width: int) -> None:
        key = row.read(position, width)
        packed, kept = compress(key, ~is_less(bar, key))
        work.store(count.get(), packed)
        count.set(count.get() + kept)

    with ir.count(0, wanted) as place:
        start = numbers.load(place).to(S64) * block
        _visit(start, ir.minimum(start + block, length), words.lanes(), keep_contenders)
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
        "flips": [Words.narrowest(keys.dtype, 1, is_stable=False).flips(problem.descending)],
        "block": [block],
        "blocks": [blocks],
        "stretches": [stretches],
    }
    spec = BlockBests(keys.dtype, keys.step == 1, problem.lengths and problem.lengths.dtype)
    work = 4 * rows.count * rows.length
    return Launch(spec, groups, arguments, work=work, detail=f"the best of every {block} keys")
