"""A CPU's plain gather or scatter of elements or short rows, where finding a tile would cost more than moving it.

Each index moves one *item*: so many contiguous bytes, in pieces of a power of two of which the last steps back. Items
lie along *lines*, and a task walks some of them in order, so the last of equal indices wins.

    x[:, indices] of shape (3, 5, 6), f32       3 lines of 5 items, each moved as bytes 0 to 15 and 8 to 23
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from lanewise import ir
from lanewise.blocks.addresses import strided_offset
from lanewise.core.dtypes import POINTER, S64, U8, U64, UNSIGNED, DType
from lanewise.core.integers import ceil_divide, floor_power_of_two
from lanewise.core.space import Mode, fuse
from lanewise.core.traits import CPU_LINE_BYTES, Traits
from lanewise.core.view import ALIGNMENT, View, strided
from lanewise.ir import Address, Launch, Value
from lanewise.kernels.copy.cpu.loop import outgrows_cache

_MOST_PIECES = 8  # on a Zen core, rows of 12 bytes took a third as long as in tiles, and rows of 256 as long
_WIDEST_PIECE = 32  # bytes
_SHORTEST_LINE = 8
_TASK_BYTES = 1 << 16
_AHEAD = 24  # items whose places are prefetched
_AT_ONCE = 8  # single elements
_NEAR_BYTES = 1 << 20  # places within these are taken to be cached


@dataclass(frozen=True)
class ShortMoves:
    is_gather: bool
    piece: int
    pieces: int
    index_type: DType
    line_digits: int
    is_dense: bool  # items are single pieces that lie side by side, as do the indices and what they choose from
    prefetches: bool
    is_streamed: bool  # the result of a gather is written past the caches

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("move_items", traits) as builder:
            length, share, total = ir.parameters("counts", U64, 3)
            start, walker = ir.block_index().to(U64) * share, _Walker(self)
            stop, done = ir.minimum(start + share, total), ir.Variable(start)
            with ir.repeat():
                ir.leave_if(done.get() >= stop)
                first, *line = ir.digits(done.get(), "lines", 1 + self.line_digits)
                end = ir.minimum(length, first + stop - done.get())
                walker.walk(line, first.to(S64), end.to(S64))
                done.set(done.get() + end - first)
        return builder.finish()


class _Walker:
    """The arrays are the plain one, the indexed one and the indices. Their strides count bytes."""

    def __init__(self, spec: ShortMoves) -> None:
        self._spec, self._arrays = spec, ir.parameters("arrays", POINTER, 3)
        self._strides = [ir.parameters(f"strides_{array}", S64, spec.line_digits) for array in range(3)]
        self._extent, self._wrap, self._last_piece, self._missing = ir.parameters("lookup", S64, 4)
        dense = [ir.constant(step, S64) for step in (spec.piece, 0, spec.index_type.bytes, spec.piece)]
        *self._steps, self._stride = dense if spec.is_dense else ir.parameters("steps", S64, 4)

    def walk(self, line: list[Value], first: Value, end: Value) -> None:
        zero, spec = ir.constant(0, S64), self._spec
        starts = [ir.advance(at, strided_offset(zero, line, own), U8) for at, own in zip(self._arrays, self._strides)]
        if spec.is_dense:
            whole = end - (end - first & _AT_ONCE - 1)
            with ir.count(first, whole, _AT_ONCE) as item:
                self._move_several(starts, item, end)
            first = whole
        with ir.count(first, end) as item:
            self._move_any(starts, item, end)

    def _move_several(self, starts: list[Value], first: Value, end: Value) -> None:
        """One test serves them all, unless an index is negative or names nothing."""
        spec = self._spec
        indices = ir.load(starts[2], first, spec.index_type, _AT_ONCE, alignment=1).to(S64)
        has_others = ir.mask_bits(indices.bits_as(U64) >= self._extent.bits_as(U64)).differs(0)
        if spec.line_digits:  # what the next line chooses from, which would else come from memory in a random order
            ir.prefetch(ir.advance(starts[1], self._strides[1][0] + first * spec.piece, U8))
        with ir.when(~has_others):
            for item in [first + place for place in range(_AT_ONCE)]:
                self._move(starts, item, self._index(starts, item))
        with ir.when(has_others), ir.count(first, first + _AT_ONCE) as item:
            self._move_any(starts, item, end)

    def _move_any(self, starts: list[Value], item: Value, end: Value) -> None:
        spec, index = self._spec, self._index(starts, item)
        if spec.prefetches:
            later = self._place(starts, item, self._index(starts, ir.minimum(item + _AHEAD, end - 1)))
            for byte in range(0, spec.piece * spec.pieces, CPU_LINE_BYTES):
                ir.prefetch(ir.advance(later, byte, U8))
            ir.prefetch(ir.advance(later, self._last_piece + spec.piece - 1, U8))
        if spec.index_type.kind == "signed":
            index = index + (index >> 63 & self._wrap)
        exists = index.bits_as(U64) < self._extent.bits_as(U64)
        with ir.when(exists):
            self._move(starts, item, index)
        if spec.is_gather:
            with ir.when(~exists):
                word, width = self._words()
                for pointer in self._pieces(self._plain(starts, item)):
                    ir.store(pointer, 0, ir.fit(self._missing.to(word), word, width), alignment=1)

    def _move(self, starts: list[Value], item: Value, index: Value) -> None:
        ends = self._pieces(self._place(starts, item, index)), self._pieces(self._plain(starts, item))
        for source, target in zip(*(ends if self._spec.is_gather else ends[::-1])):
            words, is_streamed = ir.load(source, 0, *self._words(), alignment=1), self._spec.is_streamed
            ir.store(target, 0, words, alignment=ALIGNMENT if is_streamed else 1, streaming=is_streamed)

    def _index(self, starts: list[Value], item: Value) -> Value:
        return ir.load(ir.advance(starts[2], item * self._steps[2], U8), 0, self._spec.index_type, alignment=1).to(S64)

    def _plain(self, starts: list[Value], item: Value) -> Value:
        return ir.advance(starts[0], item * self._steps[0], U8)

    def _place(self, starts: list[Value], item: Value, index: Value) -> Value:
        return ir.advance(starts[1], item * self._steps[1] + index * self._stride, U8)

    def _pieces(self, start: Value) -> list[Value]:
        piece, pieces = self._spec.piece, self._spec.pieces
        whole = [ir.advance(start, piece * place, U8) for place in range(max(pieces - 1, 1))]
        return [*whole, ir.advance(start, self._last_piece, U8)] if pieces > 1 else whole

    def _words(self) -> tuple[DType, int]:
        word = UNSIGNED[8 * min(self._spec.piece, 8)]
        return word, self._spec.piece // word.bytes


def launch_short_moves(source: View, target: View, traits: Traits) -> Launch | None:
    """Of views of one unsigned type. None if the kernel of rows is better."""
    plain, indexed = (target, source) if source.lookup else (source, target)
    lookup, size = indexed.lookup, plain.dtype.bytes
    assert lookup
    views = plain, indexed, lookup.indices
    if plain.lookup or plain.dtype.bits < 8 or len(lookup.digits) > 1 or plain.padded != plain.shape:
        return None
    if any(view.strides is None for view in views):
        return None
    in_bytes = [[stride * view.dtype.bytes for stride in view.strides or ()] for view in views]
    modes = list(fuse([Mode(extent, tuple(own)) for extent, *own in zip(plain.shape, *in_bytes) if extent > 1][::-1]))
    item = size * modes.pop(0).extent if modes and modes[0].strides == (size, size, 0) else size
    piece = min(floor_power_of_two(item), _WIDEST_PIECE)
    if not modes or item > _MOST_PIECES * piece:
        return None
    line, *outer = modes
    is_crossed = any(0 < abs(mode.strides[0]) < abs(line.strides[0]) for mode in outer)
    if not line.strides[2] or is_crossed or (outer and line.extent < _SHORTEST_LINE):
        return None
    stride, total = lookup.digits[0][1] * size, prod([mode.extent for mode in modes])
    steps, is_far = (*line.strides, stride), abs(stride) * lookup.extent > _NEAR_BYTES
    is_dense = steps == (piece, 0, lookup.indices.dtype.bytes, piece) and item == piece <= U64.bytes
    prefetches = is_far and not is_dense
    is_aligned = item % piece == 0 and (plain.misalignment + plain.offset * size | piece) % ALIGNMENT == 0
    is_whole = plain.varying_digits == strided(plain.dtype, plain.shape).varying_digits
    is_streamed = indexed is source and is_aligned and is_whole and outgrows_cache([plain], [plain], traits)
    pieces, index_type = ceil_divide(item, piece), lookup.indices.dtype
    spec = ShortMoves(indexed is source, piece, pieces, index_type, len(outer), is_dense, prefetches, is_streamed)
    share = total if indexed is target and lookup.may_repeat else _TASK_BYTES // max(item, 8)
    missing = sum([lookup.missing % (1 << 8 * size) << shift for shift in range(0, 64, 8 * size)])
    arguments: dict[str, list[ir.Entry]] = {
        "arrays": list(map(Address.of, views)),
        "counts": [line.extent, share, total],
        "lines": [*ir.pack_radices([mode.extent for mode in modes[:-1]], U64)],
        "lookup": [lookup.extent, 0 if lookup.indexing.masked else lookup.extent, item - piece, missing],
        "steps": list(steps),
    }
    arguments |= {f"strides_{array}": [mode.strides[array] for mode in outer] for array in range(3)}
    work = total * (2 * max(item, CPU_LINE_BYTES if is_far else 0) + lookup.indices.dtype.bytes)
    return Launch(spec, ceil_divide(total, share), arguments, work=work, detail=f"{total} items of {item} bytes")
