"""Random numbers depend on the seed, the stream and the position, and on nothing else."""

import operator

import ml_dtypes
import numpy as np
import pytest
from support import philox as reference
from support.marks import large_on_opencl
from support.philox import positions
from support.schedules import Guarded, placed, run_kernel

import lanewise as lw
from lanewise import ir
from lanewise.core.dtypes import S64, U32, U64
from lanewise.ir import philox

m = lw.math
SEED = 0x7123456789ABCDEF
# Random123's: the counter, the key and the result.
KNOWN = np.array(
    [
        [0, 0, 0, 0, 0, 0, 0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [*[0xFFFFFFFF] * 6, 0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [
            *(0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0),
            *(0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ],
    ],
    np.uint32,
)
noise = lw.fuse(lambda x, seed: x + m.uniform(seed))
dropout = lw.fuse(lambda x, seed: m.where(m.uniform(seed) < 0.25, 0, x))


def test_the_reference_gives_the_known_answers():
    np.testing.assert_array_equal(reference.philox(KNOWN.T[:4], KNOWN.T[4:6]), KNOWN.T[6:])


def test_kernels_give_the_known_answers(device):
    def body(given, results):
        words = [ir.load(given, ir.block_index() * 10 + place, U32) for place in range(6)]
        ir.store(results, ir.block_index() * 4, ir.join(philox.philox(words[:4], words[4:])))

    found = np.empty((3, 4), np.uint32)
    run_kernel(device, body, [KNOWN], [found], blocks=3)
    np.testing.assert_array_equal(found, KNOWN[:, 6:])


@pytest.mark.parametrize(("dtype", "width"), [(U32, 4), (U32, 8), (S64, 8), (S64, 2)], ids=str)
def test_vectors_at_every_offset_in_a_block_and_past_32_bits(device, dtype, width):
    """A vector may hang over the start of a row, so positions may wrap. The last ones are no neighbours."""
    ends = (0, 1 << 31, 1 << 32, 1 << 34, 1 << 62)
    starts = np.array([end + step for end in ends for step in range(-6, 2)])
    given = np.concatenate([starts[:, None] + np.arange(width) * step for step in (1, 3)]).astype(dtype.long_name)

    def body(source, results):
        first = ir.block_index() * width
        seed, stream = ir.constant(SEED, U64), ir.constant(7, U32)
        ir.store(results, first, philox.uniform(seed, ir.load(source, first, dtype, width), stream))

    found = np.empty(given.shape, np.float32)
    run_kernel(device, body, [given], [found], blocks=len(given))
    np.testing.assert_array_equal(found, reference.uniform(SEED, given, 7))


@large_on_opencl
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_mask_does_not_depend_on_alignment(device, dtype):
    size, step = (1 << 13) + 2, np.dtype(dtype).itemsize
    expected = (reference.uniform(SEED, positions(size)) >= 0.25).astype(dtype)
    for source, target in ((0, 0), (1, 1), (2, 2), (3, 3), (0, 1), (3, 0)):
        out = Guarded(size, dtype, target * step)
        dropout(placed(np.ones(size, dtype), source * step), SEED, out=out.array)
        np.testing.assert_array_equal(out.checked(), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_long_mask_does_not_depend_on_alignment(device):
    size = (1 << 24) + 2
    ones, sampled = np.ones(size + 3, np.uint8), np.r_[0:size:4099, size - 40 : size]
    first = dropout(ones[:size], SEED)
    np.testing.assert_array_equal(first[sampled], reference.uniform(SEED, sampled) >= 0.25)
    for start in (1, 2, 3):
        assert np.array_equal(dropout(ones[start:][:size], SEED, out=np.empty_like(ones)[start:][:size]), first)


@pytest.mark.large
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_mask_goes_on_past_two_to_the_32(device):
    torch = pytest.importorskip("torch")
    size = (1 << 32) + 1001
    mask = torch.ones(size, dtype=torch.uint8, device=device)
    dropout(mask, SEED, out=mask)
    for start in (0, (1 << 31) - 1000, size - 2000):
        expected = reference.uniform(SEED, start + positions(2000)) >= 0.25
        np.testing.assert_array_equal(mask[start : start + 2000].cpu(), expected)


@large_on_opencl
@pytest.mark.parametrize("shape", [(37, 3), (9, 131), (5, 4099), (3, 20, 33)])
def test_numbers_do_not_depend_on_the_layout(device, shape):
    expected, zeros = reference.uniform(-5, positions(*shape)), np.zeros(shape, np.float32)
    padded = np.empty((*shape[:-1], shape[-1] + 3), np.float32)[..., 1:-2]
    for out in (np.empty_like(zeros), np.empty_like(zeros, order="F"), np.empty_like(zeros)[..., ::-1], padded):
        np.testing.assert_array_equal(noise(zeros, -5, out=out), expected)


@large_on_opencl
@pytest.mark.parametrize("length", [3, 50, 1027])
def test_seeds_in_an_array_count_along_the_axes_that_they_lack(device, length):
    zeros, random = np.zeros((11, length), np.float32), np.random.default_rng(0)
    for shape, lacking in (((), (11, length)), ((11, 1), (length,)), ((length,), (11, 1)), ((11, length), ())):
        seeds = np.asarray(random.integers(-(1 << 63), 1 << 63, shape))
        np.testing.assert_array_equal(noise(zeros, seeds), reference.uniform(seeds, positions(*lacking)))


def test_streams_are_apart(device):
    found = lw.fuse(lambda x, s: (x + m.uniform(3, 1), x + m.uniform(3, s)))(np.zeros(99, np.float32), (1 << 32) - 1)
    np.testing.assert_array_equal(found, [reference.uniform(3, positions(99), each) for each in (1, (1 << 32) - 1)])


@large_on_opencl
@pytest.mark.parametrize("length", [64, 1001])
def test_a_kernel_with_statistics_draws_the_same_numbers(device, length):
    x = np.zeros((7, length), np.float32)
    expected = reference.uniform(SEED, positions(*x.shape))
    found = lw.fuse(lambda x, seed: m.row_max(x + m.uniform(seed)) - m.uniform(seed))(x, SEED)
    np.testing.assert_array_equal(found, expected.max(1, keepdims=True) - expected)


@pytest.mark.parametrize("compare", [operator.lt, operator.le, operator.gt, operator.ge])
@pytest.mark.parametrize("device", ["cpu", "interpreter", "cuda"], indirect=True)
def test_a_comparison_of_a_draw_is_that_of_its_number(device, compare):
    drawn = reference.uniform(9, np.arange(64))
    bounds = [np.nextafter(drawn[3], np.float32(side)) for side in (0, drawn[3], 1)]
    compared = lw.fuse(lambda x, bound: lw.math.where(compare(lw.math.uniform(9), bound), x, 0))
    for bound in [*bounds, -np.inf, -1, 0, 2**-25, 2**-24, 1 - 2**-24, 1, 7, np.inf, np.nan]:
        assert np.array_equal(compared(np.ones(64, "f"), float(bound)), compare(drawn, bound)), bound
