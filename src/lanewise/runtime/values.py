"""Checks of what host arrays hold. They run at every call, so that of indices first tries a quicker way."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.ctypeslib import as_ctypes_type

from lanewise.arrays.numpy_arrays import array_at
from lanewise.arrays.types import to_numpy
from lanewise.core.view import View
from lanewise.ir import Schedule
from lanewise.kernels.indexed.checking import launch_check
from lanewise.problem.checks import IndexCheck
from lanewise.targets import registry
from lanewise.targets.device import Runner

_FEW_INDICES = 100  # Python finds the extremes of so many before NumPy has started: 8 took 0.8 us, not 5.8
_MANY_INDICES = 1 << 18  # from here on NumPy's single thread would take longer than the launch that they are for


class ValueCheck:
    def __init__(self, view: View, check: Callable[[Any], None]) -> None:
        self.slot, self._view, self._check = view.slot, view, check
        self._extent = check.extent if isinstance(check, IndexCheck) and view.strides == (1,) else 0
        self._is_few = self._extent > 0 and view.size <= _FEW_INDICES
        self._is_many = self._extent > 0 and view.size >= _MANY_INDICES
        self._array_type: Any = self._extent and as_ctypes_type(to_numpy(view.dtype)) * view.size
        # Read as unsigned, a negative index is beyond the type's greatest, so one pass accepts all that have none.
        self._unsigned, self._bound = to_numpy(view.dtype.raw), min(self._extent, view.dtype.limits[1] + 1)
        self._strays = ctypes.c_uint32()  # only ever raised, since other threads may be making the same call

    @cached_property
    def _count_strays(self) -> Runner:
        return registry.device("cpu").bind(Schedule((launch_check(self._view, self._extent),)), ())

    def compile(self) -> object:
        return self._is_many and self._count_strays

    def __call__(self, address: int) -> None:
        if self._is_few:
            indices = self._array_type.from_address(address)[:]
            if -self._extent <= min(indices) and max(indices) < self._extent:
                return
        elif self._is_many:
            before = self._strays.value
            self._count_strays([address, ctypes.addressof(self._strays)], (), None)
            if self._strays.value == before:
                return
        elif self._extent:
            indices = np.frombuffer(self._array_type.from_address(address), self._unsigned)
            if indices.item(indices.argmax()) < self._bound:
                return
        view, native = self._view, to_numpy(self._view.dtype)
        self._check(array_at(address, native, view.shape, view.strides).view(native))  # bf16 comes as bytes
