"""The end of a quicksort: a piece is sorted in a slab, as whatever words the slab sorts fastest."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise import ir
from lanewise.blocks.accumulation import folded
from lanewise.blocks.rows import Row
from lanewise.core.dtypes import BOOL, S32, S64, U64
from lanewise.ir import Value
from lanewise.kernels.sort.cpu.loops import holds_throughout, number, sweep
from lanewise.kernels.sort.cpu.slab import Slab, transpose
from lanewise.kernels.sort.cpu.words import Buffer, Words
from lanewise.kernels.sort.keys import Key, choose

SLAB_BYTES = 1 << 14  # on two Zen 3 cores 2^24 keys take 56 ms, and 65 with a half or a quarter of this
_LEAST_NORMAL = 1 << 52  # subnormal doubles are never used, because a thread may have been told to flush them


def slab_capacity(words: Words) -> int:
    return SLAB_BYTES // words.word.bytes


class Piece:
    """Words that the slab takes as they are. The piece is looked at only if it `is_small`."""

    def __init__(self, buffer: Buffer, size: Value, is_small: Value) -> None:
        self._buffer, self._size = buffer, size
        suits = ir.Variable(ir.constant(0, BOOL))
        with ir.when(is_small):
            suits.set(self._survey())
        self.fits_slab = suits.get()

    @staticmethod
    def of(buffer: Buffer, size: Value, is_small: Value) -> Piece:
        kind = _PackedPiece if buffer.words.planes == 2 else _DoublesPiece if buffer.words.lacks_minimum else Piece
        return kind(buffer, size, is_small)

    def sorted(self, upcoming: Sequence[Row]) -> Buffer:
        """In the task's own memory. Meanwhile as many elements of each upcoming row are fetched."""
        return self._in_slab(self._buffer, self._buffer.words, upcoming)

    def _survey(self) -> Value:
        return ir.constant(1, BOOL)

    def _encode(self, key: Key) -> Key:
        return key

    def _decode(self, key: Key) -> Key:
        return key

    def _in_slab(self, source: Buffer, words: Words, upcoming: Sequence[Row]) -> Buffer:
        lanes, size = words.lanes, self._size
        # A last square that reaches past the slab's height needs room to be read and written.
        columns, ordered = (Buffer.local(words, slab_capacity(words) + lanes * lanes) for _ in range(2))
        slab = Slab.at_least(columns, size + lanes - 1 >> lanes.bit_length() - 1)
        whole = size & -lanes
        with ir.count(0, whole, lanes) as position:
            columns.store(position, self._encode(source.load(position, lanes)))
        with ir.count(whole, slab.height * lanes, lanes) as position:
            columns.store(position, words.greatest(lanes))
        with ir.when(whole < size):
            is_inside = ir.vector(range(lanes), words.word) < (size - whole).to(words.word)
            last = ir.load(source.planes[0], whole, words.word, lanes, mask=is_inside)
            columns.store(whole, choose(is_inside, self._encode((last,)), words.greatest(lanes)))
        slab.sort(True, upcoming, size)
        # From the last square to the first, since the last one's excess lands on the start of the next column.
        last_square = slab.height - 1 & -lanes
        with ir.count(0, last_square + 1, lanes) as back:
            place = last_square - back
            for lane, key in enumerate(transpose([slab.load(place + row) for row in range(lanes)])):
                ordered.store(slab.height * lane + place, self._decode(key))
        return ordered


class _DoublesPiece(Piece):
    """Words of all 64 bits, where only doubles have minima: rows of 1000 then take a fifth less time on a Zen 3.

    Centred on zero, the words become the normal doubles of either sign, unless they span nearly all there are.
    """

    _WIDEST_SPAN = (1 << 32) - (1 << 22) - 4  # of the upper halves: all but two exponents of each sign

    def __init__(self, buffer: Buffer, size: Value, is_small: Value) -> None:
        self._centre = ir.Variable(number(0))
        super().__init__(buffer, size, is_small)

    def sorted(self, upcoming: Sequence[Row]) -> Buffer:
        return self._in_slab(self._buffer, self._buffer.words._replace(are_doubles=True), upcoming)

    def _survey(self) -> Value:
        lanes = self._buffer.words.lanes
        least, greatest = (ir.Variable(ir.constant(limit, S32, 2 * lanes)) for limit in reversed(S32.limits))

        def include(_: Value, key: Key) -> None:
            halves = ir.fit(key[0], S64, lanes).bits_as(S32)
            least.set(ir.minimum(least.get(), halves))
            greatest.set(ir.maximum(greatest.get(), halves))

        sweep(self._size, lanes, self._buffer.load, include)
        low, high = folded(ir.minimum, least.get()[1::2]).to(S64), folded(ir.maximum, greatest.get()[1::2]).to(S64)
        self._centre.set(low + high << 31)
        return high - low <= self._WIDEST_SPAN

    def _encode(self, key: Key) -> Key:
        return (_mirrored(key[0] - self._centre.get()) + _LEAST_NORMAL,)

    def _decode(self, key: Key) -> Key:
        return (_mirrored(key[0] - _LEAST_NORMAL) + self._centre.get(),)


def _mirrored(word: Value) -> Value:
    """From two's complement to sign and magnitude, or back."""
    return word ^ word >> 63 & S64.limits[1]


class _PackedPiece(Piece):
    """Two planes, sorted as one of positive doubles: a *digit* of 51 bits, above the word's place in the piece.

    The digit is the first bits of the key and then the index, past those that all keys share. If two digits tie, a
    second round sorts by the number of each tie, and by the bits that are left, in which no two words agree.
    """

    _PLACE_BITS = 11
    _DIGIT_BITS = 62 - _PLACE_BITS
    _REST_BITS = _DIGIT_BITS - _PLACE_BITS

    def __init__(self, buffer: Buffer, size: Value, is_small: Value) -> None:
        assert slab_capacity(buffer.words) <= 1 << self._PLACE_BITS
        self._key_bits = ir.Variable(ir.constant(0, U64))
        self._index_bits = 64 - ir.leading_zeros(ir.parameter("length", S64).bits_as(U64))
        super().__init__(buffer, size, is_small)

    def sorted(self, upcoming: Sequence[Row]) -> Buffer:
        words, size = self._buffer.words, self._size
        doubles = words._replace(planes=1, are_doubles=True)
        packed, result = Buffer.local(doubles, slab_capacity(words)), Buffer.local(words, slab_capacity(words))
        sweep(size, words.lanes, self._first_digits, packed.store)
        with ir.repeat():
            ordered = self._in_slab(packed, doubles, upcoming)
            is_final = holds_throughout(
                size - 1,
                words.lanes,
                lambda at, n: self._digit(ordered, at, n).differs(self._digit(ordered, at + 1, n)),
            )
            with ir.when(is_final), ir.count(0, size) as rank:
                result.store(rank, self._buffer.load(self._place(ordered, rank)))
            ir.leave_if(is_final)
            self._pack_rests(ordered, packed)
        return result

    def _survey(self) -> Value:
        lanes, first = self._buffer.words.lanes, self._buffer.load(0)[0]
        changes = ir.Variable(ir.constant(1, S64, lanes))
        sweep(self._size, lanes, self._buffer.load, lambda _, key: changes.set(changes.get() | key[0] ^ first))
        self._key_bits.set(64 - ir.leading_zeros(folded(Value.__or__, changes.get()).bits_as(U64)))
        return self._key_bits.get() + self._index_bits <= self._DIGIT_BITS + self._REST_BITS

    def _first_digits(self, position: Value, width: int) -> Key:
        (key, index), key_bits = (
            (word.bits_as(U64) for word in self._buffer.load(position, width)),
            self._key_bits.get(),
        )
        leading = (key ^ 1 << 63) << 64 - key_bits | index << 63 - self._index_bits >> key_bits - 1
        return self._packed((leading >> 64 - self._DIGIT_BITS).bits_as(S64), position + ir.vector(range(width), S64))

    def _pack_rests(self, ordered: Buffer, packed: Buffer) -> None:
        tie, previous = ir.Variable(number(0)), ir.Variable(number(-1))
        with ir.count(0, self._size) as rank:
            digit, place = self._digit(ordered, rank, 1), self._place(ordered, rank)
            tie.set(tie.get() + digit.differs(previous.get()).to(S64))
            previous.set(digit)
            key, index = self._buffer.load(place)
            rest = (key << self._index_bits.bits_as(S64) | index) & (1 << self._REST_BITS) - 1
            packed.store(rank, self._packed(tie.get() - 1 << self._REST_BITS | rest, place))

    def _packed(self, digit: Value, place: Value) -> Key:
        return ((digit << self._PLACE_BITS | place) + _LEAST_NORMAL,)

    def _digit(self, ordered: Buffer, rank: Value, width: int) -> Value:
        return (ordered.load(rank, width)[0].bits_as(U64) >> self._PLACE_BITS).bits_as(S64)

    def _place(self, ordered: Buffer, rank: Value) -> Value:
        return ordered.load(rank)[0] & (1 << self._PLACE_BITS) - 1
