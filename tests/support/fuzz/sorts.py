"""Random calls of the sort family, and what NumPy makes of them. Each function takes a Trial."""

import numpy as np

import lanewise as lw
from support import sampling
from support.fuzz.trial import name_of
from support.layouts import NUMPY_TYPES
from support.sorting import (
    DISTRIBUTIONS,
    INTEGERS,
    KEY_TYPES,
    assert_same_bits,
    assert_sorted,
    expected_topk,
    make_keys,
    segmented_order,
    stable_order,
)

VALUE_TYPES = ("uint8", "float16", "int32", "float32", "int64")


def _keys(trial, shape, dtypes=(*KEY_TYPES, "float32", "float32", "int32")):
    distribution = trial.pick((*DISTRIBUTIONS, "random", "random"))
    trial.log.append(f"{distribution} keys")
    return make_keys(shape, trial.pick(dtypes), distribution, trial.random.integers(1 << 32))


def _axis(trial, shape):
    return int(np.argmax(shape)) if trial.chance(0.6) else int(trial.random.integers(-len(shape), len(shape)))


def _outs(trial, *expected):
    outs = tuple(trial.output(each.shape, name_of(each.dtype), blocked=False) for each in expected)
    return None if trial.chance(0.3) else outs if len(outs) > 1 else outs[0]


def _check_a_sort(trial, keys, order, axis, **keywords):
    """One of the four functions that `order` decides."""
    function = trial.pick((lw.sort, lw.sort, lw.argsort, lw.sort_with_indices, lw.sort_pairs))
    is_in_place = function in (lw.sort, lw.sort_pairs) and trial.chance(0.3)
    arrays = [keys, _keys(trial, keys.shape, VALUE_TYPES)] if function is lw.sort_pairs else [keys]
    given = [trial.input(array, blocked=False, may_change=is_in_place) for array in arrays]
    expected = [] if function is lw.argsort else [np.take_along_axis(array, order, axis) for array in arrays]
    if function in (lw.argsort, lw.sort_with_indices):
        keywords["index_dtype"] = trial.pick(("int64", "int32"))
        expected.append(order.astype(keywords["index_dtype"]))
    out = (tuple(given) if given[1:] else given[0]) if is_in_place else _outs(trial, *expected)
    results = trial.call(function, *given, axis, **keywords, out=out)
    if function is lw.sort:
        return assert_sorted(results, expected[0], axis)
    for result, wanted in zip(results if expected[1:] else [results], expected, strict=True):
        assert_same_bits(result, wanted)


def sort(trial):
    keys, descending = _keys(trial, trial.shape(1)), trial.chance(0.4)
    axis = _axis(trial, keys.shape)
    _check_a_sort(trial, keys, stable_order(keys, axis, descending), axis, descending=descending)


def segments(trial):
    keys, descending = _keys(trial, (trial.between(trial.most // 256, trial.most),)), trial.chance(0.4)
    lengths = trial.random.lognormal(trial.random.uniform(0, 6), trial.pick((0.1, 1.5, 3)), trial.between(1, 3000))
    offsets = np.cumsum([trial.pick((0, 0, 5)), *lengths.astype(int)]).clip(max=len(keys))
    offsets = offsets[: np.searchsorted(offsets, len(keys)) + trial.pick((1, 1, 3))]
    given = trial.input(offsets.astype(trial.pick((np.int32, np.int64))), blocked=False)
    _check_a_sort(trial, keys, segmented_order(keys, offsets, descending), 0, descending=descending, offsets=given)


def topk(trial):
    keys, largest = _keys(trial, trial.shape(1)), trial.chance(0.6)
    # The reference takes a row at a time.
    axis = int(np.argmax(keys.shape)) if keys.size > 1 << 13 else _axis(trial, keys.shape)
    length, lengths, keywords = keys.shape[axis], None, {}
    k = trial.pick((length, *(trial.between(0, length) for _ in range(5))))
    if trial.chance(0.3):
        lengths = trial.random.integers(0, length + 1, np.delete(keys.shape, axis), trial.pick((np.int32, np.int64)))
        keywords["lengths"] = trial.input(np.asarray(lengths), blocked=False)
    expected, is_sorted = expected_topk(keys, k, axis, largest, lengths), trial.chance(0.8)
    keywords |= {"largest": largest, "sorted": is_sorted, "out": _outs(trial, *expected)}
    results = trial.call(lw.topk, trial.input(keys, blocked=False), k, axis, **keywords)
    if not is_sorted:
        results, expected = (
            [np.take_along_axis(each, np.argsort(pair[1], axis), axis) for each in pair] for pair in (results, expected)
        )
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)


def group(trial):
    keys = _keys(trial, (trial.between(0, trial.most),), INTEGERS)
    shift, count = trial.between(0, 8 * keys.itemsize - 1), trial.pick((None, trial.between(1, 300)))
    if count and trial.chance(0.7):
        keys = trial.random.integers(-2, count + 2, keys.shape).astype(keys.dtype) << shift
    keywords = {"shift": shift, "num_groups": count, "indices": trial.chance(0.7)}
    values, indices, offsets = trial.call(lw.sort_and_group, trial.input(keys, blocked=False), **keywords)
    order = stable_order(keys)
    groups = (keys[order] >> shift).astype(np.longdouble)
    starts = np.searchsorted(groups, np.arange(count + 1) if count else [*np.unique(groups), np.inf])
    assert_same_bits(values, keys[order])
    assert_same_bits(offsets, starts)
    assert np.array_equal(indices, order) if keywords["indices"] else indices is None


def sample(trial):
    rows = trial.between(0, 12)
    logits = trial.random.standard_normal((rows, trial.between(1, trial.most // 8))) * trial.pick((0, 1, 3, 50))
    logits = np.round(logits) if trial.chance(0.3) else logits
    logits[trial.random.random(logits.shape) < trial.pick((0, 0, 0.5, 0.999))] = trial.pick((np.nan, -np.inf))
    logits = logits.astype(NUMPY_TYPES[trial.pick(("f32", "f32", "bf16", "f16", "f64"))])
    seeds = trial.random.integers(-(2**63), 2**63, rows).astype(trial.pick((np.int64, np.int32)))
    drawn = {
        "temperature": trial.random.choice(np.float32([0, 0.3, 1, 4]), rows + 1),
        "top_k": np.array([trial.between(0, logits.shape[1] + 1) for _ in range(rows + 1)]),
        "top_p": trial.random.uniform(0, 1.2, rows + 1).clip(max=1).astype(np.float32),
        "min_p": trial.random.uniform(-0.5, 1, rows + 1).clip(min=0).astype(np.float32) ** 4,
    }
    options = {
        name: each[1:] if trial.chance(0.5) else each[0].item() for name, each in drawn.items() if trial.chance(0.6)
    }
    given = {name: trial.input(each, blocked=False) if np.ndim(each) else each for name, each in options.items()}
    expected = np.array(sampling.tokens(logits, seeds, **options), np.int64)
    arrays = trial.input(logits), trial.input(seeds, blocked=False)
    assert_same_bits(trial.call(lw.nn.sample, *arrays, **given, out=_outs(trial, expected)), expected)


OPERATIONS = [sort, segments, topk, group, sample]
