"""Random views for the map kernels' tests, and a plain statement of where their elements lie."""

from math import prod

import numpy as np

from lanewise.core.dtypes import U4, U8, U16, U32, U64
from lanewise.core.view import View
from lanewise.formula.functions import maximum
from lanewise.formula.tracing import trace
from lanewise.formula.typed import compute, move
from lanewise.kernels.concat.planner import plan_concat, plan_split
from lanewise.kernels.copy.planner import plan_map
from lanewise.problem.maps import Map
from support.schedules import Guarded, run_schedule

TYPES = (U4, U8, U8, U16, U16, U32, U32, U64)
EXTENTS = (1, 2, 3, 3, 4, 5, 7, 8, 16, 17, 19, 32, 33, 48, 64, 67, 100, 128, 257, 1000)


def pick(random, choices):
    return choices[random.integers(len(choices))]


def offsets(view, shape=None):
    """The offset of every element, padding included unless `shape` is given."""
    total = np.full((), view.offset, np.int64)
    for extent, digits, start in zip(view.padded if shape is None else shape, view.digits, view.starts):
        index, along = np.arange(start, start + extent), 0
        for size, stride in digits[:-1]:
            index, digit = np.divmod(index, size)
            along = along + digit * stride
        total = total[..., None] + along + index * digits[-1][1]
    return total


def random_shape(random, most):
    shape = [pick(random, EXTENTS) for _ in range(random.integers(1, 6))]
    while prod(shape) > most:
        shape[random.integers(len(shape))] = pick(random, EXTENTS[:8])
    return tuple(shape)


def random_view(random, shape, dtype, slot, *, is_output=False, order=None, blocks=None, is_dense=False):
    """Any order of axes, perhaps blocked; else perhaps with gaps, steps, reversed or broadcast axes."""
    rank = len(shape)
    if order is None:
        order = random.permutation(rank) if random.random() < 0.6 else range(rank)
    if blocks is None:
        count = pick(random, (0, 0, 0, 1, 1, 2, 3))
        blocks = [
            (random.integers(rank), pick(random, (2, 3, 4, 4, 8, 16) if count < 3 else (2, 4))) for _ in range(count)
        ]
    is_free = not (blocks or is_dense or (is_output and dtype.bits == 4)) and random.random() < 0.5
    digits, padded, step, offset = [[] for _ in shape], list(shape), 1, 0
    for axis, size in blocks:
        digits[axis].append((size, step))
        step *= size
    for axis in reversed(order):
        block = prod(size for size, _ in digits[axis])
        extent = -(-shape[axis] // block)
        padded[axis] = extent * block
        twist = pick(random, ("gap", "gap", "step", "reverse", "broadcast", "broadcast", *"....")) if is_free else ""
        step *= 2 if twist == "step" else 1
        if twist == "broadcast" and not is_output:
            digits[axis].append((extent, 0))
            continue
        digits[axis].append((extent, -step if twist == "reverse" else step))
        offset += (extent - 1) * step if twist == "reverse" else 0
        step *= extent + (pick(random, (1, 3, 16)) if twist == "gap" else 0)
    misalignment = int(random.integers(16)) // dtype.bytes * dtype.bytes if random.random() < 0.3 else 0
    return View(dtype, shape, tuple(map(tuple, digits)), tuple(padded), (0,) * rank, slot, misalignment, offset)


class Buffer:
    """Junk-filled memory for a view, and what it should hold in the end, an entry for each element."""

    def __init__(self, view, seed):
        self.view, self._guarded = view, Guarded(view.span()[1], np.uint8, view.misalignment)
        self.bytes = self._guarded.array
        self.bytes[:] = np.random.default_rng(seed).integers(0, 256, self.bytes.size)
        self.expected = self._elements().copy()

    def _elements(self):
        if self.view.dtype.bits == 4:
            return np.stack([self.bytes & 15, self.bytes >> 4], 1).ravel()
        return self.bytes.view(self.view.dtype.long_name)

    def read(self):
        return self.expected[offsets(self.view, self.view.shape)].astype(np.uint64)

    def expect(self, values):
        view = self.view
        self.expected[offsets(view)] = 0
        self.expected[offsets(view, view.shape)] = np.minimum(values, view.dtype.limits[1])
        if view.dtype.bits == 4:
            self.expected[prod(view.padded) :] = 0

    def check(self):
        self._guarded.checked()
        np.testing.assert_array_equal(self._elements(), self.expected)


def _run(device, schedule, inputs, outputs):
    run_schedule(device, schedule, [each.bytes for each in inputs], [each.bytes for each in outputs], filled=False)
    for each in (*inputs, *outputs):
        each.check()


def check_random_map(device, seed, most):
    """A copy, or a formula of up to three inputs with up to two outputs."""
    random = np.random.default_rng(seed)
    shape, count, results = random_shape(random, most), pick(random, (1, 1, 2, 3)), pick(random, (1, 1, 1, 2))
    common = pick(random, TYPES)
    types = [common if random.random() < 0.6 else pick(random, TYPES) for _ in range(count + results)]
    views = [random_view(random, shape, dtype, slot, is_output=slot >= count) for slot, dtype in enumerate(types)]
    inputs, outputs = ([Buffer(view, view.slot) for view in part] for part in (views[:count], views[count:]))

    def formula(larger, *values):
        return [larger(values[0], larger(values[-1], values[count // 2])) if count > 1 else values[0], values[-1]][
            :results
        ]

    computation = compute(
        trace(lambda *values: formula(maximum, *values), count), tuple(types[:count]), tuple(types[count:])
    )
    for output, values in zip(outputs, formula(np.maximum, *(each.read() for each in inputs))):
        output.expect(values)
    schedule = plan_map(Map(computation, tuple(views[:count]), tuple(views[count:])), device.traits)
    _run(device, schedule, inputs, outputs)
    return schedule


def check_random_concat(device, seed, most):
    """Or, one time in three, a split."""
    random = np.random.default_rng(seed)
    count, is_split = pick(random, (2, 2, 3, 4, 11)), random.random() < 0.33
    shape = random_shape(random, most // count)
    axis, scale = int(random.integers(len(shape))), pick(random, (1, 1, 2, 8))
    extents = [int(random.integers(shape[axis] // scale + 2)) * scale for _ in range(count)]
    extents[0] += scale
    whole_type = pick(random, TYPES)
    piece_type = whole_type if random.random() < 0.7 else pick(random, TYPES)
    alike = {"order": random.permutation(len(shape)), "blocks": pick(random, ([], [], [(axis, 16)], [(0, 4)]))}

    def view(extent, dtype, slot, is_output):
        layout = alike if seed % 5 or random.random() < 0.5 else {}
        sized = (*shape[:axis], extent, *shape[axis + 1 :])
        return random_view(random, sized, dtype, slot, is_output=is_output, is_dense=seed % 2, **layout)

    whole = view(sum(extents), whole_type, 0 if is_split else count, not is_split)
    own = [view(extent, piece_type, slot + is_split, is_split) for slot, extent in enumerate(extents)]
    plan = plan_split if is_split else plan_concat
    return check_join(device, whole, own, axis, is_split, lambda pieces: plan(pieces, whole, axis, device.traits))


def check_join(device, whole_view, own_views, axis, is_split, plan):
    """`plan` makes the schedule from the pieces' problems."""
    whole, own = Buffer(whole_view, 99), [Buffer(view, seed) for seed, view in enumerate(own_views)]
    ends = np.cumsum([view.shape[axis] for view in own_views]).tolist()
    pairs = [(view, whole_view.slice(axis, end - view.shape[axis], end)) for view, end in zip(own_views, ends)]
    if is_split:
        pairs = [pair[::-1] for pair in pairs]
        for each, values in zip(own, np.split(whole.read(), ends[:-1], axis)):
            each.expect(values)
    else:
        whole.expect(np.concatenate([each.read() for each in own], axis))
    schedule = plan([Map(move(source.dtype, target.dtype), (source,), (target,)) for source, target in pairs])
    _run(device, schedule, *(([whole], own) if is_split else (own, [whole])))
    return schedule
