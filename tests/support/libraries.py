"""Each array library as a way to get there from NumPy and back."""

import os
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of a GPU from the other libraries


class Library(NamedTuple):
    put: Callable
    get: Callable
    kind: type  # of the results
    is_writable: bool = True


class Producer:
    """Shows an array through DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        return Producer(self.array[index])

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def _numpy():
    return Library(np.array, np.asarray, np.ndarray)


def _torch(device):
    torch = pytest.importorskip("torch")
    return Library(lambda array: torch.tensor(array, device=device), lambda array: array.cpu().numpy(), torch.Tensor)


def _cupy():
    cupy = pytest.importorskip("cupy")
    return Library(cupy.array, cupy.asnumpy, cupy.ndarray)


def _jax(platform):
    jax = pytest.importorskip("jax")
    return Library(
        lambda array: jax.device_put(np.array(array), jax.devices(platform)[0]), np.asarray, jax.Array, False
    )


def _pyopencl():
    pyopencl, arrays = pytest.importorskip("pyopencl"), pytest.importorskip("pyopencl.array")
    try:
        context = pyopencl.Context(pyopencl.get_platforms()[0].get_devices()[:1])
    except pyopencl.Error as error:
        pytest.skip(f"no OpenCL device: {error}")
    queue = pyopencl.CommandQueue(context)
    queue.kept_context = context  # on Intel's runtime, a queue alone does not keep it alive

    def get(array):
        memory = np.empty(array.base_data.size if array.size else 0, np.uint8)
        if array.size:
            pyopencl.enqueue_copy(queue, memory, array.base_data)
        return np.ndarray(array.shape, array.dtype, memory, array.offset, array.strides)

    return Library(lambda array: arrays.to_device(queue, np.array(array)), get, arrays.Array)


def _dlpack(carrier):
    return Library(lambda x: Producer(carrier.put(x)), lambda x: carrier.get(getattr(x, "array", x)), carrier.kind)


_OPENERS = {
    "numpy": _numpy,
    "torch": lambda: _torch("cpu"),
    "jax": lambda: _jax("cpu"),
    "pyopencl": _pyopencl,
    "dlpack": lambda: _dlpack(_numpy()),
    "torch-cuda": lambda: _torch("cuda"),
    "cupy-cuda": _cupy,
    "jax-cuda": lambda: _jax("gpu"),
    "dlpack-cuda": lambda: _dlpack(_torch("cuda")),
}
NAMES = [pytest.param(name, marks=[pytest.mark.gpu] * name.endswith("cuda")) for name in _OPENERS]
TORCH_DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@cache
def open_library(name):
    return _OPENERS[name]()
