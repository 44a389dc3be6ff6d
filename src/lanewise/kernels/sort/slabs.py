"""HotSort's slab sort and block sort, as steps that any kernel can take.

Each thread holds `height` keys in registers, and `row_threads` neighbouring threads hold a row. Sorted, key j of the
row's thread t has rank `t * height + j`. A thread first sorts its own keys with a network. Then runs of 2, 4, 8 ...
threads are merged: each key meets its mirror image in the run (a flip), then keys half as far apart, and so on, until
what is left to order lies within each thread.

Threads that are near each other meet by shuffles, one stage at a time. For longer runs the keys go through local
memory, and come back dealt out so that a *window* of several stages lies within each thread's registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from lanewise import ir
from lanewise.core.dtypes import U16, U32, DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.ir import Value
from lanewise.kernels.sort import networks
from lanewise.kernels.sort.keys import Key, choose, is_less
from lanewise.kernels.sort.teams import synchronise

# What a launch must add to its arguments if its block has a `multiplied` share.
MULTIPLIER_ARGUMENTS = {"minus_one": (-1,)}
# In longer rows the levels share their code in a loop, to spare the instruction cache. An H100 sorts 2^25 keys with
# indices in rows of 256 in 203 us so and 251 unrolled, and in rows of 8192 in 542 us and 902.
LONGEST_UNROLLED = 128
BANKS = 32


@dataclass(frozen=True)
class Block:
    """How threads share a row, and how they trade its keys."""

    height: int  # keys a thread; even or 1 if a row has several threads
    row_threads: int = 1  # a power of two
    chunk: int = 1  # keys in one access of local memory: a power of two that divides the height
    # The longest run of threads that merges by shuffles alone. If it is a whole set of lanes, shuffles also do the last
    # stages of longer runs, as in HotSort.
    shuffled: int = 16
    multiplied: int = 0  # of every 6 comparators, how many find their greater key on the multiplier
    skew: int = 0  # spare places after each row in local memory, for accesses that run across the rows
    is_paired: bool = False  # each 32-bit word holds 16-bit keys of two rows

    @property
    def capacity(self) -> int:
        return self.height * self.row_threads

    @property
    def pitch(self) -> int:
        """Places from one thread's keys to the next's. An odd number of chunks spreads the threads over the banks."""
        return (self.height // self.chunk | 1) * self.chunk

    @property
    def row_pitch(self) -> int:
        return self.row_threads * self.pitch + self.skew

    def shelf_bytes(self, threads: int, word: DType) -> int:
        """The local memory that holds one word of every key of a group."""
        return threads // self.row_threads * self.row_pitch * word.bytes

    def for_columns(self, threads: int) -> Block:
        """The block with its rows set off against each other, so that a few columns are spread over the banks."""
        columns = (
            max(BANKS * self.row_threads // threads, 1) if self.row_threads >= BANKS else int(self.row_threads > 1)
        )
        return replace(self, chunk=1, skew=columns)

    def shuffled_run(self, traits: Traits) -> int:
        return min(self.shuffled, traits.warp_size) if traits.has_shuffles else 1

    def own_place(self) -> Value:
        """Where this thread's first key lies on a shelf."""
        thread = ir.thread_index()
        return thread * self.pitch + (thread // self.row_threads * self.skew if self.skew else 0)

    def place_of(self, position: Value) -> Value:
        """The place in its row of the element at a position."""
        gap = self.pitch - self.height
        return position + position // self.height * gap if gap and self.row_threads > 1 else position

    def position_at(self, place: Value) -> Value:
        """The position in its row of the element at a place."""
        gap = self.pitch - self.height
        if not gap or self.row_threads == 1:
            return place
        return place - ir.multiply_high(place, ceil_divide(1 << 32, self.pitch)) * gap


@dataclass(frozen=True)
class Shelf:
    """Local memory for one word of every key, laid out as the block says."""

    block: Block
    memory: Value
    word: DType

    def put(self, place: Value, offset: int, words: Sequence[Value]) -> None:
        """Store neighbours from a place that is a multiple of their number, or of the chunk."""
        start, width = ir.advance(self.memory, place, self.word), self._width(len(words))
        for first in range(0, len(words), width):
            ir.store(start, offset + first, ir.join(words[first : first + width]), alignment=width * self.word.bytes)

    def get(self, place: Value, offset: int, number: int) -> list[Value]:
        start, width = ir.advance(self.memory, place, self.word), self._width(number)
        chunks = [
            ir.load(start, offset + first, self.word, width, alignment=width * self.word.bytes)
            for first in range(0, number, width)
        ]
        return [word for chunk in chunks for word in chunk.elements()]

    def look_up(self, row_place: Value, place: Value, offset: int = 0) -> Value:
        """The word at a place in a row."""
        return ir.load(ir.advance(ir.advance(self.memory, row_place, self.word), place, self.word), offset, self.word)

    def _width(self, number: int) -> int:
        return min(self.block.chunk, number & -number, ir.VECTOR_BYTES // self.word.bytes)


class Slabs:
    """Sorts the rows that a group holds. The whole group must call it together.

    `shelves` has one for each word of a key (of 32 or 64 bits), unless shuffles reach the whole row. Nobody may be
    reading them at the start. Afterwards a thread may write its own places at once, and others after a barrier.
    """

    def __init__(self, block: Block, shelves: Sequence[Shelf] = ()) -> None:
        self._block, self._shelves = block, shelves
        self._comparators = count()

    def sort(self, keys: Sequence[Key], row_threads: Value | None = None) -> list[Key]:
        """Rows may have fewer threads than the block's: a power of two that is the same in the whole group."""
        cells = Cells(self.apply(networks.sorter(len(keys)), keys))
        runs = [2 << level for level in range(self._block.row_threads.bit_length() - 1)]
        if row_threads is None and self._block.capacity <= LONGEST_UNROLLED:
            for each in runs:
                self._merge(cells, ir.constant(each, U32), [each], flips=True)
            return cells.get()
        run = ir.Variable(ir.constant(2, U32))
        with ir.repeat():
            ir.leave_if(run.get() > (runs[-1] if row_threads is None else row_threads))
            self._merge(cells, run.get(), runs, flips=True)
            run.set(run.get() * 2)
        return cells.get()

    def clean(self, keys: Sequence[Key]) -> list[Key]:
        """Sort a bitonic row."""
        cells, run = Cells(keys), self._block.row_threads
        self._merge(cells, ir.constant(run, U32), [run], flips=False)
        return cells.get()

    def apply(self, network: networks.Network, keys: Sequence[Key]) -> list[Key]:
        return networks.apply(network, keys, self._order)

    def _order(self, a: Key, b: Key) -> tuple[Key, Key]:
        least, greatest = self._extremes(a, b)
        share = self._block.multiplied
        if next(self._comparators) * share % 6 >= share:
            return least, greatest
        return least, tuple(map(_other_of, a, b, least))

    def _extremes(self, a: Key, b: Key) -> tuple[Key, Key]:
        if not _is_narrow(a):
            swaps = is_less(b, a)
            return choose(swaps, b, a), choose(swaps, a, b)
        mine, theirs = (word.bits_as(U16 if self._block.is_paired else U32) for word in (*a, *b))
        return (ir.minimum(mine, theirs).bits_as(U32),), (ir.maximum(mine, theirs).bits_as(U32),)

    def _keep(self, is_lower: Value, mine: Key, theirs: Key) -> Key:
        if _is_narrow(mine):
            return choose(is_lower, *self._extremes(mine, theirs))
        return choose(is_less(mine, theirs) ^ is_lower, theirs, mine)

    def _merge(self, cells: Cells, run: Value, runs: Sequence[int], flips: bool) -> None:
        """Sort each run of threads, whose halves are sorted (if it `flips`) or which is bitonic. `run` is in `runs`."""
        block, traits = self._block, ir.traits()
        staged = runs[-1] if block.height == 1 else min(block.shuffled_run(traits), runs[-1])
        finest = staged if staged == traits.warp_size else 1
        for each in runs:
            if flips and each <= staged:
                with ir.when(run.equal(each)):
                    cells.set(self._meet(cells.get(), each // 2, flips=True))
        if windowed := [each for each in runs if each > staged]:
            with ir.when(run > staged):
                self._put(block.own_place(), 0, cells.get())
                self._merge_on_shelves(run, windowed, finest, flips)
                cells.set(self._get(block.own_place(), 0, block.height))
        # The length of the bitonic runs that are left, and the most that it can be.
        left = ir.select(run > staged, finest, run >> int(flips))
        longest = max(finest if each > staged else each >> int(flips) for each in runs)
        for distance in (longest >> level for level in range(1, longest.bit_length())):
            with ir.when(left > distance):
                cells.set(self._meet(cells.get(), distance, flips=False))
        cells.set(self.apply(networks.cyclic_merger(block.height), cells.get()))

    def _meet(self, keys: list[Key], distance: int, flips: bool) -> list[Key]:
        """One stage between threads `distance` apart, or between mirror images in runs of twice that."""
        block, thread = self._block, ir.thread_index()
        partner = 2 * distance - 1 if flips else distance
        if distance < block.shuffled_run(ir.traits()):
            received = [tuple(ir.shuffle_xor(word, partner) for word in key) for key in keys]
        else:
            self._put(block.own_place(), 0, keys)
            synchronise(2 * distance)
            received = self._get(block.own_place() + ((thread ^ partner) - thread) * block.pitch, 0, len(keys))
            synchronise(2 * distance)
        is_lower = (thread & distance).equal(0)
        return [self._keep(is_lower, *pair) for pair in zip(keys, received[::-1] if flips else received)]

    def _merge_on_shelves(self, run: Value, runs: Sequence[int], finest: int, flips: bool) -> None:
        """The stages between threads that are `finest` or more apart."""
        # Windows end on powers of the widest, where their accesses meet the fewest bank conflicts.
        chunks = self._block.height // self._block.chunk
        widest = max(chunks & -chunks, 2)
        strides = [stride for power in range(runs[-1].bit_length()) if (stride := finest * widest**power) < runs[-1]]
        for each in runs:
            with ir.when(run.equal(each)):
                synchronise(each)
                stride = max(stride for stride in strides if stride < each)
                self._merge_window(each // stride, stride, flips)
        for stride in reversed(strides[:-1]):
            with ir.when(run > stride * widest):
                self._merge_window(widest, stride, flips=False)

    def _merge_window(self, members: int, stride: int, flips: bool) -> None:
        """Merge across `members` threads that lie `stride` apart. Each does so for its share of their keys."""
        block, thread = self._block, ir.thread_index()
        share, member = block.height // members, thread // stride & members - 1
        first = block.own_place() - member * (stride * block.pitch)
        mirrored = first + (stride - 1 - (thread & stride - 1) * 2) * block.pitch + (members - 1 - member) * share
        spots = [
            (mirrored, source * stride * block.pitch, -1)
            if flips and source >= members // 2
            else (first + member * share, source * stride * block.pitch, 1)
            for source in range(members)
        ]
        lists = [self._get(place, offset, share)[::direction] for place, offset, direction in spots]
        network = networks.flip_merger(members // 2, members // 2) if flips else networks.bitonic_merger(members)
        merged = zip(*[self.apply(network, column) for column in zip(*lists)])
        for (place, offset, direction), keys in zip(spots, merged):
            self._put(place, offset, keys[::direction])
        synchronise(members * stride)

    def _put(self, place: Value, offset: int, keys: Sequence[Key]) -> None:
        for shelf, words in zip(self._shelves, zip(*keys), strict=True):
            shelf.put(place, offset, words)

    def _get(self, place: Value, offset: int, number: int) -> list[Key]:
        return list(zip(*[shelf.get(place, offset, number) for shelf in self._shelves]))


class Cells:
    """Keys that outlast a branch or a loop."""

    def __init__(self, keys: Sequence[Key]) -> None:
        self._cells = [[ir.Variable(word) for word in key] for key in keys]

    def get(self) -> list[Key]:
        return [tuple(cell.get() for cell in cells) for cells in self._cells]

    def set(self, keys: Sequence[Key]) -> None:
        for cells, key in zip(self._cells, keys):
            for cell, word in zip(cells, key):
                cell.set(word)


def _is_narrow(key: Key) -> bool:
    return len(key) == 1 and key[0].dtype is U32


def _other_of(a: Value, b: Value, one: Value) -> Value:
    """Whichever of two words `one` is not.

    Minima, maxima and selections share a pipe while the multiplier idles. A factor that the compiler cannot see sends
    `a + b - one` there.
    """
    minus_one = ir.parameter("minus_one", U32) | ir.thread_index()
    return (one.bits_as(U32) * minus_one + (a.bits_as(U32) + b.bits_as(U32))).bits_as(a.dtype)
