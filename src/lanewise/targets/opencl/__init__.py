"""OpenCL devices, through pyopencl. Importing this package does not load it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from lanewise.core.errors import DeviceError
from lanewise.targets.device import Device
from lanewise.targets.registry import device_number


def open_device(argument: str) -> Device:
    from lanewise.targets.opencl import discovery

    return discovery.numbered(device_number("opencl", argument, len(discovery.hardware())))


def available() -> list[Device]:
    found: list[Device] = []
    with suppress(ImportError, DeviceError):
        from lanewise.targets.opencl import discovery

        for number in range(len(discovery.hardware())):
            with suppress(DeviceError):  # it lacks the level that LANEWISE_OPENCL_LEVEL asks for
                found.append(discovery.numbered(number))
    return found


def device_of(queue: Any) -> Device:
    """The device that runs pyopencl's arrays on this queue, in the queue's own context."""
    from lanewise.targets.opencl import discovery

    return discovery.in_context(queue.context, queue.device)
