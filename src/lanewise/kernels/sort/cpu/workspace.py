"""Where words are kept while they are sorted, and how much scratch that may take."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise import ir
from lanewise.blocks.rows import CPU_READER, Arguments, RowArray, open_row
from lanewise.blocks.scratch import Scratch
from lanewise.core.dtypes import S64
from lanewise.ir import Address, Operand, Value
from lanewise.kernels.sort.cpu.words import Buffer, Words
from lanewise.kernels.sort.problem import Sort, scratch_limit

LOCAL_WORK_BYTES = 1 << 20  # a task keeps this many bytes of words in its own memory, and so needs no scratch


def scratch_budget(problem: Sort) -> int:
    """The limit, less the copy of its inputs that a stable sort in place needs, and a megabyte for small tables."""
    count, indices, payload = problem.rows.count * problem.rows.length, problem.indices, problem.payload
    limit = scratch_limit(count, problem.keys.dtype, indices and indices.dtype, payload and payload.dtype)
    copied = sum(array.dtype.bytes for array in (problem.keys, payload) if array) if problem.is_stable else 0
    return limit - copied * count - 1_000_000


def take_planes(scratch: Scratch, words: Words, count: int, purpose: str = "") -> list[Address]:
    """What `Buffer.parameter` reads."""
    return [scratch.take(count * words.word.bytes, _plane_purpose(purpose, plane)) for plane in range(words.planes)]


def _plane_purpose(purpose: str, plane: int) -> str:
    return purpose and ("the indices of " * plane + purpose)


def local_work(words: Words) -> Buffer:
    """`capacity` words in the memory that the launch asks for each task."""
    first, capacity = ir.dynamic_shared_memory(), ir.parameter("capacity", S64)
    return Buffer(words, tuple(ir.advance(first, capacity * plane, words.word) for plane in range(words.planes)))


def global_work(words: Words, digits: Sequence[Value], rank: Operand) -> Buffer:
    """Each plane lies in a result, from this rank of the row with these digits on, or in the task's own scratch."""
    own = ir.block_index().to(S64) * ir.parameter("capacity", S64)
    arrays = [open_row(f"work{plane}", words.word, digits, is_dense=True) for plane in range(words.planes)]
    starts = [ir.select(ir.parameter("result_planes", S64) > plane, rank, own) for plane in range(words.planes)]
    return Buffer(words, tuple(ir.advance(array.pointer, start, words.word) for array, start in zip(arrays, starts)))


def result_planes(problem: Sort, words: Words, wanted: int) -> list[RowArray]:
    """The results that can hold a plane of words until they are written."""
    results = (problem.values, problem.indices, problem.sorted_payload) if wanted == problem.rows.length else ()
    return [array for array in results if array and array.step == 1 and array.dtype.bits == words.word.bits][
        : words.planes
    ]


def work_arguments(words: Words, results: Sequence[RowArray], capacity: int, tasks: int, scratch: Scratch) -> Arguments:
    """What `global_work` reads."""
    arguments: Arguments = {"capacity": [capacity], "result_planes": [len(results)]}
    for plane in range(words.planes):
        if plane < len(results):
            array = results[plane]
        else:
            purpose = _plane_purpose("the keys that each thread is sorting", plane)
            array = RowArray(words.word, scratch.take(tasks * capacity * words.word.bytes, purpose))
        arguments |= CPU_READER.array_arguments(f"work{plane}", array)
    return arguments
