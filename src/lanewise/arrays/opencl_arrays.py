"""pyopencl's arrays. A buffer has no address, so the array itself stands in a slot."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from operator import attrgetter
from typing import Any

import pyopencl
from pyopencl.array import Array

from lanewise.arrays.library import (
    ADDRESS_MASK,
    Allocator,
    Description,
    Library,
    Runner,
    Signature,
    element_strides,
)
from lanewise.arrays.types import from_numpy, to_numpy
from lanewise.core.dtypes import DType
from lanewise.core.errors import ArrayError
from lanewise.core.integers import ceil_power_of_two

# The last scratch up to this size waits for the next call. On NVIDIA's runtime a new buffer takes 280 us.
KEPT_SCRATCH_BYTES = 128 << 20
_kept_scratch: dict[Any, Any] = {}
_PARENT = pyopencl.mem_info.ASSOCIATED_MEMOBJECT


class OpenCLLibrary(Library):
    name = "pyopencl"
    memory_errors = (MemoryError, pyopencl.MemoryError, pyopencl.LogicError)

    def read(self, array: Any, addresses: list[Any], numbers: list[Any]) -> Signature:
        if array.queue is None:
            raise ArrayError("a pyopencl array needs a queue; pass array.with_queue(queue)")
        addresses.append(array)
        place = array.context, array.queue.device
        return self, array.dtype, array.shape, array.strides, array.offset & ADDRESS_MASK, place

    def describe(self, signature: Signature) -> Description:
        _, native, shape, byte_strides, misalignment, place = signature
        dtype = from_numpy(native)
        strides = element_strides(dtype, shape, byte_strides, misalignment)
        return Description(
            self, place, dtype, tuple(map(int, shape)), tuple(map(int, strides)), int(misalignment), True
        )

    def adopt(self, array: Any, like: Any) -> Any:
        return pyopencl.array.to_device(like.queue, array.copy())  # which takes only contiguous arrays

    def expresses(self, dtype: DType, is_row_major: bool) -> bool:
        return dtype.bits >= 8

    def allocator(self, place: Any, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Allocator:
        native, byte_strides = to_numpy(dtype), tuple([stride * dtype.bytes for stride in strides])
        size, largest = prod(shape), place[1].max_mem_alloc_size

        def allocate(like: Any) -> tuple[Any, Any]:
            if size * native.itemsize > largest:  # NVIDIA's runtime would fail only at launch
                raise MemoryError(f"a buffer on this device has at most {largest} bytes")
            # The constructor that pyopencl's own operations use. The other spends 17 us on checking the shape.
            known: Any = {"_fast": True, "_size": size, "_context": like.context, "_queue": like.queue}
            array = Array(None, shape, native, allocator=like.allocator, strides=byte_strides, **known)
            return array, array

        return allocate

    def with_scratch(self, run: Runner, place: Any, size: int) -> Runner:
        if size > KEPT_SCRATCH_BYTES:
            return super().with_scratch(run, place, size)
        allocate = self.scratch_allocator(place, ceil_power_of_two(size))

        def run_with_scratch(addresses: Any, numbers: Any, queue: Any) -> None:
            # The array's events order its uses, on an out-of-order queue too. While a thread has it, no other finds it.
            scratch = _kept_scratch.pop(queue, None)
            if scratch is None or scratch.size < size:
                try:
                    scratch, _ = allocate(addresses[0])
                except self.memory_errors as error:
                    raise self.out_of_memory(error) from error
            run([*addresses, scratch], numbers, queue)
            _kept_scratch.clear()
            _kept_scratch[queue] = scratch

        return run_with_scratch

    def reinterpret(self, array: Any, start: int, dtype: DType, shape: tuple[int, ...]) -> Any:
        memory = {"data": array.base_data, "offset": array.offset + start, "events": array.events}
        return Array(array.queue, shape, to_numpy(dtype), allocator=array.allocator, **memory)

    def stream_finder(self, place: Any) -> Callable[[Any], Any]:
        return attrgetter("queue")

    def positions(self, addresses: Sequence[Any]) -> Sequence[int]:
        return [_position(array) for array in addresses]


def _position(array: Any) -> int:
    """A number that compares like an address: each buffer gets a range of its own."""
    memory = array.base_data
    if memory is None:
        return 0
    if isinstance(memory, pyopencl.SVMPointer):
        return int(memory.svm_ptr + array.offset)
    parent = memory.get_info(_PARENT)
    return int(((parent or memory).int_ptr << 64) + memory.get_info(pyopencl.mem_info.OFFSET) + array.offset)


LIBRARY = OpenCLLibrary()
