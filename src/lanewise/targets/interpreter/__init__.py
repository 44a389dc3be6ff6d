"""The definition of the IR: runs any device's plans with NumPy, and fails where a real device might misbehave.

It raises `KernelError` on an access that is out of bounds or misaligned, on a race, on a barrier or shuffle that some
threads miss, on a loop that never ends, and on an output byte left unwritten. What the IR leaves open is made awkward:
fresh memory holds junk, rival atomics take a scrambled order, and `approximate` is as wrong as it may be.
"""

from __future__ import annotations

from lanewise.core.errors import DeviceError
from lanewise.targets.device import Device
from lanewise.targets.interpreter.device import Interpreter
from lanewise.targets.interpreter.faults import KernelError
from lanewise.targets.interpreter.traffic import Traffic, counting

__all__ = ["Interpreter", "KernelError", "Traffic", "counting", "device_count", "open_device"]


def open_device(argument: str) -> Device:
    if not argument:
        from lanewise.targets.cuda.traits import H100

        return Interpreter("interpreter", H100)
    if argument == "a100":
        from lanewise.targets.cuda.traits import A100

        return Interpreter("interpreter:a100", A100)
    if argument == "cpu":
        from lanewise.targets.cpu.traits import host_traits

        return Interpreter("interpreter:cpu", host_traits())
    if argument == "portable":
        from lanewise.targets.opencl.traits import PORTABLE

        return Interpreter("interpreter:portable", PORTABLE)
    raise DeviceError(
        f"there is no device 'interpreter:{argument[:40]}'; "
        "give interpreter, interpreter:a100, interpreter:cpu or interpreter:portable"
    )


def device_count() -> int:
    return 1
