"""Results belong to the keys' library, the offsets that are trimmed after the launch among them."""

import numpy as np
import pytest

import lanewise as lw

KEYS = np.array([7, 3, 7, 1, 3], np.int32)
EXPECTED = [[1, 3, 3, 7, 7], [3, 1, 4, 0, 2], [0, 1, 3, 5]]


@pytest.mark.parametrize("name", ["torch", "jax.numpy"])
def test_groups_in_a_framework(name):
    keys = pytest.importorskip(name).asarray(KEYS)
    results = lw.sort_and_group(keys)
    assert [each.tolist() for each in results] == EXPECTED
    assert all(type(each) is type(keys) for each in results)


@pytest.mark.large
def test_groups_of_an_opencl_array():
    opencl, arrays = pytest.importorskip("pyopencl"), pytest.importorskip("pyopencl.array")
    context = opencl.create_some_context(interactive=False)
    keys = arrays.to_device(opencl.CommandQueue(context), KEYS)
    assert [each.get().tolist() for each in lw.sort_and_group(keys)] == EXPECTED
