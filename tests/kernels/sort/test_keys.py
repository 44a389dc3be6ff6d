"""Keys order as NumPy orders the elements: over every bit pattern of the narrow types, and hard ones of the wide."""

import numpy as np
import pytest
from support.schedules import run_kernel
from support.sorting import KEY_TYPES, bits, make_keys, numpy_type, stable_order, worst_value

from lanewise import ir
from lanewise.core.dtypes import named
from lanewise.kernels.sort import keys
from lanewise.kernels.sort.keys import word_for

THREADS = 256


def patterns(name):
    size = numpy_type(name).itemsize
    if name == "bool" or size > 2:
        return make_keys(4096, name)
    return np.random.default_rng(0).permutation(1 << 8 * size).astype(f"u{size}").view(numpy_type(name))


def converted(function, elements, dtype, word, descending):
    def body(source, target):
        at = ir.block_index() * THREADS + ir.thread_index()
        ir.store(target, at, function(ir.load(source, at, dtype.raw).to(word), dtype, descending))

    result = np.zeros(len(elements), f"u{word.bytes}")
    run_kernel("interpreter", body, [bits(elements)], [result], blocks=len(elements) // THREADS, threads=THREADS)
    return result


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("name", KEY_TYPES)
def test_keys_keep_the_order_and_the_bits(name, descending):
    dtype, elements = named(name), patterns(name)
    order = stable_order(elements, 0, descending)
    padding = np.full(THREADS, keys.last_bits(dtype, descending), bits(elements).dtype)
    for word in {dtype.raw, word_for(dtype)}:
        stable = converted(keys.to_stable_key, elements, dtype, word, descending)
        assert np.array_equal(np.argsort(stable, kind="stable"), order)
        undone = converted(keys.from_stable_key, stable.astype(padding.dtype), dtype, word, descending)
        assert np.array_equal(
            converted(keys.to_stable_key, undone.astype(padding.dtype), dtype, word, descending), stable
        )
        assert stable.max() <= converted(keys.to_stable_key, padding, dtype, word, descending)[0] < 1 << dtype.bits
        plain = converted(keys.to_key, elements, dtype, word, descending)
        ranks = np.unique(stable, return_inverse=True)[1]
        assert (np.diff(ranks[np.argsort(plain)]) >= 0).all()
        assert converted(keys.to_key, padding, dtype, word, descending)[0] == (1 << dtype.bits) - 1
        restored = converted(keys.from_key, plain.astype(padding.dtype), dtype, word, descending)
        assert np.array_equal(restored, bits(elements))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("name", KEY_TYPES)
def test_the_worst_bits_are_an_infinity_or_the_extreme(name, descending):
    worst = np.array([worst_value(numpy_type(name), descending)], numpy_type(name))
    assert keys.worst_bits(named(name), descending) == bits(worst)[0]
