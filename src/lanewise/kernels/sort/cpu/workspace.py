"""Where words are kept while they are sorted, and how much scratch that may take."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise import ir
from lanewise.core.dtypes import S64
from lanewise.ir import Address, Operand, Value
from lanewise.kernels.sort.cpu.operands import Arguments, Line
from lanewise.kernels.sort.cpu.words import Buffer, Words
from lanewise.kernels.sort.problem import Sort, Strip, scratch_limit
from lanewise.kernels.sort.scratch import Scratch

LOCAL_WORK_BYTES = 1 << 20  # a thread keeps this many bytes of words in its local memory, and so needs no scratch


def scratch_budget(problem: Sort) -> int:
    """The limit, less the copy of its inputs that a stable sort in place needs, and a megabyte for small tables."""
    count, indices, payload = problem.rows.count * problem.rows.length, problem.indices, problem.payload
    limit = scratch_limit(count, problem.keys.dtype, indices and indices.dtype, payload and payload.dtype)
    copied = sum(strip.dtype.bytes for strip in (problem.keys, payload) if strip) if problem.is_stable else 0
    return limit - copied * count - 1_000_000


def take_planes(scratch: Scratch, words: Words, count: int) -> list[Address]:
    """What `Buffer.parameter` reads."""
    return [scratch.take(count * words.word.bytes) for _ in range(words.planes)]


def local_work(words: Words) -> Buffer:
    """`capacity` words in the local memory that the launch asks for."""
    first, capacity = ir.dynamic_shared_memory(), ir.parameter("capacity", S64)
    return Buffer(words, tuple(ir.advance(first, capacity * plane, words.word) for plane in range(words.planes)))


def global_work(words: Words, digits: Sequence[Value], rank: Operand) -> Buffer:
    """Each plane lies in a result, from this rank of the row with these digits on, or in the group's own scratch."""
    own = ir.block_index().to(S64) * ir.parameter("capacity", S64)
    lines = [Line.parameter(f"work{plane}", words.word, digits) for plane in range(words.planes)]
    starts = [ir.select(ir.parameter("result_planes", S64) > plane, rank, own) for plane in range(words.planes)]
    return Buffer(words, tuple(ir.advance(line.pointer, start, words.word) for line, start in zip(lines, starts)))


def result_planes(problem: Sort, words: Words, wanted: int) -> list[Strip]:
    """The results that can hold a plane of words until they are written."""
    results = (problem.values, problem.indices, problem.sorted_payload) if wanted == problem.rows.length else ()
    return [strip for strip in results if strip and strip.step == 1 and strip.dtype.bits == words.word.bits][
        : words.planes
    ]


def work_arguments(words: Words, results: Sequence[Strip], capacity: int, groups: int, scratch: Scratch) -> Arguments:
    """What `global_work` reads."""
    arguments: Arguments = {"capacity": [capacity], "result_planes": [len(results)]}
    for plane in range(words.planes):
        is_result = plane < len(results)
        address = results[plane].address if is_result else scratch.take(groups * capacity * words.word.bytes)
        arguments |= {f"work{plane}": [address], f"work{plane}_strides": results[plane].strides if is_result else ()}
        arguments[f"work{plane}_step"] = [1]
    return arguments
