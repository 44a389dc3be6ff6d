"""Where words are kept while they are sorted: in a result that is as wide as they are, or else in scratch."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise import ir
from lanewise.core.dtypes import S64
from lanewise.ir import Operand, Value
from lanewise.kernels.sort.cpu.operands import Arguments, Line
from lanewise.kernels.sort.cpu.words import Buffer, Words
from lanewise.kernels.sort.problem import Sort, Strip
from lanewise.kernels.sort.scratch import Scratch


def work_buffer(words: Words, digits: Sequence[Value], owner: Operand) -> Buffer:
    """The buffer of the row with these digits, which if it is in scratch is the one numbered `owner`."""
    planes = [Line.parameter(f"work{plane}", words.word, digits).pointer for plane in range(words.planes)]
    spacings = ir.parameters("work_spacing", S64, words.planes)
    return Buffer(words, tuple(ir.advance(p, owner * spacing, words.word) for p, spacing in zip(planes, spacings)))


def work_arguments(problem: Sort, words: Words, wanted: int, capacity: int, owners: int, scratch: Scratch) -> Arguments:
    """What `work_buffer` reads. Each of `owners` buffers holds `capacity` words."""
    results: list[Strip] = [
        strip
        for strip in (problem.values, problem.indices, problem.sorted_payload)
        if strip and wanted == problem.rows.length and strip.step == 1 and strip.dtype.bits == words.word.bits
    ]
    arguments: Arguments = {"work_spacing": [0 if plane < len(results) else capacity for plane in range(words.planes)]}
    for plane in range(words.planes):
        is_result = plane < len(results)
        address = results[plane].address if is_result else scratch.take(owners * capacity * words.word.bytes)
        arguments |= {f"work{plane}": [address], f"work{plane}_strides": results[plane].strides if is_result else ()}
    return arguments
