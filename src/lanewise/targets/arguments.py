"""A launch's arguments as one block of bytes, in which only addresses and numbers change from call to call."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from lanewise.core.dtypes import F32, F64, POINTER, S32, S64, U32, U64
from lanewise.core.errors import LimitError
from lanewise.ir import MAX_GROUPS, Address, Launch, Number
from lanewise.ir.program import Parameter, Signature

Packer: TypeAlias = Callable[[Sequence[int], Sequence[float]], bytes]

_CODES = {POINTER: "Q", U64: "Q", S64: "q", F64: "d", U32: "I", S32: "i", F32: "f"}
# C's conversions: integers wrap, and a float that is too large becomes infinite.
_C_TYPES: dict[str, Any] = {
    "Q": ctypes.c_uint64,
    "q": ctypes.c_int64,
    "d": ctypes.c_double,
    "I": ctypes.c_uint32,
    "i": ctypes.c_int32,
    "f": ctypes.c_float,
}
_FILLER = """
def make(pack, convert, fixed):
    def fill(addresses, numbers):
        try:
            return pack({fields})
        except out_of_range:
            return convert({fields})
    return fill
"""


def in_block_order(signature: Signature) -> list[Parameter]:
    """The parameters as the block holds them, with no gaps: the wide ones first, so that all are aligned."""
    return sorted(signature.parameters, key=lambda parameter: -parameter.dtype.bits)


def block_offsets(signature: Signature) -> dict[str, int]:
    """The byte at which each parameter starts."""
    offsets, offset = {}, 0
    for name, dtype, count in in_block_order(signature):
        offsets[name] = offset
        offset += dtype.bytes * count
    return offsets


class ArgumentLayout:
    """What the launches of one kernel share. The block's size is a multiple of 8 bytes, and never 0."""

    def __init__(self, signature: Signature) -> None:
        self._parameters = [(name, _CODES[dtype], count) for name, dtype, count in in_block_order(signature)]
        used = sum(dtype.bytes * count for _, dtype, count in signature.parameters)
        self._padding = bytes(-used % 8 if used else 8)

    def packer(self, launch: Launch) -> Packer:
        """A function from a call's addresses and numbers to the block. It may be called from any thread."""
        if launch.groups > MAX_GROUPS:
            raise LimitError(
                f"this call needs {launch.groups} groups of threads, and a launch has {MAX_GROUPS} at most"
            )
        codes: list[str] = []
        template: list[Any] = []  # one field a code; neighbouring constants are packed now, into one string
        address_fields, number_fields = [], []
        constants = b""
        for name, code, count in self._parameters:
            entries: Sequence[Any] = launch.arguments.get(name, ())
            assert len(entries) <= count, f"{len(entries)} entries for {name}[{count}]"
            if not entries or (code != "Q" and Number not in map(type, entries)):
                constants += _pack_constants(code, entries).ljust(count * _size(code), b"\0")
                continue
            for entry in entries:
                if type(entry) not in (Address, Number):
                    constants += _pack_constants(code, (entry,))
                    continue
                if constants:
                    codes.append(f"{len(constants)}s")
                    template.append(constants)
                    constants = b""
                if type(entry) is Address:
                    address_fields.append((len(template), *entry))
                else:
                    number_fields.append((len(template), entry.position))
                codes.append(code)
                template.append(0)
            constants += bytes((count - len(entries)) * _size(code))
        constants += self._padding
        return _filler([*codes, f"{len(constants)}s"], [*template, constants], address_fields, number_fields)


def _size(code: str) -> int:
    return 8 if code in "Qqd" else 4


def _pack_constants(code: str, entries: Sequence[float]) -> bytes:
    try:
        return struct.pack(f"={len(entries)}{code}", *entries)
    except (struct.error, OverflowError):
        return bytes((_C_TYPES[code] * len(entries))(*entries))


def _filler(
    codes: list[str],
    template: list[Any],
    address_fields: list[tuple[int, int, int]],
    number_fields: list[tuple[int, int]],
) -> Packer:
    """Straight-line Python, since loops over the fields take a tenth of a launch's time."""
    fields = [f"fixed[{field}]" for field in range(len(template))]
    for field, slot, offset in address_fields:
        template[field] = offset
        fields[field] = f"addresses[{slot}]" + f" + fixed[{field}]" * (offset != 0)
    for field, position in number_fields:
        fields[field] = f"numbers[{position}]"

    def convert(*values: Any) -> bytes:
        return b"".join(_C_TYPES.get(code, bytes)(value) for code, value in zip(codes, values))

    return _filler_maker(", ".join(fields))(struct.Struct("=" + "".join(codes)).pack, convert, template)


@lru_cache(maxsize=1024)
def _filler_maker(fields: str) -> Callable[..., Packer]:
    names: dict[str, Any] = {"out_of_range": (struct.error, OverflowError)}
    exec(_FILLER.format(fields=fields), names)
    make: Callable[..., Packer] = names["make"]
    return make
