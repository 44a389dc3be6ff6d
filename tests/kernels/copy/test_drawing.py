"""Random numbers for arrays in another order than row-major."""

import re

import numpy as np
import pytest
from support import philox as reference
from support.marks import large_on_opencl
from support.schedules import Guarded

import lanewise as lw

m = lw.math


def channels_last(shape, dtype=np.float32):
    guarded = Guarded((shape[0], *shape[2:], shape[1]), dtype)
    return guarded, guarded.array.transpose(0, 3, 1, 2)


@large_on_opencl
@pytest.mark.parametrize("shape", [(3, 128, 14, 14), (6, 256, 7, 7), (2, 3, 128, 96)])
def test_channels_last_draws_the_numbers_of_row_major(device, shape):
    """In place, beside a second result, a broadcast input and another coordinate."""
    (x_memory, x), (noise_memory, noise) = channels_last(shape), channels_last(shape)
    x[...] = values = np.random.default_rng(0).integers(0, 99, shape).astype(np.float32)
    bias, seeds = np.arange(shape[1], dtype=np.float32)[:, None, None], np.arange(shape[0]).reshape(-1, 1, 1, 1) - 2

    @lw.fuse
    def draw(x, bias, seeds):
        return m.where(m.uniform(seeds) < 0.5, m.index(1), x + bias), m.uniform(seeds, 1)

    draw(x, bias, seeds, out=(x, noise))
    x_memory.checked(), noise_memory.checked()
    first, second = (reference.uniform(seeds, reference.positions(*shape[1:]), stream) for stream in (0, 1))
    np.testing.assert_array_equal(x, np.where(first < 0.5, bias, values + bias))
    np.testing.assert_array_equal(noise, second)


@large_on_opencl
@pytest.mark.parametrize("flip", [np.s_[:], np.s_[::-1], np.s_[:, ::-1]], ids=["plain", "rows", "columns"])
def test_column_major_draws_the_numbers_of_row_major(device, flip):
    x, out = (np.zeros((272, 256), np.float32, order="F")[flip] for _ in range(2))
    lw.fuse(lambda x: x + m.uniform(9) + m.index(-1))(x, out=out)
    expected = reference.uniform(9, reference.positions(*x.shape)) + np.arange(256, dtype=np.float32)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("shape", [(8, 64, 32, 32), (64, 64, 1024, 1028)], ids=["u32", "s64"])
def test_four_rows_share_their_blocks(shape):
    """Four vectors have the multiplications of one: two in each of ten rounds."""
    _, c, h, w = shape
    x = np.lib.stride_tricks.as_strided(np.zeros(1, np.float16), shape, (2 * h * w * c, 2, 2 * w * c, 2 * c))
    with lw.use("interpreter"):
        source = lw.plan(lw.fuse(lambda x: x * m.uniform(1)), x, out=x).source
    assert source.count("store") == 4
    assert len(re.findall(r"u64x\d+ = multiply", source)) == 20
