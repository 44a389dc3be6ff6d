"""Any library's dense array as a NumPy array, and back."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.arrays.library import HOST
from lanewise.arrays.reading import describe_array
from lanewise.arrays.types import from_numpy, to_numpy
from lanewise.core.dtypes import U8


def to_host(array: Any) -> np.ndarray[Any, Any]:
    """Of a row-major array. One that is on the host already is not copied."""
    found = describe_array(array, "an array")
    if found.library.is_immutable:  # JAX has NumPy's types
        return np.ascontiguousarray(array).reshape(found.shape)
    native, size = to_numpy(found.dtype), found.dtype.byte_count(int(np.prod(found.shape)))
    if not size:
        return np.empty(found.shape, native)
    # As bytes, since libraries do not hand each other bf16 or FP8.
    flat = found.library.reinterpret(array, 0, U8, (size,))
    if hasattr(flat, "get"):  # CuPy's and pyopencl's
        flat = flat.get()
    elif hasattr(flat, "cpu"):
        flat = flat.cpu().numpy()
    elif not isinstance(flat, np.ndarray):
        flat = np.from_dlpack(flat, device=None if found.place == HOST else "cpu")
    return np.asarray(flat).view(native).reshape(found.shape)


def from_host(array: np.ndarray[Any, Any], like: Any) -> Any:
    """A row-major array in the library and on the device of `like`, or None if that library lacks its type."""
    found, dtype = describe_array(like, "like"), from_numpy(array.dtype)
    library = found.library
    if library.name == "DLPack":  # it cannot allocate, so its results are those of the library that does so for it
        return from_host(array, library.allocator(found.place, U8, (1,), (1,))(like)[0])
    if isinstance(like, np.ndarray):
        return array
    if not library.expresses(dtype, True):
        return None
    if library.is_immutable:  # JAX takes NumPy's types, and would cut a view of 64 bits short
        return library.adopt(array, like)
    if not array.size:
        return library.allocator(found.place, dtype, array.shape, (1,) * array.ndim)(like)[0]
    return library.reinterpret(library.adopt(array.reshape(-1).view(np.uint8), like), 0, dtype, array.shape)
