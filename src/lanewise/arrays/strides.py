"""Keeping an array's strides through a pickle, of which NumPy and CuPy store only the values."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


def lost_strides(array: Any) -> tuple[int, ...] | None:
    """The strides, in elements, of an array that a pickle could give back with others."""
    cupy = sys.modules.get("cupy")
    if not isinstance(array, (np.ndarray, cupy.ndarray) if cupy else np.ndarray) or not array.size:
        return None
    if any(stride % array.itemsize for stride in array.strides):  # a field of packed records
        return None
    return tuple([stride // array.itemsize for stride in array.strides])


def with_strides(array: Any, strides: tuple[int, ...] | None) -> Any:
    """The same values. Gaps hold zeros, and so does the padding after the last row or column."""
    if strides is None or lost_strides(array) == strides:
        return array
    start = sum((1 - extent) * stride for extent, stride in zip(array.shape, strides) if stride < 0)
    span = 1 + sum((extent - 1) * abs(stride) for extent, stride in zip(array.shape, strides))
    padded = max(extent * abs(stride) for extent, stride in zip(array.shape, strides) if extent > 1 or array.size == 1)
    memory = np.zeros_like(array, shape=(max(span, padded) * array.itemsize,), dtype=np.uint8)
    in_bytes = tuple([stride * array.itemsize for stride in strides])
    if isinstance(memory, np.ndarray):
        restored = np.ndarray(array.shape, array.dtype, memory, start * array.itemsize, in_bytes)
    else:
        restored = type(memory)(array.shape, array.dtype, memory.data + start * array.itemsize, in_bytes)
    restored[...] = array
    return restored
