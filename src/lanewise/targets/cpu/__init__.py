"""The CPU target: kernels become LLVM text with explicit vectors, and a pool of threads runs their tasks."""

from __future__ import annotations

from lanewise.targets.cpu.device import CpuDevice
from lanewise.targets.cpu.pool import set_num_threads
from lanewise.targets.cpu.traits import host_processor
from lanewise.targets.device import Device
from lanewise.targets.registry import device_number

__all__ = ["device_count", "open_device", "set_num_threads"]


def open_device(argument: str) -> Device:
    device_number("cpu", argument, 1)
    return CpuDevice(host_processor())


def device_count() -> int:
    return 1
