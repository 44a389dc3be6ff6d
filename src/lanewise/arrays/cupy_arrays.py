"""CuPy's arrays, on its current stream and from its memory pool."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import cupy

from lanewise.arrays.library import ADDRESS_MASK, ROCM, Allocator, Description, Library, Signature, element_strides
from lanewise.arrays.types import from_numpy, to_numpy
from lanewise.core.dtypes import DType
from lanewise.core.errors import DeviceError

_current_device = cupy.cuda.runtime.getDevice
_current_stream = cupy.cuda.get_current_stream


class CuPyLibrary(Library):
    name = "CuPy"

    def read(self, array: Any, addresses: list[Any], numbers: list[Any]) -> Signature:
        memory = array.data
        address = memory.ptr
        addresses.append(address)
        return self, array.dtype, array.shape, array.strides, address & ADDRESS_MASK, memory.device_id

    def describe(self, signature: Signature) -> Description:
        _, native, shape, byte_strides, misalignment, index = signature
        if cupy.cuda.runtime.is_hip:
            raise DeviceError(ROCM.format(self.name))
        dtype = from_numpy(native)
        strides = element_strides(dtype, shape, byte_strides, misalignment)
        return Description(self, f"cuda:{index}", dtype, shape, strides, misalignment, True)

    def adopt(self, array: Any, like: Any) -> Any:
        with like.device:
            return cupy.asarray(array)

    def expresses(self, dtype: DType, is_row_major: bool) -> bool:
        try:
            cupy.empty(0, to_numpy(dtype))
        except (TypeError, ValueError):
            return False
        return dtype.bits >= 8

    def allocator(self, place: Any, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Allocator:
        native, byte_strides = to_numpy(dtype), tuple([stride * dtype.bytes for stride in strides])
        size, index = prod(shape) * dtype.bytes, _index(place)

        def allocate_here() -> tuple[Any, int]:
            memory = cupy.cuda.alloc(size)
            return cupy.ndarray(shape, native, memory, byte_strides if size else None), memory.ptr

        def allocate(like: Any) -> tuple[Any, int]:
            if _current_device() == index:
                return allocate_here()
            with cupy.cuda.Device(index):
                return allocate_here()

        return allocate

    def scratch_allocator(self, place: Any, size: int) -> Allocator:
        index = _index(place)

        def allocate(like: Any) -> tuple[Any, int]:
            if _current_device() != index:
                with cupy.cuda.Device(index):
                    return allocate(like)
            # CuPy's pool knows nothing of graphs, and would hand this memory on while one can still be replayed. An
            # allocation in the stream's order is captured, so the graph owns it.
            stream = _current_stream(index)
            memory = (cupy.cuda.malloc_async if stream.ptr and stream.is_capturing() else cupy.cuda.alloc)(size)
            return memory, memory.ptr

        return allocate

    def reinterpret(self, array: Any, start: int, dtype: DType, shape: tuple[int, ...]) -> Any:
        return cupy.ndarray(shape, to_numpy(dtype), array.data + start if start else array.data)

    def stream_finder(self, place: Any) -> Callable[[Any], Any]:
        index = _index(place)
        return lambda like: _current_stream(index).ptr


def _index(place: str) -> int:
    return int(place.removeprefix("cuda:"))


LIBRARY = CuPyLibrary()
