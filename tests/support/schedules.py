"""Runs schedules and small hand-written kernels on NumPy arrays, on any device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from uuid import uuid4

import numpy as np
from numpy.lib.array_utils import byte_bounds

from lanewise import ir
from lanewise.core.dtypes import POINTER, named
from lanewise.core.view import ALIGNMENT, strided
from lanewise.targets import registry
from lanewise.targets.device import Footprint

GUARD_BYTES = 128


def open_device(device):
    return registry.device(device) if isinstance(device, str) else device


def traits_of(device):
    return open_device(device).traits


def view_of(array, slot):
    """The view through which a planner sees the array."""
    strides = [stride // array.itemsize for stride in array.strides]
    return strided(named(array.dtype.name), array.shape, strides, slot, array.ctypes.data % ALIGNMENT)


def run_schedule(device, schedule, inputs, outputs, numbers=(), *, filled=True):
    """The slots are the inputs and then the outputs; an array may be among both.

    With `filled`, the interpreter insists that every byte of a contiguous output is written. Without, the outputs may
    also be read.
    """
    arrays = [*inputs, *outputs]
    footprints = []
    for slot, array in enumerate(arrays):
        start, stop = (bound - array.ctypes.data for bound in byte_bounds(array)) if array.size else (0, 0)
        is_output = slot >= len(inputs)
        is_filled = is_output and filled and stop - start == array.nbytes
        footprints.append(Footprint(start, stop, not is_filled, is_output, is_filled))
    open_device(device).bind(schedule, footprints)([array.ctypes.data for array in arrays], numbers, None)


class Guarded:
    """`array` is full of junk, starts `misalignment` bytes past a cache line, and has guard bytes on both sides."""

    def __init__(self, shape, dtype, misalignment=0):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self._bytes = np.random.default_rng(size).integers(1, 256, size + 2 * GUARD_BYTES + 64, np.uint8)
        start = GUARD_BYTES + (misalignment - self._bytes.ctypes.data) % 64
        self._inside = slice(start, start + size)
        self._guards = np.delete(self._bytes, self._inside)
        self.array = self._bytes[self._inside].view(dtype).reshape(shape)

    def checked(self):
        """The array, if the guards are as they were."""
        assert np.array_equal(np.delete(self._bytes, self._inside), self._guards), "bytes beside the array changed"
        return self.array


def placed(array, misalignment=0):
    """A row-major copy that starts `misalignment` bytes past a cache line."""
    array = np.asarray(array)
    copy = Guarded(array.shape, array.dtype, misalignment).array
    copy[...] = array
    return copy


@dataclass(frozen=True)
class FunctionSpec:
    """A kernel whose body is `body(*pointers)`. Nothing describes a function, so each is a new cache entry."""

    body: Callable
    pointers: int
    threads: int = 1
    cluster_blocks: int = 1
    identity: str = field(default_factory=lambda: uuid4().hex)

    def build(self, traits):
        with ir.building("test", traits, self.threads, cluster_blocks=self.cluster_blocks) as builder:
            self.body(*ir.parameters("pointers", POINTER, self.pointers))
        return builder.finish()


def run_kernel(device, body, inputs, outputs, *, blocks=1, threads=1, filled=True, shared_bytes=0, cluster_blocks=1):
    """Launch `body`, which takes a pointer to each input and output. It may declare a padded "table", of zeros."""
    count = len(inputs) + len(outputs)
    arguments = {"pointers": [ir.Address(slot) for slot in range(count)], "table": []}
    launch = ir.Launch(FunctionSpec(body, count, threads, cluster_blocks), blocks, arguments, shared_bytes)
    run_schedule(device, ir.Schedule((launch,)), inputs, outputs, filled=filled)
