"""NVIDIA GPUs, through NVRTC and the driver. Importing this package loads neither."""

from __future__ import annotations

from contextlib import suppress

from lanewise.core.errors import DeviceError
from lanewise.targets.device import Device
from lanewise.targets.registry import device_number


def open_device(argument: str) -> Device:
    from lanewise.targets.cuda import device, driver

    return device.numbered(device_number("cuda", argument, driver.device_count()))


def available() -> list[Device]:
    found: list[Device] = []
    with suppress(ImportError, DeviceError):
        from lanewise.targets.cuda import device, driver

        for number in range(driver.device_count()):
            with suppress(DeviceError):  # too old
                found.append(device.numbered(number))
    return found
