"""The CPU target: kernels become LLVM text with explicit vectors, and a pool of threads runs their tasks."""

from __future__ import annotations

from lanewise.targets.device import Device
from lanewise.targets.registry import device_number


def open_device(argument: str) -> Device:
    from lanewise.targets.cpu.device import CpuDevice
    from lanewise.targets.cpu.traits import host_processor

    device_number("cpu", argument, 1)
    return CpuDevice(host_processor())


def device_count() -> int:
    return 1
