"""Marks that several test modules share."""

import pytest

# For a test that takes `device`, when OpenCL's CPU runtime needs seconds to compile its kernels.
large_on_opencl = pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("opencl", marks=pytest.mark.large),
        "interpreter",
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
    indirect=True,
)
