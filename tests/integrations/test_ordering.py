"""Order statistics with torch's gradients and compiler, JAX's jit, and each library's arrays."""

import numpy as np
import pytest
from support.libraries import NAMES, open_library

import lanewise as lw

torch = pytest.importorskip("torch")
X = np.random.default_rng(0).standard_normal((4, 6)).astype(np.float32)


def everything(x):
    top, (_, (a, b)) = lw.topk(x, 2, None), lw.sort_pairs(x, (x * 2, x * 3))
    places = lw.searchsorted(lw.sort(x, None), x), lw.searchsorted(lw.sort(x[0]), 0.5), lw.lexsort((x[0], x[1]))
    return lw.median(x, 1), lw.nanquantile(x, [0.2, 0.5], 0), top.values, a, b, top.indices, *places


@pytest.mark.parametrize("name", [pytest.param("pyopencl", marks=pytest.mark.large), *NAMES[:3], *NAMES[4:]])
def test_each_librarys_arrays_are_taken(name):
    library = open_library(name)
    x, flat = library.put(X), library.put(X.ravel())
    found = [lw.median(x, 1), lw.quantile(x, library.put(np.float32([0.25]))), lw.searchsorted(lw.sort(flat), x)]
    found += [
        lw.compress(library.put(np.int8([1, 0, 1])), x),
        *lw.unique(flat, return_counts=True),
        lw.lexsort([flat, flat]),
    ]
    expected = [np.median(X, 1), np.quantile(X, [0.25]), np.searchsorted(np.sort(X, None), X), X[[0, 2]]]
    for result, wanted in zip(found, [*expected, *np.unique(X, return_counts=True), X.argsort(None)], strict=True):
        assert isinstance(result, library.kind)
        np.testing.assert_allclose(library.get(result), wanted, rtol=1e-6)


def test_q_out_of_range_is_an_error_on_the_host_and_nan_on_a_device(monkeypatch):
    x, q = torch.from_numpy(X), torch.tensor([0.5, 1.5, -1, np.nan])
    with pytest.raises(lw.ArgumentError, match="from 0 to 1"):
        lw.quantile(x, q)
    monkeypatch.setattr("lanewise.runtime.prepared.value_checks", lambda problem: [])
    with lw.use("interpreter"):
        assert lw.quantile(x[:3], q).isnan().tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, q: lw.quantile(x, q, (2, 0), method="hazen", keepdims=True),
        lambda x, q: lw.nanmedian(x.where(x.detach() < 1, np.nan)),
        lambda x, q: lw.compress(torch.tensor([1, 0, 1]), x, 1),
        lambda x, q: lw.unique(x, return_counts=True)[0],
        lambda x, q: lw.topk(x, 3, None).values,
        lambda x, q: lw.sort_pairs(x, (x * 2, x * x), None)[1],
    ],
)
def test_gradients_are_those_of_small_changes(function):
    x = torch.from_numpy(X).double().reshape(2, 3, 4).requires_grad_()
    q = torch.tensor([0.3, 0.8], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, (x, q), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (x, q), fast_mode=True)


def test_torchs_transforms_reach_what_is_kept():
    x, kept = torch.arange(100.0), torch.arange(100) >= 33
    assert torch.equal(torch.func.grad(lambda x: lw.compress(kept, x).square().sum())(x), 2 * x * kept)
    with pytest.raises(lw.ArgumentError, match="cannot be traced or batched"):
        torch.vmap(lw.unique)(x.reshape(4, 25))


@pytest.mark.slow
def test_an_exported_program_that_returns_named_results_can_be_saved(tmp_path):
    class Best(torch.nn.Module):
        def forward(self, x):
            return lw.topk(x, 1)

    x = torch.from_numpy(X)
    torch.export.save(torch.export.export(Best(), (x,)), tmp_path / "best.pt2")
    assert torch.equal(torch.export.load(tmp_path / "best.pt2").module()(x).indices, x.topk(1).indices)


@pytest.mark.slow
def test_torch_compiles_all_whose_size_is_known():
    x = torch.tensor(X, requires_grad=True)
    found, expected = torch.compile(everything, backend="aot_eager", fullgraph=True, dynamic=True)(x), everything(x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*[torch.autograd.grad(sum(map(torch.sum, each[:5])), x) for each in (found, expected)])


@pytest.mark.slow
def test_torch_breaks_its_graph_where_the_host_must_wait():
    x = torch.tensor([3, 1, 3])
    assert torch.compile(lambda x: lw.compress(x > 1, x) + lw.unique(x), backend="eager")(x).tolist() == [4, 6]
    with pytest.raises(Exception, match="cannot be traced"):
        torch.compile(lambda x: lw.unique(x), backend="eager", fullgraph=True)(x)
    with torch._subclasses.FakeTensorMode(), pytest.raises(lw.ArgumentError, match="cannot be traced"):
        lw.unique(torch.ones(3))


def test_jax_traces_all_whose_size_is_known():
    jax = pytest.importorskip("jax")
    for found, expected in zip(jax.jit(everything)(X), everything(X), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)
    np.testing.assert_array_equal(jax.jit(lambda x: lw.compress(X[:, 0] > 0, x))(X), X[X[:, 0] > 0])
    for function in (lw.unique, lambda x: lw.compress(x[:, 0] > 0, x)):
        with pytest.raises(lw.ArgumentError, match="cannot be traced"):
            jax.jit(function)(X)
