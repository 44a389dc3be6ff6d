"""Misaligned loads, row ends, 4-bit packing and the swizzle, against NumPy."""

import numpy as np
import pytest
from support.schedules import Guarded, placed, run_kernel

from lanewise import ir
from lanewise.blocks.packing import pack, unpack
from lanewise.blocks.swizzle import NO_SWIZZLE, swizzle_shift, swizzled
from lanewise.blocks.vectors import load_elements, load_misaligned, load_row_end, store_row_end, store_within_row
from lanewise.core.dtypes import S32, U8, U32, named
from lanewise.targets.interpreter import counting

ON_GPUS = pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
ON_ALL = pytest.mark.parametrize("device", ["interpreter", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@ON_GPUS
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
@pytest.mark.parametrize(("size", "vector_bytes"), [(8, 8), (16, 16), (32, 16), (32, 8)])
def test_a_misaligned_load_touches_only_the_vectors_of_the_elements_that_exist(device, dtype, size, vector_bytes):
    """Block b loads from element b on, so the last ones hang over the array's end."""
    element, width = named(dtype), size // np.dtype(dtype).itemsize
    x = placed(np.arange(1, 40, dtype=dtype), 8)
    y = Guarded((len(x), width), dtype)

    def body(source, target):
        start = ir.block_index().to(S32)
        stop = ir.minimum(len(x) - start, width)
        pointer = ir.advance(source, start, element)
        words = load_misaligned(pointer, element, width, None, stop=stop, vector_bytes=vector_bytes)
        ir.store(target, ir.block_index() * width, words.bits_as(element))

    run_kernel(device, body, [x], [y.array], blocks=len(y.array))
    expected = np.lib.stride_tricks.sliding_window_view(np.pad(x, (0, width - 1)), width)
    np.testing.assert_array_equal(np.where(expected, y.checked(), 0), expected)


@ON_ALL
@pytest.mark.parametrize("length", [1, 15, 16, 17, 47])
def test_the_end_of_a_row_is_neither_read_nor_written_beyond(device, length):
    x, y = placed(np.arange(length, dtype=np.uint8)), Guarded(length, np.uint8)

    def body(source, target):
        start = ir.block_index().to(S32) * 16
        elements = load_row_end(ir.advance(source, start, U8), U8, 16, start < length, length - start)
        store_row_end(ir.advance(target, start, U8), elements, start < length, length - start, 16)

    run_kernel(device, body, [x], [y.array], blocks=4)
    np.testing.assert_array_equal(y.checked(), x)


@ON_GPUS
@pytest.mark.parametrize("length", [2, 3, 9])
def test_aligned_vectors_may_hang_over_both_ends_of_a_row(device, length):
    y = Guarded(length, np.uint32, 4)

    def body(target):
        position = ir.block_index().to(S32) * 4 - 1
        vector = (ir.vector(range(4), S32) + position).to(U32)
        store_within_row(ir.advance(target, position, U32), vector, position, ir.constant(length, U32))

    run_kernel(device, body, [], [y.array], blocks=3)
    np.testing.assert_array_equal(y.checked(), np.arange(length))


@ON_ALL
@pytest.mark.parametrize("width", [2, 4, 8, 16])
def test_the_earlier_4_bit_element_is_the_low_half_of_a_byte(device, width):
    codes = np.random.default_rng(width).integers(0, 16, width, np.uint8)
    pairs = codes[::2] | codes[1::2] << 4
    results = [Guarded(size, np.uint8) for size in (width // 2, width, width)]

    def body(codes, pairs, packed, unpacked, picked):
        ir.store(packed, 0, pack(ir.load(codes, 0, U8, width), 4))
        ir.store(unpacked, 0, unpack(ir.load(pairs, 0, U8, width // 2), 4))
        ir.store(picked, 0, load_elements(pairs, ir.vector(range(width), U32), 4))

    run_kernel(device, body, [codes, pairs], [result.array for result in results])
    for result, expected in zip(results, (pairs, codes, codes)):
        np.testing.assert_array_equal(result.checked(), expected)


@pytest.mark.parametrize("pitch", [128, 256, 1024])
@pytest.mark.parametrize("is_swizzled", [False, True])
def test_the_swizzle_takes_the_bank_conflicts_out_of_a_column(pitch, is_swizzled):
    y = Guarded((32, 4), np.uint32)

    def body(target):
        row, shift = ir.thread_index(), ir.constant(swizzle_shift(pitch) if is_swizzled else NO_SWIZZLE, U32)
        place = ir.advance(ir.shared_memory(32 * pitch), swizzled(row * pitch, shift), U8)
        ir.store(place, 0, ir.fit(row, U32, 4), alignment=16)
        ir.store(target, row * 4, ir.load(place, 0, U32, 4, alignment=16))

    with counting() as traffic:
        run_kernel("interpreter", body, [], [y.array], threads=32)
    assert (y.checked() == np.arange(32)[:, None]).all()
    assert traffic.bank_conflicts == (0 if is_swizzled else 7 * traffic.shared_passes)
