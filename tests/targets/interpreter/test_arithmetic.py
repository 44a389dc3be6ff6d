"""The operations that NumPy lacks, against Python's exact integers and fractions."""

from fractions import Fraction

import numpy as np
import pytest
from support.schedules import run_kernel

from lanewise import ir
from lanewise.core.dtypes import named
from lanewise.ir.value import effect

COUNT = 512
random = np.random.default_rng(0)


def computed(function, *operands):
    dtype, result = named(operands[0].dtype.name), np.empty_like(operands[0])

    def body(*pointers):
        values = [ir.load(pointer, ir.thread_index(), dtype) for pointer in pointers[:-1]]
        ir.store(pointers[-1], ir.thread_index(), function(*values))

    run_kernel("interpreter", body, operands, [result], threads=len(result))
    return result


def any_bits(dtype):
    return random.integers(0, 256, COUNT * np.dtype(dtype).itemsize, np.uint8).view(dtype)


def nearest(exact, dtype):
    """A fraction, rounded once."""
    limits = np.finfo(dtype)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    rounded = round(exact / step) * step
    return float(rounded) if abs(rounded) <= Fraction(float(limits.max)) else np.inf if exact > 0 else -np.inf


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_rounds_once(dtype):
    wild = [np.nan_to_num(any_bits(dtype)) for _ in range(3)]
    a, b = random.normal(size=(2, COUNT)).astype(dtype)
    # A product exactly between two floats, which a tiny addend must push to one side.
    half = (np.finfo(dtype).nmant + 1) // 2
    ties = [np.full(COUNT, 1 + 2.0**-bits, dtype) for bits in (half, np.finfo(dtype).nmant + 1 - half)]
    for operands in (wild, (a, b, -a * b), (*ties, a * dtype(1e-35))):
        exact = [Fraction(x) * Fraction(y) + Fraction(z) for x, y, z in zip(*(each.tolist() for each in operands))]
        assert computed(ir.fma, *operands).tolist() == [nearest(each, dtype) for each in exact]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_of_infinities_and_zeros(dtype):
    large = np.finfo(dtype).max
    rows = [(large, 2, -np.inf, -np.inf), (large, 2, -large, large), (np.inf, 0, 1, np.nan), (-0.0, 1, -0.0, -0.0)]
    *operands, expected = np.array(rows, dtype).T.copy()
    assert list(map(repr, computed(ir.fma, *operands))) == list(map(repr, expected))


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_bit_operations(dtype):
    bits = np.iinfo(dtype).bits
    a, b = any_bits(dtype), any_bits(dtype) >> any_bits(dtype) % bits
    assert computed(ir.multiply_high, a, b).tolist() == [x * y >> bits for x, y in zip(a.tolist(), b.tolist())]
    assert computed(ir.leading_zeros, b).tolist() == [bits - y.bit_length() for y in b.tolist()]
    assert computed(ir.popcount, b).tolist() == [y.bit_count() for y in b.tolist()]


def test_match_finds_the_lanes_with_equal_low_bits():
    x = any_bits(np.uint32)
    expected = [
        sum(1 << lane for lane in range(32) if (x[at // 32 * 32 + lane] ^ x[at]) % 8 == 0) for at in range(COUNT)
    ]
    assert computed(lambda x: effect("match", x.dtype, 1, (x,), 3), x).tolist() == expected


def test_division_truncates():
    a, b = np.array([[7, -7, 7, -7], [2, 2, -2, -2]], np.int32)
    assert computed(lambda x, y: x // y, a, b).tolist() == [3, -3, -3, 3]
    assert computed(lambda x, y: x % y, a, b).tolist() == [1, -1, 1, -1]


def test_what_is_undefined_is_no_devices_answer():
    assert computed(lambda x, y: x << y, *np.array([[1], [32]], np.uint32))[0] not in (0, 1)


@pytest.mark.parametrize(("name", "exact"), [("exp2", np.exp2), ("log2", np.log2), ("reciprocal", np.reciprocal)])
def test_an_approximation_uses_its_allowance(name, exact):
    x = random.uniform(2, 50, COUNT).astype(np.float32)
    wanted = exact(x.astype(np.float64))
    errors = (computed(lambda x: ir.approximate(name, x), x) - wanted) / np.spacing(wanted.astype(np.float32))
    assert -2 <= errors.min() < -1.5 and 1.5 < errors.max() <= 2
