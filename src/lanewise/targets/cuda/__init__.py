"""NVIDIA GPUs, through NVRTC and the driver. Importing this package loads neither."""

from __future__ import annotations

from lanewise.targets.device import Device
from lanewise.targets.registry import device_number


def device_count() -> int:
    from lanewise.targets.cuda import driver

    return driver.device_count()


def open_device(argument: str) -> Device:
    from lanewise.targets.cuda import device

    return device.numbered(device_number("cuda", argument, device_count()))
