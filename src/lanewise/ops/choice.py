"""Which device works on host arrays."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lanewise.core.errors import ArrayError

_chosen: ContextVar[str | None] = ContextVar("lanewise_device", default=None)

# `os.environ.get` takes 1 us to miss a variable, a tenth of a whole call. The dict behind it takes 0.03.
_VARIABLE = "LANEWISE_DEVICE"
_ENCODED_VARIABLE = os.environ.encodekey(_VARIABLE)
_encoded_environment = os.environ._data  # type: ignore[attr-defined]


def host_device_name() -> str:
    return _chosen.get() or (_ENCODED_VARIABLE in _encoded_environment and os.environ[_VARIABLE]) or "cpu"


@contextmanager
def use(name: str) -> Iterator[None]:
    """Run operations on host arrays on this device: "cpu", "cuda", "opencl", "opencl:1" or "interpreter".

    The choice holds inside the `with` block, for this thread or task alone. Device arrays always run where they live.
    """
    from lanewise.targets import registry

    if not isinstance(name, str):
        raise ArrayError(f"a device is named by a string such as 'cpu', not by {type(name).__name__}")
    registry.device(name)
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)
