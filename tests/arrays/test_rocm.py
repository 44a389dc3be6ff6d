"""A ROCm build calls AMD's GPUs "cuda", and their addresses must never reach NVIDIA's driver."""

import runpy
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest

import lanewise as lw


def test_torch(monkeypatch):
    torch = pytest.importorskip("torch")
    from lanewise.arrays.torch_arrays import LIBRARY

    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert lw.binary("add", torch.ones(3), 1).tolist() == [2, 2, 2]
    on_cpu = LIBRARY.read(torch.ones(3), [], [])
    with pytest.raises(lw.DeviceError, match="this torch is a ROCm build"):
        LIBRARY.describe([torch.device("cuda:99") if isinstance(part, torch.device) else part for part in on_cpu])


def test_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", MagicMock(**{"cuda.runtime.is_hip": True}))
    library = runpy.run_module("lanewise.arrays.cupy_arrays")["LIBRARY"]
    with pytest.raises(lw.DeviceError, match="this CuPy is a ROCm build"):
        library.describe((library, np.dtype("f"), (3,), (4,), 0, 0))
