"""Calls into NVIDIA's driver, with its statuses turned into our errors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver as api

from lanewise.core.errors import DeviceError, OutOfMemoryError

MAJOR_VERSION = int(api.CUDA_VERSION) // 1000  # of the bindings
_ADVICE = {
    "CUDA_ERROR_NOT_INITIALIZED": "; CUDA does not survive a fork, so start worker processes with 'spawn'",
    "CUDA_ERROR_NO_DEVICE": "; no GPU is visible, so check CUDA_VISIBLE_DEVICES",
}


def check(status: int, action: str) -> None:
    if status:
        name = api.CUresult(status).name
        error = OutOfMemoryError if name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
        raise error(f"{action} failed with {name}{_ADVICE.get(name, '')}")


def call(name: str, *arguments: Any) -> Any:
    """Call a driver function, and give its first result if it has any."""
    status, *results = getattr(api, name)(*arguments)
    check(status, name)
    return results[0] if results else None


def device_count() -> int:
    try:
        call("cuInit", 0)
    except DeviceError:
        raise
    except RuntimeError as error:
        raise DeviceError("the cuda device needs an NVIDIA GPU and its driver, version 570 or newer") from error
    if (supported := call("cuDriverGetVersion") // 1000) < MAJOR_VERSION:
        raise DeviceError(
            f"the driver supports CUDA {supported}, but cuda-bindings is of CUDA {MAJOR_VERSION}; update the driver, "
            "or for CUDA 12 run `pip install '.[cuda12]'` in the checkout"
        )
    return int(call("cuDeviceGetCount"))


def attribute(handle: Any, name: str) -> int:
    return int(call("cuDeviceGetAttribute", getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle))


@contextmanager
def inside(context: Any) -> Iterator[None]:
    """Make a context this thread's current one, and put the caller's back afterwards."""
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        api.cuCtxPopCurrent()


@cache
def launch_address() -> int:
    """Of `cuLaunchKernelEx` itself, whose bindings convert each structure."""
    return int(call("cuGetProcAddress", b"cuLaunchKernelEx", 12000, 0))
