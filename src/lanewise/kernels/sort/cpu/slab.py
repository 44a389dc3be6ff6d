"""HotSort's slab in the first-level cache: `height` vectors, each lane of which is a column of keys.

Columns are sorted side by side with no shuffle at all. That sorts a short row in each lane; or the columns are then
merged across the lanes, which leaves one sequence in slab order, lane after lane.

The height is known only at run time: it is a *unit*, which a network sorts in registers, times a power of two. With
units a quarter apart at most, no length is padded by more than that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lanewise import ir
from lanewise.blocks.control import Variables
from lanewise.blocks.rows import Row
from lanewise.core.dtypes import S64, U64
from lanewise.ir import Value
from lanewise.kernels.copy.cpu.elements import LANE_BYTES
from lanewise.kernels.copy.cpu.microtiles import zipped
from lanewise.kernels.sort import networks
from lanewise.kernels.sort.cpu.lookahead import VECTORS_PER_TICK, Lookahead
from lanewise.kernels.sort.cpu.loops import number
from lanewise.kernels.sort.cpu.words import Buffer, Words
from lanewise.kernels.sort.keys import Key, is_less


def greatest_unit(words: Words) -> int:
    """Keys that fit the registers together."""
    return 16 if words.planes == 1 else 8


def units(words: Words) -> range:
    """Each is even, so that a flip pairs every vector with another."""
    return range(2, greatest_unit(words) + 1, 2)


def shape_for(words: Words, height: int) -> tuple[int, int]:
    """The unit and the number of its doublings of the lowest slab that has this height or more."""
    doublings = ((height - 1) // greatest_unit(words)).bit_length()
    return ((height - 1 >> doublings + 1) + 1) * 2, doublings


class Slab:
    def __init__(self, buffer: Buffer, unit: Value, doublings: Value) -> None:
        self.buffer, self.unit, self.doublings = buffer, unit, doublings
        self.lanes, self.height = buffer.words.lanes, unit << doublings

    @classmethod
    def at_least(cls, buffer: Buffer, height: Value) -> Slab:
        """`shape_for` at run time."""
        excess = (height - 1 >> greatest_unit(buffer.words).bit_length() - 1).bits_as(U64)
        doublings = 64 - ir.leading_zeros(excess).bits_as(S64)
        return cls(buffer, ((height - 1 >> doublings + 1) + 1) * 2, doublings)

    def load(self, place: Value) -> Key:
        return self.buffer.load(place * self.lanes, self.lanes)

    def store(self, place: Value, key: Key) -> None:
        self.buffer.store(place * self.lanes, key)

    def sort(self, across_lanes: bool, upcoming: Sequence[Row], upcoming_count: Value) -> None:
        """Meanwhile, so many elements of each upcoming row are fetched."""
        lane_steps = self.lanes.bit_length() - 1 if across_lanes else 0
        # Fewer than there are, so that the last lines arrive in time.
        passes = 1 + self.doublings + lane_steps * 3 // 2
        self._lookahead = Lookahead(upcoming, upcoming_count, self.height * passes)
        self._in_units(networks.sorter)
        with ir.count(1, self.doublings + 1 + lane_steps) as step:
            levels = ir.Variable(ir.minimum(step, self.doublings))  # runs of `unit << levels` are left bitonic
            with ir.when(step <= self.doublings):
                self._merge_levels(levels, is_flip=True)
            for lane_step in range(1, lane_steps + 1):
                with ir.when(step.equal(self.doublings + lane_step)):
                    self._merge_lanes(1 << lane_step)
            with ir.repeat():
                ir.leave_if(levels.get().equal(0))
                self._merge_levels(levels, is_flip=False)
            self._in_units(networks.cyclic_merger)

    def keep_least(self, kept: int, upcoming: Sequence[Row], upcoming_count: Value) -> None:
        """Sort just the least `kept` keys of each column into its top. That is a power of two, and divides the height.

        The flip of a merge leaves the lesser half in one run, so the other is never computed.
        """
        lookahead, order = Lookahead(upcoming, upcoming_count, self.height), self.buffer.words.order
        least = [Variables(self.buffer.words.greatest(self.lanes)) for _ in range(kept)]
        step = max(kept, VECTORS_PER_TICK)
        with ir.count(0, self.height, step) as start:
            lookahead.tick(step)
            for first in range(0, step, kept):
                run = [self.load(start + first + place) for place in range(kept)]
                run = networks.apply(networks.sorter(kept), run, order)
                flipped = [order(mine.get(), key)[0] for mine, key in zip(least, reversed(run))]
                for mine, key in zip(least, networks.apply(networks.bitonic_merger(kept), flipped, order)):
                    mine.set(key)
        for place, mine in enumerate(least):
            self.store(number(place), mine.get())

    def _in_units(self, network_of: Callable[[int], networks.Network]) -> None:
        for unit in units(self.buffer.words):
            with ir.when(self.unit.equal(unit)), ir.count(0, self.height * self.lanes, unit * self.lanes) as start:
                first = self.buffer.at(start)
                self._apply(network_of(unit), [(first, place * self.lanes) for place in range(unit)])

    def _merge_levels(self, levels: ir.Variable, is_flip: bool) -> None:
        """One pass of HotSort's flip merge or half merge, over as many levels as the registers hold."""
        most = (ir.traits().registers // (2 * self.buffer.words.planes)).bit_length() - 1
        taken = ir.minimum(levels.get(), most)
        run = self.unit * self.lanes << levels.get()
        stride = run >> taken
        for count in (2 << level for level in range(most)):
            network = networks.flip_merger(count // 2, count // 2) if is_flip else networks.bitonic_merger(count)
            offsets = [stride * place for place in range(count // 2)]
            with (
                ir.when(taken.equal(count.bit_length() - 1)),
                ir.count(0, self.height * self.lanes, run) as start,
                ir.count(0, stride, self.lanes) as within,
            ):
                left = self.buffer.at(start + within)
                right = self.buffer.at(start + (run >> 1) + (stride - self.lanes - within if is_flip else within))
                self._apply(network, [(half, offset) for half in (left, right) for offset in offsets])
        levels.set(levels.get() - taken)

    def _apply(self, network: networks.Network, places: Sequence[tuple[Buffer, ir.Operand]]) -> None:
        """Each key is loaded for its first comparator and stored after its last, which spares registers."""
        self._lookahead.tick(len(places))
        words = self.buffer.words
        order = _exchange if len(network) == 1 and words.lacks_minimum else words.order
        last_use = {place: step for step, pair in enumerate(network) for place in pair}
        held: dict[int, Key] = {}
        for step, pair in enumerate(network):
            low, high = (held.get(place) or places[place][0].load(places[place][1], self.lanes) for place in pair)
            for place, key in zip(pair, order(low, high)):
                held[place] = key
                if last_use[place] == step:
                    places[place][0].store(places[place][1], key)

    def _merge_lanes(self, span: int) -> None:
        """The levels of a merge of `span` columns that pair different lanes."""
        with ir.count(number(0), self.height >> 1) as place:
            mirror = self.height - 1 - place
            top, bottom = _merge_pair(self.buffer.words, self.load(place), self.load(mirror), span)
            self.store(place, top)
            self.store(mirror, bottom)


def _exchange(a: Key, b: Key) -> tuple[Key, Key]:
    """A comparator with no select. LLVM makes one between a load and a store a masked store, which is slow on AMD."""
    swaps = -is_less(b, a).to(S64)
    changes = [(x ^ y) & swaps for x, y in zip(a, b)]
    return tuple(map(Value.__xor__, a, changes)), tuple(map(Value.__xor__, b, changes))


def _merge_pair(words: Words, top: Key, bottom: Key, span: int) -> tuple[Key, Key]:
    """HotSort's flip and halves on a vector and its mirror image.

    The flip orders each lane of `top` against the opposite lane of `bottom`. After it, and after each half, the keys
    that are to meet next are moved into the same lane of two vectors, so one comparator serves both vectors.
    """
    lanes = top[0].width
    # A key's name is its lane, plus `lanes` if it belongs to `bottom`.
    pairs = [(lane, lanes + (lane ^ span - 1)) for lane in range(lanes)]
    held = words.order(top, _pick(bottom, bottom, [name - lanes for _, name in pairs]))
    names = _names_after(pairs, lanes)
    distance = span // 4
    while distance:
        # Exchanging between the vectors only the lanes that differ in one bit is a single shuffle for each.
        firsts = [lane if not lane & distance else lanes + (lane ^ distance) for lane in range(lanes)]
        seconds = [names.index(names[place] ^ distance) for place in firsts]
        held = words.order(_pick(*held, firsts), _pick(*held, seconds))
        names = _names_after([(names[a], names[b]) for a, b in zip(firsts, seconds)], lanes)
        distance //= 2
    places = [names.index(name) for name in range(2 * lanes)]
    return _pick(*held, places[:lanes]), _pick(*held, places[lanes:])


def _names_after(pairs: Sequence[tuple[int, int]], lanes: int) -> list[int]:
    """Whose keys a comparator's two results are: the lower lane takes the lesser."""
    ordered = [sorted(pair, key=lambda name: name % lanes) for pair in pairs]
    return [low for low, _ in ordered] + [high for _, high in ordered]


def _pick(first: Key, second: Key, places: Sequence[int]) -> Key:
    return tuple(ir.permute([a, b], places) for a, b in zip(first, second))


def transpose(square: Sequence[Key]) -> list[Key]:
    return list(zip(*(_transpose_words(plane) for plane in zip(*square))))


def _transpose_words(vectors: Sequence[Value]) -> list[Value]:
    """By interleaving within 16-byte parts and then exchanging whole parts, which are the cheap shuffles."""
    lanes, part = len(vectors), LANE_BYTES // vectors[0].dtype.bytes
    rows = [vector for start in range(0, lanes, part) for vector, _ in zipped(vectors[start : start + part])]
    orders = [[(lane // part * 2 + is_odd) * part + lane % part for lane in range(lanes)] for is_odd in range(2)]
    firsts = [row for row in range(lanes) if not row & part]
    for _ in range((lanes // part).bit_length() - 1):
        rows = [ir.permute([rows[row], rows[row + part]], order) for order in orders for row in firsts]
    return rows
