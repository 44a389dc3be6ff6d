"""Reductions, scans and draws where a server needs them: with few kernels, warmed up, compiled and captured."""

import numpy as np
import pytest
from support import philox

import lanewise as lw

m = lw.math


@lw.fuse
def softmax(x):
    powers = m.exp(x - m.max(x))
    return powers / m.sum(powers)


@lw.fuse
def dropout(x, seed):
    return m.where(m.uniform(seed) < 0.25, m.index(-1), m.cast(x, "f32"))


def in_numpy(name, x, *arguments):
    if name == "softmax":
        return np.exp(x) / np.exp(x.astype("f8")).sum(-1, keepdims=True)
    if name == "dropout":
        return np.where(philox.uniform(*arguments, philox.positions(*x.shape)) < 0.25, np.arange(x.shape[-1]), x)
    return getattr(np, name)(x, *arguments)


CALLS = [
    *[(name, getattr(lw, name), (axis,)) for name in ("sum", "argmax", "cumsum") for axis in (0, 1)],
    ("max", lw.max, (None,)),
    ("softmax", softmax, ()),
    ("dropout", dropout, (7,)),
]
each_call = pytest.mark.parametrize(
    ("name", "function", "arguments"), CALLS, ids=[f"{name}{arguments}" for name, _, arguments in CALLS]
)


def whole_numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-9, 9, shape).astype("f")


@each_call
@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "interpreter"], indirect=True)
def test_a_warmup_of_a_few_kernels_serves_every_row_count(device, name, function, arguments):
    x, counts = whole_numbers(1000, 4096), [*range(1, 10), *range(10, 1001, 45), 32, 33, 128, 129, 512]
    lw.warmup(function, x[:5], *arguments, vary={0: counts})
    with lw.forbid_compiles():
        plans = [lw.plan(function, x[:rows], *arguments) for rows in counts]
        assert np.allclose(function(x[:9], *arguments), in_numpy(name, x[:9], *arguments))
    assert len({launch.spec for plan in plans for launch in plan._planned.bound.schedule.launches}) <= 6


def all_calls(x, seed):
    return [function(x, *((seed,) if name == "dropout" else arguments)) for name, function, arguments in CALLS]


def assert_all_right(results, x, seed):
    for (name, _, arguments), result in zip(CALLS, results, strict=True):
        assert np.allclose(result.cpu(), in_numpy(name, x, *((seed,) if name == "dropout" else arguments))), name


@pytest.mark.slow
def test_one_traced_graph_serves_every_row_count():
    torch = pytest.importorskip("torch")
    compiled = torch.compile(all_calls, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (5, 40, 7):
        x = whole_numbers(rows, 50)
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            assert_all_right(compiled(torch.from_numpy(x), torch.tensor(rows)), x, rows)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(40, 50257), (140_001, 17)])
def test_a_replayed_graph_takes_new_values_and_a_new_seed(shape):
    torch = pytest.importorskip("torch")
    x, seed, graph = torch.zeros(shape, device="cuda"), torch.tensor(0, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = all_calls(x, seed)
    for turn in (1, 2):
        values = whole_numbers(*shape, seed=turn)
        x.copy_(torch.from_numpy(values)), seed.fill_(turn)
        graph.replay()
        assert_all_right(results, values, turn)
