"""Other views of the elements of a strided one."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.core.space import Mode, fuse
from lanewise.core.view import View, strided


def restrided(view: View, shape: Sequence[int], strides: Sequence[int], gain: int = 0) -> View:
    return strided(view.dtype, shape, strides, view.slot, view.misalignment, view.offset + gain)


def strides_of(view: View) -> tuple[int, ...]:
    strides = view.strides
    assert strides is not None
    return strides


def stretch(view: View, axis: int, start: int, count: int, step: int = 1) -> View:
    """`count` indices of an axis, from `start` on. A step of 0 repeats one."""
    shape, strides = list(view.shape), list(strides_of(view))
    gain = start * strides[axis]
    shape[axis], strides[axis] = count, strides[axis] * step
    return restrided(view, shape, strides, gain)


def reshaped(view: View, shape: Sequence[int]) -> View | None:
    """Of a view that is not empty. None if no strides give its elements that shape."""
    digits = zip(view.shape[::-1], strides_of(view)[::-1])
    modes = list(fuse([Mode(extent, (stride,)) for extent, stride in digits if extent > 1]))
    strides, left, stride = [], 1, 1
    for extent in reversed(shape):
        if left == 1 and extent > 1:
            left, (stride,) = modes.pop(0)
        if left % extent:
            return None
        strides.append(stride)
        left, stride = left // extent, stride * extent
    return restrided(view, shape, strides[::-1])
