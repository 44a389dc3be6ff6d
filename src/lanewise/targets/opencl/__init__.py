"""OpenCL devices, through pyopencl. Importing this package does not load it."""

from __future__ import annotations

from lanewise.core.errors import DeviceError
from lanewise.targets.device import Device


def open_device(argument: str) -> Device:
    raise DeviceError("the opencl target is not there yet")


def available() -> list[Device]:
    return []
