"""The walk over a kernel: each value becomes a list of elements, and each statement lines of C."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import takewhile

from lanewise.core.dtypes import VOID
from lanewise.ir import Value
from lanewise.targets.c.arithmetic import Arithmetic
from lanewise.targets.c.dialect import Dialect
from lanewise.targets.c.memory import Memory
from lanewise.targets.c.packing import Element, Packing, is_narrow

Operands = Sequence[list[Element]]
_SHUFFLES = ("shuffle", "shuffle_xor")
_CONTROL = ("when", "repeat", "leave_if")


def print_kernel(dialect: Dialect) -> str:
    """The source of the dialect's kernel."""
    _Printer(dialect).print_scope(dialect.kernel.body)
    return dialect.source()


class _Printer:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._code = dialect, dialect.code
        self._packing = packing = Packing(dialect)
        self._elements: dict[Value, list[Element]] = {}
        self._arithmetic = arithmetic = Arithmetic(dialect, packing)
        memory = Memory(dialect, packing)
        self._handlers: dict[str, Callable[[Value, Operands], list[Element] | None]] = {
            "constant": lambda value, _: [packing.constant(value.attribute, value.dtype)] * value.width,
            "join": lambda _, operands: [element for operand in operands for element in operand],
            "permute": self._permute,
            "bitcast": self._bitcast,
            "select": arithmetic.select,
            "convert": arithmetic.convert,
            "widen": arithmetic.widen,
            "narrow": arithmetic.narrow,
            "mask_bits": arithmetic.mask_bits,
            "parameter": lambda value, operands: [dialect.parameter(value.attribute, value.dtype, operands[0][0])],
            "shared_memory": self._shared_memory,
            "receive_buffer": lambda value, _: [dialect.call("shared_memory", value.dtype, str(value.attribute[0]))],
            "send": memory.send,
            "receive": lambda _, operands: dialect.receive(operands[0][0]),
            "advance": memory.advance,
            "load": memory.load,
            "store": memory.store,
            "atomic": memory.atomic,
            "copy_async": memory.copy_async,
            "ballot": lambda _, operands: [dialect.ballot(operands[0][0])],
            "match": lambda value, operands: [dialect.match(operands[0][0], value.attribute)],
            "variable": self._variable,
            "read": self._read,
            "assign": self._assign,
            "when": lambda value, operands: self._nested(f"if ({operands[0][0]})", value),
            "repeat": lambda value, _: self._nested(dialect.loop_opening(), value, dialect.trip_opening(value)),
            "leave_if": lambda _, operands: self._code.statement(f"if ({operands[0][0]}) break;"),
            **dict.fromkeys(("block_index", "thread_index", "address_bits"), self._built_in),
            **dict.fromkeys(("barrier", "warp_barrier", "fence", "await_copies", "prefetch"), self._built_in),
        }

    def print_scope(self, instructions: list[Value]) -> None:
        for position, value in enumerate(instructions):
            if value in self._elements:
                continue
            if value.operation in _SHUFFLES:
                self._shuffle(self._ready_shuffles(instructions, position))
                continue
            handler = self._handlers.get(value.operation, self._arithmetic.elementwise)
            self._dialect.beside("before", value)
            self._elements[value] = handler(value, [self._elements[operand] for operand in value.operands]) or []
            self._dialect.beside("after", value)

    def _nested(self, opening: str, value: Value, first: str = "") -> None:
        with self._code.braces(opening):
            if first:
                self._code.statement(first)
            self.print_scope(value.attribute)

    def _built_in(self, value: Value, operands: Operands) -> list[Element] | None:
        scalars = [operand[0] for operand in operands]
        if value.dtype is not VOID:
            return [self._dialect.call(value.operation, value.dtype, *scalars)]
        if statement := self._dialect.spelling(value.operation, VOID).format(*scalars):
            self._code.statement(statement + ";")
        return None

    def _shared_memory(self, value: Value, operands: Operands) -> list[Element]:
        start = self._dialect.kernel.signature.shared_bytes if value.attribute is None else value.attribute
        return [self._dialect.call("shared_memory", value.dtype, str(start))]

    def _permute(self, value: Value, operands: Operands) -> list[Element]:
        elements = operands[0] + operands[-1]
        return [elements[index] for index in value.attribute]

    def _bitcast(self, value: Value, operands: Operands) -> list[Element]:
        source = value.operands[0].dtype
        if source.is_integer and value.dtype.is_integer and source.bits == value.dtype.bits:
            return operands[0]
        return self._packing.from_bytes(self._packing.to_bytes(operands[0], source), value.dtype)

    def _registers(self, cell: Value, elements: list[Element]) -> list[str]:
        return self._packing.to_words(elements, cell.dtype) if is_narrow(cell.dtype) else elements

    def _copies(self, value: Value, registers: list[str]) -> list[str]:
        return [self._code.fresh(self._dialect.c_type(value.dtype), register) for register in registers]

    def _variable(self, value: Value, operands: Operands) -> list[Element]:
        return self._copies(value, self._registers(value, operands[0]))

    def _read(self, value: Value, operands: Operands) -> list[Element]:
        copies = self._copies(value, operands[0])
        return self._packing.from_words(copies, value.dtype, value.width) if is_narrow(value.dtype) else copies

    def _assign(self, value: Value, operands: Operands) -> None:
        for name, register in zip(operands[0], self._registers(value.operands[0], operands[1])):
            self._code.statement(f"{name} = {register};")

    def _ready_shuffles(self, instructions: list[Value], position: int) -> list[Value]:
        """The shuffle at `position`, and as many later ones as can be done with it."""
        batch = [instructions[position]]
        room = self._dialect.shuffle_batch - _word_count(batch[0])
        if room > 0:
            for value in takewhile(lambda later: later.operation not in _CONTROL, instructions[position + 1 :]):
                is_waiting = value.operation in _SHUFFLES and value not in self._elements
                if is_waiting and all(operand in self._elements for operand in value.operands):
                    room -= _word_count(value)
                    if room < 0:
                        break
                    batch.append(value)
        return batch

    def _shuffle(self, batch: list[Value]) -> None:
        requests = []
        for value in batch:
            lane = self._elements[value.operands[1]][0] if value.operation == "shuffle" else value.attribute
            words = self._packing.to_words(self._elements[value.operands[0]], value.dtype)
            requests += [(word, lane) for word in words]
        results = iter(self._dialect.shuffle(requests))
        for value in batch:
            words = [next(results) for _ in range(_word_count(value))]
            self._elements[value] = self._packing.from_words(words, value.dtype, value.width)


def _word_count(value: Value) -> int:
    return value.width * value.dtype.bits // 32
