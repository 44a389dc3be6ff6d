"""OpenCL devices, through pyopencl. Importing this package does not load it."""

from __future__ import annotations

from typing import Any

from lanewise.targets.device import Device
from lanewise.targets.registry import device_number


def open_device(argument: str) -> Device:
    from lanewise.targets.opencl import discovery

    return discovery.numbered(device_number("opencl", argument, device_count()))


def device_count() -> int:
    from lanewise.targets.opencl import discovery

    return len(discovery.hardware())


def device_of(queue: Any) -> Device:
    """The device that runs pyopencl's arrays on this queue, in the queue's own context."""
    from lanewise.targets.opencl import discovery

    return discovery.in_context(queue.context, queue.device)
