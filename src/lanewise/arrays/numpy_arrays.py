"""NumPy's arrays, with the types of ml_dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_size_t
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from lanewise.arrays.library import (
    ADDRESS_MASK,
    HOST,
    Allocator,
    Description,
    Library,
    Signature,
    Unreadable,
    element_strides,
)
from lanewise.arrays.types import from_numpy, to_numpy
from lanewise.core.dtypes import DType
from lanewise.core.traits import CPU_LINE_BYTES
from lanewise.core.view import row_major_strides

# Streaming stores want whole cache lines. Aligning costs 0.7 us, which a result this small cannot win back.
ALIGNED_FROM_BYTES = 1 << 14

# The data pointer is the first field of an array in NumPy's C ABI. Reading it there takes 0.15 us, `.ctypes.data` 1.4.
_DATA_FIELD = object.__basicsize__
_word_at = c_size_t.from_address


class NumPyLibrary(Library):
    name = "NumPy"
    memory_errors = (MemoryError, ValueError)

    def read(self, array: Any, addresses: list[Any], numbers: list[Any]) -> Signature:
        address = _word_at(id(array) + _DATA_FIELD).value
        addresses.append(address)
        return self, array.dtype, array.shape, array.strides, address & ADDRESS_MASK, array.flags.writeable

    def describe(self, signature: Signature) -> Description:
        _, native, shape, byte_strides, misalignment, is_writable = signature
        dtype = from_numpy(native)
        strides = element_strides(dtype, shape, byte_strides, misalignment)
        return Description(self, HOST, dtype, shape, strides, misalignment, is_writable)

    def readable(self, array: Any) -> Any:
        """The array itself, or else an aligned copy in this machine's byte order."""
        try:
            self.describe(self.read(array, [], []))
        except Unreadable:
            return np.array(array, array.dtype.newbyteorder("="))
        return array

    def expresses(self, dtype: DType, is_row_major: bool) -> bool:
        return dtype.bits >= 8

    def allocator(self, place: Any, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Allocator:
        if prod(shape) * dtype.bytes >= ALIGNED_FROM_BYTES:
            return aligned_allocator(dtype, shape, strides)
        native, byte_strides = to_numpy(dtype), tuple([stride * dtype.bytes for stride in strides])
        is_row_major = strides == row_major_strides(shape) and 0 not in shape

        def allocate(like: Any) -> tuple[Any, int]:
            array = np.empty(shape, native) if is_row_major else np.ndarray(shape, native, None, 0, byte_strides)
            return array, _word_at(id(array) + _DATA_FIELD).value

        return allocate

    def reinterpret(self, array: Any, start: int, dtype: DType, shape: tuple[int, ...]) -> Any:
        flat = np.asarray(array).ravel("K").view(np.uint8)
        return flat[start : start + prod(shape) * dtype.bytes].view(to_numpy(dtype)).reshape(shape)


def aligned_allocator(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Allocator:
    """For NumPy arrays that start on a cache line."""
    native, byte_strides = to_numpy(dtype), tuple([stride * dtype.bytes for stride in strides])
    room = prod(shape) * dtype.bytes + CPU_LINE_BYTES

    def allocate(like: Any) -> tuple[Any, int]:
        memory = np.empty(room, np.uint8)
        address = _word_at(id(memory) + _DATA_FIELD).value
        skipped = -address % CPU_LINE_BYTES
        return np.ndarray(shape, native, memory, skipped, byte_strides), address + skipped

    return allocate


def array_at(address: int, native: np.dtype[Any], shape: Sequence[int], strides: Sequence[int] | None) -> Any:
    """A read-only array over memory that it does not own. The strides count elements."""
    assert strides is not None
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": native.str,
        "shape": tuple(shape),
        "strides": tuple([stride * native.itemsize for stride in strides]),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)) if 0 not in shape else np.empty(shape, native)


LIBRARY = NumPyLibrary()
