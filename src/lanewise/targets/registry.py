"""Devices by name. A target is imported when one of its devices is first asked for."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from importlib import import_module

from lanewise.core.errors import DeviceError
from lanewise.targets.device import Device
from lanewise.targets.isolation import isolated

TARGETS = ("cpu", "cuda", "opencl", "interpreter")
_EXTRAS = ("cuda", "opencl")

_opened: dict[str, Device] = {}


@cache
@isolated
def device(name: str) -> Device:
    """The device called `target` or `target:argument`. All names of one device give the same object."""
    target, _, argument = name.partition(":")
    if target not in TARGETS:
        raise DeviceError(f"unknown device {name[:40]!r}; give one of {', '.join(TARGETS)}, or one such as 'cuda:1'")
    try:
        opened: Device = import_module(f"lanewise.targets.{target}").open_device(argument)
    except ImportError as error:
        if target not in _EXTRAS:
            raise
        raise DeviceError(
            f"the {target} device needs Lanewise's {target!r} extra ({error}); "
            f"run `pip install '.[{target}]'` in the checkout" + ", or '.[cuda12]' for CUDA 12" * (target == "cuda")
        ) from error
    return _opened.setdefault(opened.name, opened)


@isolated
def available() -> list[Device]:
    """Every device that works on this machine."""
    found = []
    for target in TARGETS:
        with suppress(ImportError, DeviceError):  # an extra or a driver is missing
            package = import_module(f"lanewise.targets.{target}")
            for number in range(package.device_count()):
                with suppress(DeviceError):  # it is too old, or lacks the level that LANEWISE_OPENCL_LEVEL asks for
                    found.append(package.open_device(str(number or "")))
    return [_opened.setdefault(one.name, one) for one in found]


def device_number(target: str, argument: str, count: int) -> int:
    """The number in a name such as "cuda:1", checked against how many such devices there are."""
    if (argument or "0") not in map(str, range(count)):
        known = ", ".join(f"{target}:{number}" for number in range(count))
        raise DeviceError(f"there is no device '{target}:{argument[:40]}'; this machine has {known or 'none'}")
    return int(argument or "0")
