"""Which device works on host arrays."""

from __future__ import annotations

import os
import warnings
from contextlib import AbstractContextManager
from contextvars import ContextVar

from lanewise.core.errors import ArrayError
from lanewise.targets import registry

_chosen: ContextVar[tuple[str, ...]] = ContextVar("lanewise_device", default=())  # the innermost choice is the last

# `os.environ.get` takes 1 us to miss a variable, a tenth of a whole call. The dict behind it takes 0.03.
_VARIABLE = "LANEWISE_DEVICE"
_ENCODED_VARIABLE = os.environ.encodekey(_VARIABLE)
_encoded_environment = os.environ._data  # type: ignore[attr-defined]


def host_device_name() -> str:
    if chosen := _chosen.get():
        return chosen[-1]
    return (_ENCODED_VARIABLE in _encoded_environment and os.environ[_VARIABLE]) or "cpu"


class _Choice:
    def __init__(self, name: str) -> None:
        self._name, self._is_used = name, False

    def __enter__(self) -> None:
        self._is_used = True
        _chosen.set((*_chosen.get(), self._name))

    def __exit__(self, *_: object) -> None:
        _chosen.set(_chosen.get()[:-1])

    def __del__(self) -> None:
        if not self._is_used:  # or the calls that follow would silently run on another device
            warnings.warn(f"lw.use does nothing alone; write `with lw.use({self._name!r}):`", RuntimeWarning, 2)


def use(name: str) -> AbstractContextManager[None]:
    """Run operations on host arrays on this device: "cpu", "cuda", "opencl", "opencl:1" or "interpreter".

    The choice holds inside the `with` block, for this thread or task alone. Device arrays always run where they live.
    """
    if not isinstance(name, str):
        raise ArrayError(f"a device is named by a string such as 'cpu', not by {type(name).__name__}")
    registry.device(name)
    return _Choice(name)
