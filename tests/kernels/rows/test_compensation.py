"""The sums behind an s8 tensor, for layouts whose summed axes lie anywhere."""

import numpy as np
import pytest
from support.marks import large_on_opencl

import lanewise as lw


@pytest.mark.parametrize(
    ("shape", "tag", "axes"),
    [
        ((40, 300, 3, 3), "OIhw4i16o4i", (0,)),
        ((3, 20001), "ab", (0,)),
        ((700, 48), "ab", (1,)),
        ((5, 17, 9, 3), "acbd", (0, 1)),
        ((6, 8), "ba", (0, 1)),
        ((33, 64), "ab", ()),
        ((4, 0), "ab", (0,)),
    ],
)
@large_on_opencl
def test_sums_are_those_of_the_stored_values(device, shape, tag, axes):
    x = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    out = lw.empty(shape, tag, "s8", compensation={"s8s8": axes, "zp": axes})
    out.data[:] = 0x55
    lw.reorder(x, out=out, compensation={"s8s8": axes, "zp": axes})
    sums = x.sum(tuple(axis for axis in range(x.ndim) if axis not in axes))
    for kind, factor in (("s8s8", -128), ("zp", -1)):
        expected = np.zeros(out.compensation[kind].shape, np.int64)
        expected[tuple(map(slice, sums.shape))] = factor * sums
        np.testing.assert_array_equal(out.compensation[kind], expected)
