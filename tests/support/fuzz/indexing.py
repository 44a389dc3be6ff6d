"""Random gathers, scatters and calls over lists, and what NumPy makes of them. Each function takes a Trial."""

from math import prod

import numpy as np

import lanewise as lw
from support.fuzz.maps import MOVABLE, assert_converted, broadcasting, values_of
from support.layouts import NUMPY_TYPES, PACKED
from support.sorting import assert_same_bits, placed_in_groups

INDEX_TYPES = ("s64", "s64", "s32", "s32", "s16", "s8", "u8", "u16", "u32", "u64")
MOVED = tuple(dtype for dtype in MOVABLE if dtype not in PACKED)
COMPUTED = ("f32", "f32", "bf16", "f16", "f64", "s32", "s16", "u8")


class Indexed:
    """An array's shape, some axes of it, and indices into those. `flat` is its shape with them as one."""

    def __init__(self, trial, *, is_distinct=False):
        self.shape = tuple(extent or 1 for extent in trial.shape(1)[:6])
        self.first = first = int(trial.random.integers(len(self.shape))) if trial.chance(0.5) else 0
        stop = min(first + trial.pick((1, 1, 1, 2, 3)), len(self.shape))
        extent = prod(self.shape[first:stop])
        self.flat, self.masked = (*self.shape[:first], extent, *self.shape[stop:]), trial.chance(0.4)
        self.options = {"axis": first if stop == first + 1 else tuple(range(first, stop)), "masked": self.masked}

        native = NUMPY_TYPES[trial.pick(INDEX_TYPES)]
        limits, margin = np.iinfo(native), extent // 4 + 1 if self.masked else 0
        named = np.arange(max(-margin, limits.min), min(extent + margin, limits.max + 1))
        most = len(named) if is_distinct else max(trial.most * extent // prod(self.shape), 1)
        own = trial.shape(most=most)[:3]
        own = own if prod(own) <= most else (most,)
        pool = named if is_distinct or trial.chance(0.7) else trial.random.choice(named, 3)
        self.positions = np.asarray(trial.random.choice(pool, own, replace=not is_distinct))
        self.exists = (self.positions >= 0) & (self.positions < extent)
        is_from_end = (trial.random.random(own) < 0.2) & (self.positions - extent >= limits.min) & (not self.masked)
        self.indices = trial.input(np.asarray(self.positions - extent * is_from_end, native), blocked=False)
        self.taken = (*self.shape[:first], *own, *self.shape[stop:])

    def read(self, values, fill=0):
        found = np.array(np.take(values.reshape(self.flat), self.positions * self.exists, self.first))
        found[(*[slice(None)] * self.first, ~self.exists)] = fill
        return found

    def written(self, held, values, write=np.ndarray.__setitem__):
        result, leading = np.array(held).reshape(self.flat), [slice(None)] * self.first
        write(
            result,
            (*leading, self.positions[self.exists]),
            np.broadcast_to(values, self.taken)[(*leading, self.exists)],
        )
        return result.reshape(self.shape)


def whole_numbers(trial, shape, dtype):
    """So small that their products and sums are exact in any order."""
    return np.asarray(trial.random.integers(0 if dtype == "u8" else -7, 8, shape)).astype(NUMPY_TYPES[dtype])


def take(trial):
    where, dtype = Indexed(trial), trial.pick(MOVED)
    values, fill = (
        values_of(trial, where.shape, dtype, is_wild=True),
        int(where.masked and (dtype == "e8m0" or trial.chance(0.5))),
    )
    out = {"out": trial.output(where.taken, dtype)} if trial.chance(0.7) else {}
    result = trial.call(lw.take, trial.input(values, blocked=False), where.indices, fill=fill, **where.options, **out)
    assert_same_bits(result, where.read(values, fill))


def take_along_axis(trial):
    shape, dtype = tuple(extent or 1 for extent in trial.shape(1)), trial.pick(MOVED)
    axis = int(trial.random.integers(len(shape)))
    extent, native = trial.between(1, 2 * shape[axis]), NUMPY_TYPES[trial.pick(INDEX_TYPES)]
    own, theirs = ([1 if trial.chance(0.15) else each for each in shape] for _ in range(2))
    own[axis], limits = extent, np.iinfo(native)
    indices = trial.random.integers(
        max(-extent * trial.chance(0.3), limits.min), min(extent, limits.max), theirs, native
    )
    values = values_of(trial, tuple(own), dtype, is_wild=True)
    expected = np.take_along_axis(values, indices.astype(np.int64), axis)
    x, out = trial.input(values, blocked=False), trial.output(expected.shape, dtype)
    assert_same_bits(trial.call(lw.take_along_axis, x, trial.input(indices, blocked=False), axis, out=out), expected)


def put(trial):
    where, dtype = Indexed(trial, is_distinct=True), trial.pick(MOVED)
    shape = broadcasting(trial, where.taken) if trial.chance(0.3) else where.taken
    held, values = (values_of(trial, each, dtype, is_wild=True) for each in (where.shape, shape))
    target = trial.input(held, blocked=False, may_change=True)
    result = trial.call(lw.put, target, where.indices, trial.input(values), **where.options)
    assert_same_bits(result, where.written(held, values))


def combining_put(trial):
    where, dtype, reduce = Indexed(trial), trial.pick(COMPUTED), trial.pick(("sum", "sum", "max", "min"))
    shape = broadcasting(trial, where.taken) if trial.chance(0.3) else where.taken
    held, values = whole_numbers(trial, where.shape, dtype), whole_numbers(trial, shape, trial.pick((dtype, "f32")))
    target = trial.input(held, blocked=False, may_change=True)
    result = trial.call(lw.put, target, where.indices, trial.input(values), reduce=reduce, **where.options)
    combine = {"sum": np.add, "max": np.maximum, "min": np.minimum}[reduce]
    assert_converted(result, where.written(held.astype(float), values.astype(float), combine.at), dtype)


def indexed_operand(trial):
    """Of a fused function, which may sum along an axis."""
    where, (dtype, other_type, target) = Indexed(trial), [trial.pick(COMPUTED) for _ in range(3)]
    values, other = (
        whole_numbers(trial, where.shape, dtype),
        whole_numbers(trial, broadcasting(trial, where.taken), other_type),
    )
    expected = where.read(values).astype(float) * other.astype(float)
    axis = int(trial.random.integers(expected.ndim)) if expected.ndim and trial.chance(0.5) else None
    expected = np.asarray(expected if axis is None else expected.sum(axis, keepdims=True))
    function = lw.fuse(lambda x, y: x * y if axis is None else lw.math.sum(x * y, axis))
    trial.log.append(f"summed along {axis}")
    x = lw.at(trial.input(values, blocked=False), where.indices, **where.options)
    result = trial.call(function, x, trial.input(other), out=trial.output(expected.shape, target))
    assert_converted(result, expected, target)


def indexed_result(trial):
    where, (dtype, target_type) = Indexed(trial, is_distinct=True), [trial.pick(COMPUTED) for _ in range(2)]
    held = whole_numbers(trial, where.shape, target_type)
    a, b = (whole_numbers(trial, broadcasting(trial, where.taken), dtype) for _ in range(2))
    target = trial.input(held, blocked=False, may_change=True)
    trial.call(lw.binary, "mul", trial.input(a), trial.input(b), out=lw.at(target, where.indices, **where.options))
    assert_converted(
        trial.read(target), where.written(held.astype(float), a.astype(float) * b.astype(float)), target_type
    )


def foreach(trial):
    count, has_sum = trial.between(1, 12), trial.chance(0.4)
    shapes = [trial.shape(most=max(trial.most // count, 1)) for _ in range(count)]
    usual = trial.pick(COMPUTED)
    dtypes = [trial.pick(COMPUTED) if trial.chance(0.1) else usual for _ in shapes]
    xs, ys = ([whole_numbers(trial, *each) for each in zip(shapes, dtypes)] for _ in range(2))
    factor = [int(trial.random.integers(4)) for _ in shapes] if trial.chance(0.3) else 3
    function = lw.fuse(lambda x, y, a: (x * a + y, lw.math.sum(x * y, None)) if has_sum else (x * a + y,))
    is_in_place = trial.chance(0.4)
    given = [trial.input(x, blocked=False, may_change=is_in_place) for x in xs]
    outs = given if is_in_place else [trial.output(*each) for each in zip(shapes, dtypes)]
    sums = [trial.output((1,) * len(shape), "f64", blocked=False) for shape in shapes] if has_sum else []
    trial.call(function.foreach, given, list(map(trial.input, ys)), factor, out=(outs, sums)[: 1 + has_sum])
    for place, (x, y, a) in enumerate(zip(xs, ys, np.broadcast_to(factor, count))):
        x, y = x.astype(float), y.astype(float)
        assert_converted(trial.read(outs[place]), np.asarray(x * a + y), dtypes[place])
        if has_sum:
            assert trial.read(sums[place]).item() == (x * y).sum()


def place_in_groups(trial):
    groups, align, native = trial.between(1, 1500), trial.pick((1, 1, 2, 7, 64)), NUMPY_TYPES[trial.pick(INDEX_TYPES)]
    named = trial.random.integers(-2, groups + 2, trial.between(1, 4 * groups))
    keys = trial.random.choice(named, trial.shape(1)).astype(native)
    found = trial.call(lw.place_in_groups, trial.input(keys), groups, align=align)
    for ours, right in zip(found, placed_in_groups(keys, groups, align), strict=True):
        assert_same_bits(ours, right)


def route(trial):
    """Sigmoids of 0 and of large logits are exact, and the bias is in eighths, so many keys tie, and exactly."""
    groups, size, tokens = trial.between(1, 16), trial.between(2, 40), trial.between(0, trial.most // 256)
    top_groups, dtype = trial.between(1, groups), NUMPY_TYPES[trial.pick(("f32", "bf16", "f16", "f64"))]
    k, scores = trial.between(1, min(top_groups * size, 20)), trial.random.choice([0.5, 1], (tokens, groups * size))
    bias = trial.random.integers(-8, 8, groups * size) / 8 if trial.chance(0.6) else None
    keys = (scores if bias is None else scores + bias).reshape(tokens, groups, size)
    of_groups = np.sort(keys)[..., -1 if bias is None else -2 :].sum(-1)
    is_kept = np.argsort(np.argsort(-of_groups, kind="stable")) < top_groups
    expected = np.argsort(-np.where(is_kept[..., None], keys, -np.inf).reshape(scores.shape), kind="stable")[:, :k]
    logits, bias = (
        None if x is None else trial.input(x.astype(dtype), blocked=False) for x in (scores * 100 - 50, bias)
    )
    options = {"scoring": "sigmoid", "bias": bias, "groups": groups, "top_groups": top_groups}
    weights, experts = trial.call(lw.nn.route, logits, k, **options)
    assert_same_bits(experts, expected.astype(np.int32))
    chosen = np.take_along_axis(scores, expected, 1)
    assert_converted(weights, chosen / chosen.sum(1, keepdims=True), "f32", 1e-6)


OPERATIONS = [
    route,
    place_in_groups,
    take,
    take_along_axis,
    put,
    combining_put,
    indexed_operand,
    indexed_result,
    foreach,
]
SLOW_TO_COMPILE = (route, place_in_groups, combining_put, foreach)
