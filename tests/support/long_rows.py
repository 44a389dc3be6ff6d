"""Runs the GPU's plans for long rows on NumPy arrays, whatever their size, and checks them against NumPy."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from lanewise.core.dtypes import named
from lanewise.ir import Address
from lanewise.kernels.sort.large import planner
from lanewise.kernels.sort.problem import Rows, Segments, Sort, Strip, TopK
from support.schedules import Guarded, run_schedule, traits_of


def make_keys(shape, dtype, kind="random", seed=0):
    rng, dtype, size = np.random.default_rng(seed), np.dtype(dtype), int(np.prod(shape))
    raw = rng.integers(0, 256, size * dtype.itemsize, np.uint8).view(f"u{dtype.itemsize}")
    if kind == "equal":
        raw[:] = raw[0]
    if kind == "five":
        raw = rng.choice(raw[:5], size)
    if kind == "clustered":
        raw = raw >> dtype.itemsize * 5 | raw[0]
    if kind == "special":
        raw = rng.choice(np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, -1]).astype(dtype), size).view(
            raw.dtype
        )
    keys = raw.view(dtype).reshape(shape)
    if kind in ("sorted", "reversed"):
        keys = np.take_along_axis(keys, stable_order(keys, kind == "reversed"), -1)
    return keys


def stable_order(keys, descending):
    with np.errstate(invalid="ignore"):
        keys = keys if keys.dtype.kind in "iub" else keys.astype(np.float64)
    if not descending:
        return np.argsort(keys, -1, kind="stable")
    return keys.shape[-1] - 1 - np.argsort(keys[..., ::-1], -1, kind="stable")[..., ::-1]


def bits(array):
    return array.view(f"u{array.itemsize}")


def strip(array, slot):
    strides = [stride // array.itemsize for stride in array.strides[::-1]]
    return Strip(named(array.dtype.name), Address(slot), strides[0], tuple(strides[1:]))


def rows_of(keys):
    return Rows(keys.shape[-1], keys.shape[-2::-1] if keys.ndim > 1 else ())


def check_sort(device, keys, descending=False, carry=None, in_place=False, values=True, columns=False):
    """`carry` is a type: signed for indices, unsigned for a payload. With `columns` the outputs are column-major."""
    order = stable_order(keys, descending)
    expected = np.take_along_axis(keys, order, -1)
    guards = [Guarded(keys.shape[:: -1 if columns else 1], dtype) for dtype in (keys.dtype, carry or "u1")]
    sorted_keys, carried = (guard.array.T if columns else guard.array for guard in guards)
    payload = make_keys(keys.shape, carry or "u1", seed=1)
    expected_carried = order if carried.dtype.kind == "i" else np.take_along_axis(payload, order, -1)
    if in_place:
        sorted_keys[...], carried[...] = keys, payload
        keys, payload = sorted_keys, carried
    strips = [strip(array, slot) for slot, array in enumerate((keys, payload, sorted_keys, carried))]
    strips = strips[2:] * 2 if in_place else strips
    sort = Sort(rows_of(keys), strips[0], descending, strips[2] if values else None)
    if carry:
        is_index = carried.dtype.kind == "i"
        sort = (
            sort._replace(indices=strips[3]) if is_index else sort._replace(payload=strips[1], sorted_payload=strips[3])
        )
    run_schedule(
        device, planner.plan_large(sort, traits_of(device)), [keys, payload], [sorted_keys, carried], filled=False
    )
    for guard in guards:
        guard.checked()
    assert not values or np.array_equal(bits(sorted_keys), bits(expected))
    assert not carry or np.array_equal(carried, expected_carried)


def check_topk(device, keys, k, descending=True, is_sorted=True, lengths=None, index_dtype="int64"):
    values, indices = (Guarded((*keys.shape[:-1], k), dtype) for dtype in (keys.dtype, index_dtype))
    inputs = [keys, np.zeros(1) if lengths is None else lengths]
    problem = TopK(
        rows_of(keys), strip(keys, 0), k, strip(values.array, 2), strip(indices.array, 3), descending, is_sorted
    )
    if lengths is not None:
        problem = problem._replace(lengths=strip(lengths[..., None], 1))
    run_schedule(device, planner.plan_long_topk(problem, traits_of(device)), inputs, [values.array, indices.array])
    values, indices = values.checked(), indices.checked()
    least, greatest = (
        (-np.inf, np.inf) if keys.dtype.kind not in "iu" else (np.iinfo(keys.dtype).min, np.iinfo(keys.dtype).max)
    )
    for row in np.ndindex(keys.shape[:-1]):
        order = stable_order(keys[row][: None if lengths is None else max(lengths[row], 0)], descending)[:k]
        found = indices[row][: len(order)]
        assert np.array_equal(found, order) if is_sorted else np.array_equal(np.sort(found), np.sort(order))
        assert np.array_equal(bits(values[row][: len(order)]), bits(keys[row][found]))
        assert (indices[row][len(order) :] == -1).all()
        assert (values[row][len(order) :] == (least if descending else greatest)).all()


def run_long_segments(device, keys, offsets, longer_than):
    """The values and indices, which are -1 wherever the plan wrote nothing."""
    values, indices = Guarded(keys.shape, keys.dtype), Guarded(keys.shape, "int64")
    values.array[:] = indices.array[:] = -1
    sort = Sort(rows_of(keys), strip(keys, 0), False, strip(values.array, 2), strip(indices.array, 3))
    sort = sort._replace(segments=Segments(strip(offsets, 1), len(offsets) - 1))
    schedule = planner.plan_long_segments(sort, longer_than, traits_of(device))
    run_schedule(device, schedule, [keys, offsets], [values.array, indices.array], filled=False)
    return values.checked(), indices.checked()
