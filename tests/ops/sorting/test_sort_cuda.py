"""Arrays that live on a GPU: nothing is read back, so calls can be captured and bad bounds show in the results."""

import numpy as np
import pytest
from support.sorting import make_keys

import lanewise as lw

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


CAPTURED = {
    "rows": lambda x, offsets: lw.sort_with_indices(x.view(501, 128)),
    "one array": lambda x, offsets: lw.sort_with_indices(x),
    "segments": lambda x, offsets: (lw.sort(x, offsets=offsets), lw.argsort(x, offsets=offsets)),
    "top-k of short rows": lambda x, offsets: lw.topk(x.view(501, 128), 8, lengths=offsets[1:] % 129),
    "top-k of a long row": lambda x, offsets: lw.topk(x, 50),
    "quantiles": lambda x, offsets: (lw.median(x.view(501, 128), 1), lw.quantile(x, [0.1, 0.5])),
    "searches": lambda x, offsets: (
        lw.searchsorted(offsets, x),
        lw.searchsorted(lw.sort(x), 5),
        lw.lexsort((x, x % 3)),
    ),
    "groups": lambda x, offsets: lw.sort_and_group(x, shift=26, num_groups=32),
}


@pytest.mark.parametrize("name", CAPTURED)
def test_a_captured_call_sorts_new_data(torch, name):
    first, second = (torch.from_numpy(make_keys(501 * 128, "int32", seed=seed)) for seed in (0, 1))
    offsets = torch.arange(502) * 128
    x, device_offsets, graph = first.cuda(), offsets.cuda(), torch.cuda.CUDAGraph()
    CAPTURED[name](x, device_offsets)
    with torch.cuda.graph(graph):
        results = CAPTURED[name](x, device_offsets)
    for data in (second, first):
        x.copy_(data)
        graph.replay()
        for found, expected in zip(results, CAPTURED[name](data, offsets), strict=True):
            assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize("seed", range(4))
def test_wild_offsets_touch_nothing_outside_the_outputs(torch, seed):
    count, rng = 200000, np.random.default_rng(seed)
    wild = np.concatenate([rng.integers(-count, 2 * count, 100), [-(2**63), 2**63 - 1, 2**32 + 5]])
    offsets = torch.from_numpy(np.sort(wild) if seed == 0 else rng.permutation(wild)).cuda()
    x = torch.randn(count, device="cuda")
    values, indices = torch.full((3, count), 7.0, device="cuda"), torch.full((3, count), 7, device="cuda")
    lw.sort_with_indices(x, offsets=offsets, out=(values[1], indices[1]))
    assert (values[::2] == 7).all() and (indices[::2] == 7).all()
    assert values[1].isnan().all() and (indices[1] == -(2**63)).all()


@pytest.mark.parametrize("length", [200, 50000])
def test_lengths_out_of_range_give_nan(torch, length):
    x, lengths = torch.randn(4, length), torch.tensor([-5, 2**40, length + 1, -(2**63)])
    values, indices = lw.topk(x.cuda(), 10, lengths=lengths.cuda())
    assert values.isnan().all() and (indices == -(2**63)).all()


def test_run_offsets_stay_on_the_device(torch):
    keys = torch.randint(0, 1000, (100000,), device="cuda")
    _, _, offsets = lw.sort_and_group(keys)
    assert torch.equal(offsets.diff(), torch.unique(keys, return_counts=True)[1])


@pytest.mark.parametrize("shape", [(1000, 32), (64, 8192)])
def test_rows_that_fit_a_group_take_no_scratch(torch, shape):
    x = torch.randn(shape, device="cuda")
    out = lw.sort_with_indices(x)
    torch.cuda.reset_peak_memory_stats()
    lw.sort_with_indices(x, out=out)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_a_large_sort_takes_one_copy_of_the_keys_as_scratch(torch):
    x = torch.randn(1 << 25, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    lw.sort(x, out=x)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 1.05 * x.nbytes + (16 << 20)
    assert (x.diff() >= 0).all()
