"""Launches' arguments packed into one run of bytes, in which only addresses and numbers change from call to call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, TypeAlias

from lanewise.core.dtypes import F32, F64, POINTER, S32, S64, U32, U64
from lanewise.core.errors import LimitError
from lanewise.core.integers import round_up
from lanewise.ir import MAX_BLOCKS, Address, Launch, Number
from lanewise.ir.program import Parameter, Signature
from lanewise.targets import native
from lanewise.targets.device import Runner
from lanewise.targets.stats import LAUNCH_COUNTER

Packer: TypeAlias = Callable[[Sequence[int], Sequence[float], Any], bytes]  # takes what a Runner does


class Source(IntEnum):
    """What arguments.ll writes to a field. As in C, integers wrap, and too large a float is infinite."""

    ADDRESS, STREAM, LONG, INT, DOUBLE, FLOAT = range(6)


_SOURCES = {
    **dict.fromkeys((POINTER, U64, S64), Source.LONG),
    **dict.fromkeys((U32, S32), Source.INT),
    F64: Source.DOUBLE,
    F32: Source.FLOAT,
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
        offsets = packed_offsets(signature)
        self.parameters = [
            (name, offsets[name], 0 if is_padded else count, count, _SOURCES[dtype])
            for name, dtype, count, is_padded in signature.parameters
        ]
        used = sum(each.dtype.bytes * each.count for each in signature.parameters)
        words = [word for name, *rest in self.parameters for word in (id(name), *rest)]  # %Parameter of arguments.ll
        zeros = bytes(round_up(used or 1, 8))
        self.lay_out = native.builtin(
            "lay_out", zeros, native.table(words), Address, Number, AssertionError, signature.name, self.parameters
        )


class PackedArguments:
    """Collects launches. The functions that it then gives may be called from any thread."""

    def __init__(self) -> None:
        self._template = bytearray()
        self._fields: list[int] = []  # each a %Field of arguments.ll
        self._steps: list[int] = []  # each a %Step of launching.ll

    def add_arguments(self, layout: ArgumentLayout, launch: Launch) -> PackedArguments:
        if launch.blocks > MAX_BLOCKS:
            raise LimitError(f"this call needs {launch.blocks} thread blocks, and a launch has {MAX_BLOCKS} at most")
        start, given_at_call = len(self._template), list[tuple[int, Source, Any]]()
        self._template += layout.lay_out(dict(launch.arguments), given_at_call)
        for byte, source, entry in given_at_call:
            self._fields += start + byte, Source.ADDRESS if type(entry) is Address else source, entry[0]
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
