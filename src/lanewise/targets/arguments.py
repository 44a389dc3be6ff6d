"""Launches' arguments packed into one run of bytes, in which only addresses and numbers change from call to call."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_double, c_float, c_int32, c_int64, c_uint32, c_uint64
from enum import IntEnum
from typing import Any, TypeAlias

from lanewise.core.dtypes import F32, F64, POINTER, S32, S64, U32, U64, DType
from lanewise.core.errors import LimitError
from lanewise.core.integers import round_up
from lanewise.ir import MAX_BLOCKS, Address, Entry, Launch, Number
from lanewise.ir.program import Parameter, Signature
from lanewise.targets import native
from lanewise.targets.device import Runner
from lanewise.targets.isolation import in_default_float_modes
from lanewise.targets.stats import LAUNCH_COUNTER

Packer: TypeAlias = Callable[[Sequence[int], Sequence[float], Any], bytes]  # takes what a Runner does


class Source(IntEnum):
    """What arguments.ll writes to a field. As in C, integers wrap, and too large a float is infinite."""

    ADDRESS, STREAM, LONG, INT, DOUBLE, FLOAT = range(6)


_TYPES: dict[DType, tuple[Any, Source]] = {
    POINTER: (c_uint64, Source.LONG),
    U64: (c_uint64, Source.LONG),
    S64: (c_int64, Source.LONG),
    U32: (c_uint32, Source.INT),
    S32: (c_int32, Source.INT),
    F64: (c_double, Source.DOUBLE),
    F32: (c_float, Source.FLOAT),
}


def entry_name(signature: Signature) -> str:
    """A GPU kernel's function, as profilers show it. The prefix keeps it clear of the language's own names."""
    return f"lanewise_{signature.name}"


def in_packed_order(signature: Signature) -> list[Parameter]:
    """The parameters as they are packed, with no gaps: the wide ones first, so that all are aligned."""
    return sorted(signature.parameters, key=lambda parameter: -parameter.dtype.bits)


def packed_offsets(signature: Signature) -> dict[str, int]:
    """The byte at which each parameter starts."""
    offsets, offset = {}, 0
    for name, dtype, count, _ in in_packed_order(signature):
        offsets[name] = offset
        offset += dtype.bytes * count
    return offsets


class ArgumentLayout:
    """What the launches of one kernel share. The arguments take a multiple of 8 bytes, and never 0."""

    def __init__(self, signature: Signature) -> None:
        offsets, self._name = packed_offsets(signature), signature.name
        self._size = round_up(sum(each.dtype.bytes * each.count for each in signature.parameters) or 1, 8)
        self._parameters = [
            (name, offsets[name], 0 if is_padded else count, count, dtype, f"{count}{_TYPES[dtype][0]._type_}")
            for name, dtype, count, is_padded in signature.parameters
        ]

    @in_default_float_modes
    def lay_out(self, arguments: Mapping[str, Sequence[Entry]], fields: list[int], start: int) -> bytearray:
        """The bytes that are to lie from `start` on. `fields` gets each Address and Number, which a call fills in."""
        packed = bytearray(self._size)
        for name, offset, least, most, dtype, format in self._parameters:
            if (entries := arguments.get(name)) is None:
                raise AssertionError(f"kernel {self._name} lacks its argument {name}")
            if len(entries) == most and dtype is not POINTER:
                try:  # as a rule they are constants that fit their type
                    struct.pack_into(format, packed, offset, *entries)
                    continue
                except (struct.error, OverflowError):
                    pass
            if not least <= len(entries) <= most:
                raise AssertionError(
                    f"kernel {self._name} has {len(entries)} {name} entries, where {least} to {most} are allowed"
                )
            (c_type, source), constants = _TYPES[dtype], list(entries)
            for at, entry in enumerate(entries):
                if type(entry) is Address:
                    fields += start + offset + at * 8, Source.ADDRESS, entry.slot
                    constants[at] = entry.offset
                elif type(entry) is Number:
                    fields += start + offset + at * dtype.bytes, source, entry.position
                    constants[at] = 0
            packed[offset : offset + len(entries) * dtype.bytes] = (c_type * len(entries))(*constants)
        return packed


class PackedArguments:
    """Collects launches. The functions that it then gives may be called from any thread."""

    def __init__(self) -> None:
        self._template = bytearray()
        self._fields: list[int] = []  # each a %Field of arguments.ll
        self._steps: list[int] = []  # each a %Step of launching.ll

    def add_arguments(self, layout: ArgumentLayout, launch: Launch) -> PackedArguments:
        if launch.blocks > MAX_BLOCKS:
            raise LimitError(f"this call needs {launch.blocks} thread blocks, and a launch has {MAX_BLOCKS} at most")
        self._template += layout.lay_out(launch.arguments, self._fields, len(self._template))
        return self

    def add_launch(
        self,
        layout: ArgumentLayout,
        launch: Launch,
        function: int,
        record: bytes,
        kernel: int = 0,
        stream_byte: int = 0,
    ) -> int:
        """`function` takes the record and the arguments; with a kernel, as `cuLaunchKernelEx` does.

        The stream goes to a byte of the record other than its first. Gives the byte at which the record starts.
        """
        start = len(self._template)
        self._template += record
        if stream_byte:
            self._fields += start + stream_byte, Source.STREAM, 0
        self._steps += function, start, start + len(record), kernel, LAUNCH_COUNTER
        self.add_arguments(layout, launch)
        return start

    def packer(self) -> Packer:
        return native.builtin("fill", bytes(self._template), native.table(self._fields))

    def runner(self, recover: Callable[[int, bytes], None], owner: object) -> Runner:
        """`recover` gets the number of a launch that gave a status, and the bytes. `owner` is only kept alive."""
        tables = native.table(self._fields), native.table(self._steps)
        return native.builtin("run", bytes(self._template), *tables, recover, owner)
