"""The limits of docs/limits.md: a call at each works, and one beyond it is refused. Sizes alone are no limit."""

from functools import reduce

import numpy as np
import pytest

import lanewise as lw

X = np.arange(6, dtype=np.float32).reshape(2, 3)
ONE = np.ones(1, np.float32)
total = lw.fuse(lambda *terms: reduce(lambda a, b: a + b, terms))


def negated(times):
    return lw.fuse(lambda x: reduce(lambda value, _: -value, range(times), x))


def sines(times, sine=lw.math.sin):
    return lambda x: reduce(lambda value, _: sine(value), range(times), x)


def product(count):
    return lw.fuse(lambda x: reduce(lambda a, b: a * b, [x] * count))(np.ones(1, np.uint32))


def in_blocks(tag):
    return lw.reorder(lw.reorder(X, tag))


AT_THE_LIMIT = {
    "rank": lambda: (lw.permute(X.reshape(2, *[1] * 10, 3), range(11, -1, -1)).reshape(3, 2) == X.T).all(),
    "blocks": lambda: (in_blocks("AB" + "2a2b" * 6) == X).all(),
    "elements of the blocks": lambda: (in_blocks("AB4096a4096b") == X).all(),
    "pieces": lambda: (lw.concat(lw.split(np.arange(65536, dtype="i4"), [1] * 65536)) == np.arange(65536)).all(),
    "operands": lambda: (total(*[X + at for at in range(255)]) == 255 * (X + 127)).all(),
    "operations": lambda: (negated(1999)(X) == -X).all(),
    "instructions": lambda: np.allclose(lw.fuse(sines(40))(X), sines(40, np.sin)(X), atol=1e-5),
    "exact bits": lambda: product(15) == 1,
    "formats": lambda: all((q.data[:, 2] == 127).all() for q in lw.quantize(X, ["int8_row"] * 16)),
}
BEYOND = {
    "rank": lambda: lw.reorder(np.zeros((1,) * 13)),
    "rank of a result": lambda: lw.stack([np.zeros((1,) * 12)]),
    "axes": lambda: lw.permute(X, range(1 << 20)),
    "elements": lambda: lw.reorder(np.broadcast_to(np.uint8(1), (1 << 24, (1 << 24) + 1))),
    "elements of a call": lambda: lw.sum(np.broadcast_to(np.uint8(1), (1 << 20, (1 << 20) + 1))),
    "elements of a tensor": lambda: lw.empty((1 << 49,), "a", "u8"),
    "blocks": lambda: lw.Layout("AB" + "2a2b" * 6 + "2a"),
    "letters": lambda: lw.Layout("a" * 10**6),
    "elements of the blocks": lambda: lw.Layout("AB4096a4097b"),
    "inputs": lambda: lw.concat([ONE] * 65537),
    "pieces": lambda: lw.split(np.ones(65537), [1] * 65537),
    "operands": lambda: total(*[X] * 256),
    "quantised operands": lambda: total(*[X] * 256, quantize="fp8_row"),
    "post-ops": lambda: lw.binary("add", X, X, post=[lw.post.binary("add", 1)] * 254),
    "operations": lambda: negated(2000)(X),
    "exact bits": lambda: product(17),
    "bits of a dividend": lambda: lw.fuse(lambda x: x * x // 3)(np.ones(1, np.int64)),
    "bits left of a shift": lambda: lw.fuse(lambda x: x * x >> x)(np.ones(1, np.int64)),
    "instructions": lambda: lw.fuse(sines(1990))(X),
    "instructions of a row": lambda: lw.fuse(sines(50))(X, quantize="fp8_row"),
    "integer instructions": lambda: lw.fuse(lambda n: sines(12, lambda power: power**n)(n))(np.ones(3, np.int64)),
    "integer divisions": lambda: lw.fuse(lambda n: sines(130, lambda rest: n % rest)(n))(np.ones(3, np.int8)),
    "formats": lambda: lw.quantize(X, ["int8_row"] * 17),
    "positions of foreach": lambda: total.foreach([ONE] * 65537),
    "tokens": lambda: lw.nn.sample(np.broadcast_to(ONE, (1, (1 << 30) + 1)), np.zeros(1, np.int64)),
    "groups": lambda: lw.place_in_groups([0], 65537),
    "places": lambda: lw.place_in_groups(np.broadcast_to(np.int8(0), (1 << 30) + 1), 2),
    "experts of dispatch": lambda: lw.nn.dispatch(X, np.zeros((2, 1), np.int32), 65537),
    "experts of route": lambda: lw.nn.route(np.ones((1, 4097), np.float32), 1),
    "quantiles": lambda: lw.quantile(X, np.zeros((1 << 18) + 1)),
    "keys": lambda: lw.lexsort([ONE] * 256),
    "arrays of values": lambda: lw.sort_pairs(ONE, [ONE] * 255),
    "shapes": lambda: lw.warmup(lw.reorder, X, vary={0: range(513), 1: range(512)}),
    "extents": lambda: lw.warmup(lw.reorder, X, vary={0: range(1 << 20)}),
}


@pytest.mark.parametrize("name", BEYOND)
def test_a_call_beyond_a_limit_is_refused(name):
    with pytest.raises((lw.LimitError, lw.LayoutError)):
        BEYOND[name]()


@pytest.mark.large
@pytest.mark.parametrize("name", AT_THE_LIMIT)
def test_a_call_at_a_limit_works(name, device):
    assert AT_THE_LIMIT[name]()


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("opencl", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)
@pytest.mark.parametrize("shape", [(70000, 33, 33), (3, 1 << 22), (1 << 22, 3)])
def test_a_transposition_may_have_more_tiles_than_a_grids_second_axis(device, shape):
    x = np.resize(np.arange(251, dtype=np.uint8), shape)
    expected = x.swapaxes(-1, -2)
    out = np.full(expected.shape, 255, np.uint8)
    assert np.array_equal(lw.reorder(expected, out=out), expected)


@pytest.mark.large
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_one_input_of_a_concat_may_pass_2_31_elements(device):
    count = (1 << 31) + 1
    assert not lw.concat([np.zeros(count, np.int8)], out=np.ones(count, np.int8)).any()
