"""Layout tags and element types by NumPy alone, as a reference that shares nothing with the library."""

import re
from math import prod

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import lanewise as lw

NUMPY_TYPES = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8_e4m3": ml_dtypes.float8_e4m3fn,
    "f8_e5m2": ml_dtypes.float8_e5m2,
    "f4_e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "s4": ml_dtypes.int4,
    "u4": ml_dtypes.uint4,
    "bool": np.bool_,
    **{f"s{bits}": np.dtype(f"int{bits}").type for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}").type for bits in (8, 16, 32, 64)},
    "complex64": np.complex64,
    "complex128": np.complex128,
}
PACKED = ("f4_e2m1", "s4", "u4")
LETTERS = "abcdefghijkl"


def positions(shape, tag):
    """For each index of the padded shape, which element of the memory it is. The tag uses the letters a, b, c."""
    outer = [LETTERS.index(letter.lower()) for letter in re.match("[a-zA-Z]*", tag)[0]]
    blocks = [(int(size), LETTERS.index(letter)) for size, letter in re.findall(r"(\d+)([a-z])", tag)]
    block_sizes = [prod(size for size, blocked in blocks if blocked == axis) for axis in range(len(shape))]
    counts = [-(-extent // size) for extent, size in zip(shape, block_sizes)]
    physical = [(counts[axis], axis) for axis in outer] + blocks
    memory = np.arange(prod(size for size, _ in physical)).reshape([size for size, _ in physical])
    by_axis = sorted(range(len(physical)), key=lambda place: physical[place][1])
    return memory.transpose(by_axis).reshape([count * size for count, size in zip(counts, block_sizes)])


def logical_positions(shape, tag):
    return positions(shape, tag)[tuple(map(slice, shape))]


def unpack(data, shape, tag, dtype):
    """The logical array in these physical bytes, whose padding must be all zero bits."""
    count = positions(shape, tag).size
    data = np.asarray(data)
    if dtype in PACKED:
        data = np.stack([data & 15, data >> 4], axis=-1).ravel()
        count += count % 2
    native = np.dtype(NUMPY_TYPES[dtype])
    memory = data[: count * native.itemsize].view(native)
    inside = logical_positions(shape, tag)
    assert not np.delete(memory, inside.ravel()).view(np.uint8).any(), "padding is not zero"
    return np.asarray(memory[inside])


def pack(array, tag):
    """An lw.Tensor that holds the array in this layout."""
    dtype = next(name for name, native in NUMPY_TYPES.items() if array.dtype == native)
    count = positions(array.shape, tag).size
    data = np.zeros((count + count % 2, array.itemsize), np.uint8)
    data.view(array.dtype)[logical_positions(array.shape, tag), 0] = array
    data = (data[::2] & 15) | (data[1::2] << 4) if dtype in PACKED else data
    return lw.Tensor(data.ravel(), array.shape, tag, dtype)


def logical(result):
    """A result as a NumPy array, whether it is one or an lw.Tensor."""
    if isinstance(result, lw.Tensor):
        return unpack(result.data, result.shape, str(result.layout), str(result.dtype))
    return result


@st.composite
def tags(draw, rank, blocked=True):
    order = draw(st.permutations(LETTERS[:rank]))
    block = st.tuples(st.sampled_from([2, 3, 4, 8, 16]), st.sampled_from(order)) if rank and blocked else st.nothing()
    blocks = draw(st.lists(block, max_size=2 if rank and blocked else 0))
    upper = {letter for _, letter in blocks}
    outer = [letter.upper() if letter in upper else letter for letter in order]
    return "".join(outer + [f"{size}{letter}" for size, letter in blocks])
