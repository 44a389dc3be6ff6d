"""The way from a row's elements to words, and from sorted words to each of the results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.ir import Entry, Operand, Value
from lanewise.kernels.sort import keys
from lanewise.kernels.sort.cpu.loops import sweep
from lanewise.kernels.sort.cpu.words import Words
from lanewise.kernels.sort.keys import Key
from lanewise.kernels.sort.problem import MAX_MODES, OPERANDS, Rows, Sort, strip_arguments

Arguments = dict[str, Sequence[Entry]]

GROUPS_PER_PROCESSOR = 8  # so that a thread which starts late or runs slowly holds up little
LEAST_GROUP_KEYS = 4096  # some microseconds of work


@dataclass(frozen=True)
class Line:
    """One row of one operand, as raw bits."""

    pointer: Value
    dtype: DType
    step: Operand

    @classmethod
    def parameter(cls, name: str, dtype: DType, digits: Sequence[Value], is_dense: bool = False) -> Line:
        offset = sum(
            digit * ir.parameter(f"{name}_strides", S64, MAX_MODES, mode, padded=True)
            for mode, digit in enumerate(digits)
        )
        pointer = ir.advance(ir.parameter(name, POINTER), offset, dtype)
        return cls(pointer, dtype.raw, 1 if is_dense else ir.parameter(f"{name}_step", S64))

    @property
    def is_dense(self) -> bool:
        return isinstance(self.step, int)

    def at(self, position: Operand) -> Line:
        return Line(ir.advance(self.pointer, position * self.step, self.dtype), self.dtype, self.step)

    def load(self, position: Value, width: int = 1) -> Value:
        if self.is_dense:
            return ir.load(self.pointer, position, self.dtype, width)
        return self.gather([position + lane for lane in range(width)])

    def gather(self, positions: Sequence[Value]) -> Value:
        return ir.join([ir.load(self.pointer, position * self.step, self.dtype) for position in positions])

    def local_copy(self, length: Value, longest: int) -> Line:
        copy = Line(ir.shared_memory(longest * self.dtype.bytes), self.dtype, 1)
        sweep(length, 8, self.load, copy.store)
        return copy

    def store(self, position: Value, bits: Value) -> None:
        if self.is_dense:
            ir.store(self.pointer, position, bits)
        else:
            for lane, element in enumerate(bits.elements()):
                ir.store(self.pointer, (position + lane) * self.step, element)


class Operands(NamedTuple):
    """All that a kernel must know of a sort's arrays."""

    words: Words
    has_values: bool
    index_type: DType | None
    payload_type: DType | None
    is_input_dense: bool
    are_outputs_dense: bool
    is_in_place: bool  # and stable, so that results would overwrite inputs that are read again

    @classmethod
    def of(cls, problem: Sort, traits: Traits) -> Operands:
        outputs = [strip for strip in (problem.values, problem.indices, problem.sorted_payload) if strip]
        return cls(
            Words.narrowest(problem.keys.dtype, problem.rows.length, problem.is_stable, traits),
            problem.values is not None,
            problem.indices and problem.indices.dtype,
            problem.payload and problem.payload.dtype,
            problem.keys.step == 1,
            all(strip.step == 1 for strip in outputs),
            problem.is_stable and (problem.keys in outputs or problem.payload in outputs),
        )


class Row:
    """The row of every operand that has these digits."""

    def __init__(self, operands: Operands, digits: Sequence[Value]) -> None:
        self.words, is_dense = operands.words, operands.are_outputs_dense
        self.keys = Line.parameter("keys", self.words.element, digits, operands.is_input_dense)
        self.values = Line.parameter("values", self.words.element, digits, is_dense) if operands.has_values else None
        self.indices = operands.index_type and Line.parameter("indices", operands.index_type, digits, is_dense)
        self.payload = operands.payload_type and Line.parameter("payload", operands.payload_type, digits)
        self.sorted_payload = self.payload and Line.parameter("sorted_payload", self.payload.dtype, digits, is_dense)

    def set_inputs_aside(self, length: Value, longest: int) -> None:
        self.keys = self.keys.local_copy(length, longest)
        self.payload = self.payload and self.payload.local_copy(length, longest)

    def upcoming(self, rows_ahead: int) -> list[Line]:
        """What is accessed after this row is sorted: its results, and the keys of a later row."""
        distance = rows_ahead * ir.parameter("keys_strides", S64, MAX_MODES, padded=True)
        return [replace(self.keys, pointer=ir.advance(self.keys.pointer, distance, self.keys.dtype)), *self.results]

    @property
    def results(self) -> list[Line]:
        return [line for line in (self.values, self.indices, self.sorted_payload) if line]

    def read(self, position: Value, width: int = 1) -> Key:
        return self.words.encode(self.keys.load(position, width), position)

    def write(self, position: Value, key: Key) -> None:
        """Write the results of sorted words."""
        if self.values:
            self.values.store(position, self._exact_bits(key))
        if self.indices:
            self.indices.store(position, self.words.position(key).to(self.indices.dtype))
        if self.payload and self.sorted_payload:
            self.sorted_payload.store(position, self.payload.gather(self._positions(key)))

    def move(self, position: Value, rank: Value) -> None:
        """Write the results of one element."""
        if self.values:
            self.values.store(rank, self.keys.load(position))
        if self.indices:
            self.indices.store(rank, position.to(self.indices.dtype))
        if self.payload and self.sorted_payload:
            self.sorted_payload.store(rank, self.payload.load(position))

    def _exact_bits(self, key: Key) -> Value:
        bits, element = self.words.bits(key), self.words.element
        if not self.words.is_stable or element not in keys.GREATEST_NUMBER:
            return bits
        # A stable key has forgotten which zero or NaN it was. Reading just those again spares the rest a cache miss.
        magnitude = bits & (1 << element.bits - 1) - 1
        exact = ir.Variable(bits)
        with ir.when(ir.mask_bits(magnitude - 1 >= keys.GREATEST_NUMBER[element]).differs(0)):
            exact.set(self.keys.gather(self._positions(key)))
        return exact.get()

    def _positions(self, key: Key) -> list[Value]:
        return [index.to(S64) for index in self.words.position(key).elements()]


def digits_of(row: Value) -> list[Value]:
    """A row's number as one digit a mode. Most problems have one mode, and skip the divisions."""
    digits = [ir.Variable(row), *(ir.Variable(ir.constant(0, S64)) for _ in range(MAX_MODES - 1))]
    for mode in range(MAX_MODES - 1):
        rest, extent = digits[mode].get(), ir.parameter("extents", S64, MAX_MODES, mode)
        with ir.when(rest >= extent):
            digits[mode].set(rest % extent)
            digits[mode + 1].set(rest // extent)
    return [digit.get() for digit in digits]


def row_arguments(rows: Rows) -> Arguments:
    return {"length": [rows.length], "rows": [rows.count], "extents": (*rows.extents, *[1] * MAX_MODES)[:MAX_MODES]}


def sort_arguments(problem: Sort, words: Words) -> Arguments:
    """What `Row` and `digits_of` read."""
    arguments = {**row_arguments(problem.rows), "flips": [words.flips(problem.descending)]}
    arguments |= {"descending": [int(problem.descending)], "in_any_order": [0]}
    for name in OPERANDS:
        arguments |= strip_arguments(name, getattr(problem, name))
    return arguments


def my_share(total: Value) -> tuple[Value, Value]:
    """Where this group's part of `total` items starts and stops."""
    share = ir.parameter("share", S64)
    start = ir.block_index().to(S64) * share
    return start, ir.minimum(start + share, total)


def shared_out(total: int, keys_each: int, traits: Traits) -> tuple[int, Arguments]:
    """The groups of a launch over `total` items, and what `my_share` reads."""
    share = max(ceil_divide(total, GROUPS_PER_PROCESSOR * traits.processors), ceil_divide(LEAST_GROUP_KEYS, keys_each))
    return ceil_divide(total, share), {"share": [share]}


def valid_length(lengths_type: DType | None, digits: Sequence[Value]) -> Value:
    length = ir.parameter("length", S64)
    if lengths_type is None:
        return length
    given = ir.load(Line.parameter("lengths", lengths_type, digits).pointer, 0, lengths_type)
    return ir.minimum(ir.maximum(given.to(S64), 0), length)
