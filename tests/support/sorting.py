"""Keys that are hard on a sort, and what NumPy makes of them."""

from itertools import pairwise

import ml_dtypes
import numpy as np

import lanewise as lw
from support.schedules import Guarded

FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
INTEGERS = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8")
KEY_TYPES = (*FLOATS, *INTEGERS, "bool")
DISTRIBUTIONS = ("random", "equal", "few", "sorted", "reversed", "clustered")


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name) if isinstance(name, str) else name)


def bits(array):
    return array.view(f"u{array.itemsize}") if array.itemsize in (1, 2, 4, 8) and array.dtype.kind != "c" else array


def is_float(dtype):
    return dtype.name in FLOATS


def special_bits(dtype):
    """Both zeros, NaNs of both signs and several payloads, infinities, and the extremes."""
    sign = 1 << 8 * dtype.itemsize - 1
    magnitudes = [0, 1, sign - 1, sign - 2]
    if is_float(dtype):
        with np.errstate(all="ignore"):
            magnitudes += [int(pattern) & sign - 1 for pattern in bits(np.array([np.inf, np.nan]).astype(dtype))]
    return np.array([high | low for high in (0, sign) for low in magnitudes], f"u{dtype.itemsize}")


def make_keys(shape, dtype, distribution="random", seed=0):
    """Any bit patterns, with special ones among them. The sorted kinds are so along the last axis."""
    dtype, rng = numpy_type(dtype), np.random.default_rng(seed)
    raw = np.dtype(f"u{dtype.itemsize}")
    keys = np.asarray(rng.integers(0, np.iinfo(raw).max, shape, raw, endpoint=True))
    specials, share = special_bits(dtype), 0.1
    if distribution == "equal":
        keys, share = np.full(shape, rng.choice(specials), raw), 0
    elif distribution == "few":
        specials, share = rng.choice(specials, 5), 1
    elif distribution == "clustered":
        keys, share = keys % 61 + raw.type(0x3F << 8 * dtype.itemsize - 8), 0.01
    keys = np.where(rng.random(shape) < share, rng.choice(specials, shape), keys).astype(raw)
    keys = np.asarray(keys & 1 if dtype.kind == "b" else keys).view(dtype)
    if distribution in ("sorted", "reversed") and keys.ndim:
        keys = np.take_along_axis(keys, stable_order(keys, -1, distribution == "reversed"), -1)
    return keys


def comparable(keys):
    """The same numbers in a type that NumPy sorts as it documents."""
    with np.errstate(invalid="ignore"):
        return keys.astype(np.float64) if is_float(keys.dtype) else keys


def stable_order(keys, axis=-1, descending=False):
    if not descending:
        return np.argsort(comparable(keys), axis, kind="stable")
    # Ties of the mirrored array are in falling order of index, which mirroring the result undoes.
    return keys.shape[axis] - 1 - np.flip(stable_order(np.flip(keys, axis), axis), axis)


def segmented_order(keys, offsets, descending=False):
    order = np.arange(len(keys))
    for start, stop in pairwise(offsets):
        order[start:stop] = start + stable_order(keys[start:stop], 0, descending)
    return order


def worst_value(dtype, largest):
    if dtype.kind == "b":
        return not largest
    if not is_float(dtype):
        return np.iinfo(dtype).min if largest else np.iinfo(dtype).max
    if dtype.name in ("float8_e4m3fn", "float8_e8m0fnu"):
        return ml_dtypes.finfo(dtype).min if largest else ml_dtypes.finfo(dtype).max
    return -np.inf if largest else np.inf


def expected_topk(keys, k, axis=-1, largest=True, lengths=None):
    rows = np.moveaxis(keys, axis, -1)
    values = np.full((*rows.shape[:-1], k), worst_value(keys.dtype, largest), keys.dtype)
    indices = np.full(values.shape, -1)
    for row in np.ndindex(rows.shape[:-1]):
        chosen = stable_order(rows[row][: None if lengths is None else lengths[row]], 0, largest)[:k]
        indices[row][: len(chosen)], values[row][: len(chosen)] = chosen, rows[row][chosen]
    return np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if found.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(bits(found), bits(expected))
        raise AssertionError("the arrays are equal, but not bit for bit")


def assert_sorted(found, expected, axis=-1):
    """Equal values may come in any order, but each row keeps its bit patterns."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(comparable(found), comparable(expected))
    np.testing.assert_array_equal(np.sort(bits(found), axis), np.sort(bits(expected), axis))


def guarded_call(function, *arguments, like, **keywords):
    """Call with outputs that are full of junk and have the shapes and types of `like`."""
    outs = [Guarded(each.shape, each.dtype) for each in like]
    arrays = tuple(out.array for out in outs)
    function(*arguments, out=arrays if len(arrays) > 1 else arrays[0], **keywords)
    return [out.checked() for out in outs]


def check_sort(keys, axis=-1, descending=False):
    expected = np.take_along_axis(keys, stable_order(keys, axis, descending), axis)
    assert_sorted(*guarded_call(lw.sort, keys, axis, descending=descending, like=[keys]), expected, axis)


def check_sort_with_indices(keys, axis=-1, descending=False):
    order = stable_order(keys, axis, descending)
    values, indices = guarded_call(lw.sort_with_indices, keys, axis, descending=descending, like=[keys, order])
    assert_same_bits(indices, order)
    assert_same_bits(values, np.take_along_axis(keys, order, axis))


def check_topk(keys, k, axis=-1, largest=True, lengths=None):
    expected = expected_topk(keys, k, axis, largest, lengths)
    values, indices = guarded_call(lw.topk, keys, k, axis, largest=largest, lengths=lengths, like=expected)
    assert_same_bits(indices, expected[1])
    assert_same_bits(values, expected[0])


def placed_in_groups(keys, groups, align):
    """What `lw.place_in_groups` gives."""
    flat = keys.ravel()
    entries = np.flatnonzero((flat >= 0) & (flat < groups))
    entries = entries[np.argsort(flat[entries], kind="stable")]
    ordered = flat[entries].astype(np.int64)
    offsets = np.cumsum([0, *(-(-np.bincount(ordered, minlength=groups) // align) * align)], dtype=np.int32)
    places = np.full(flat.size, -1, np.int32)
    places[entries] = offsets[ordered] + np.arange(len(entries)) - np.searchsorted(ordered, ordered)
    sources = np.full((flat.size + min(groups, flat.size) * (align - 1)) // align * align, -1, np.int32)
    sources[places[entries]] = np.unravel_index(entries, keys.shape)[0]
    return sources, offsets, places.reshape(keys.shape)
