"""Reductions and scans among threads, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from support.schedules import Guarded, run_kernel

from lanewise import ir
from lanewise.blocks.collectives import MAXIMUM, MINIMUM, SUM, DoubleBuffers, block_reduce, block_scan, warp_reduce
from lanewise.core.dtypes import F32, named
from lanewise.targets.interpreter import Interpreter
from lanewise.targets.opencl.traits import PORTABLE

FOUR_LANES = Interpreter("four", replace(PORTABLE, name="four", warp_size=4, has_shuffles=True))
DEVICES = ["interpreter", "interpreter:portable", FOUR_LANES, pytest.param("cuda", marks=pytest.mark.gpu)]
RUNS = [(1, 32), (8, 64), (32, 32), (24, 96), (64, 128), (96, 192), (160, 160), (256, 256), (128, 192)]


def each_thread(device, values, collective, results=1):
    """What `collective` gives for each thread's row of `values`."""
    (threads, width), dtype = values.shape, named(values.dtype.name)
    outputs = [Guarded(values.shape, values.dtype) for _ in range(results)]

    def body(source, *targets):
        own = ir.thread_index() * width
        for target, result in zip(targets, collective(ir.load(source, own, dtype, width)), strict=True):
            ir.store(target, own, result)

    run_kernel(device, body, [values], [output.array for output in outputs], threads=threads)
    return [output.checked() for output in outputs]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("run, threads", RUNS)
@pytest.mark.parametrize(
    "operator, ufunc, dtype, identity",
    [(SUM, np.add, "int64", 0), (MINIMUM, np.minimum, "int32", 2**31 - 1), (MAXIMUM, np.maximum, "float32", -np.inf)],
)
def test_every_whole_run_is_reduced_and_scanned(device, run, threads, operator, ufunc, dtype, identity):
    values = np.random.default_rng(run).integers(-1000, 1000, (threads, 2)).astype(dtype)
    results = each_thread(device, values, lambda x: [block_reduce(x, operator, run), *block_scan(x, operator, run)], 3)
    runs, reduced, before, total = (each[: threads // run * run].reshape(-1, run, 2) for each in (values, *results))
    inclusive = ufunc.accumulate(runs, axis=1)
    assert (reduced == inclusive[:, -1:]).all() and (total == reduced).all()
    assert (before[:, 0] == identity).all() and (before[:, 1:] == inclusive[:, :-1]).all()


@pytest.mark.parametrize("device", ["interpreter", DEVICES[-1]])
def test_floats_are_added_in_pairs_of_neighbours(device):
    values = expected = np.random.default_rng(0).standard_normal((256, 1), np.float32)
    while len(expected) > 1:
        expected = expected[::2] + expected[1::2]
    for total in each_thread(device, values, lambda x: [block_reduce(x, SUM, 256), block_scan(x, SUM, 256).total], 2):
        assert (total == expected).all()


def test_lanes_that_lie_apart_are_reduced():
    values = np.arange(32, dtype=np.int32)[:, None] ** 2
    (totals,) = each_thread("interpreter", values, lambda x: [warp_reduce(x, SUM, 4, stride=2)])
    assert (totals.reshape(4, 4, 2) == values.reshape(4, 4, 2).sum(1, keepdims=True)).all()


def test_double_buffers_let_reductions_follow_each_other():
    def repeatedly(value):
        buffers = DoubleBuffers()
        for _ in range(5):
            value = block_reduce(value, SUM, 64, buffers)
        assert len({id(buffers(2 * F32.bytes)) for _ in range(5)}) == 2
        return [value]

    assert (each_thread("interpreter", np.ones((64, 1), np.float32), repeatedly)[0] == 64**5).all()
