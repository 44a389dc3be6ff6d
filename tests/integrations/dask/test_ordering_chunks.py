"""Order statistics of Dask arrays are those of the whole array, which no task ever holds."""

import numpy as np
import pytest
from support.ordering import METHODS, assert_equal, expected_median, expected_quantile, expected_unique, make_samples
from support.sorting import assert_same_bits, make_keys, stable_order

import lanewise as lw

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
X = make_samples((40, 50), "float32", "clustered", nans=0.01)
LAZY = da.from_array(X, (15, 20))


def elements_in(value):
    return sum(map(elements_in, value)) if isinstance(value, list | tuple) else getattr(value, "size", 0)


def computed(*arrays, most=X.size // 2):
    sizes = []
    noting = dask.callbacks.Callback(posttask=lambda key, result, *_: sizes.append(elements_in(result)))
    with noting, dask.config.set(scheduler="synchronous"):
        dask.compute(*[chunk for array in arrays for chunk in array.to_delayed(optimize_graph=False).ravel()])
    assert max(sizes) < most
    return [np.asarray(each) for each in dask.compute(*arrays, scheduler="synchronous")]


@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), ((1, 0), True), (0, False), (-1, True), ((), False)])
def test_medians_and_quantiles(axis, keepdims):
    assert_equal(*computed(lw.median(LAZY, axis, keepdims=keepdims)), expected_median(X, axis, keepdims))
    assert_equal(*computed(lw.nanmedian(LAZY, axis, keepdims=keepdims)), expected_median(X, axis, keepdims, True))
    for q in (0.3, np.array([[0.0], [1.0]])):
        found = computed(lw.nanquantile(LAZY, q, axis, keepdims=keepdims))
        assert_equal(*found, expected_quantile(X, q, axis, "linear", keepdims, True))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_across_chunks(method):
    x, q = np.random.default_rng(0).permutation(41).astype(np.int32) ** 2, np.arange(0, 83) / 82
    assert_equal(lw.quantile(da.from_array(x, 9), q, method=method).compute(), np.quantile(x, q, method=method))


def test_rows_that_are_longer_than_a_chunk_may_be():
    x = make_samples((2, 1001), "datetime64[s]", "few")
    with dask.config.set({"array.chunk-size": "1KiB"}):
        assert_equal(*computed(lw.nanmedian(da.from_array(x, (2, 100)), 1)), expected_median(x, 1, skips_nan=True))


@pytest.mark.parametrize("distribution", ["random", "few", "sorted"])
def test_unique(distribution):
    x = make_keys(X.shape, "float32", distribution)
    lazy = da.from_array(x, (15, 20))
    found = computed(*lw.unique(lazy, return_index=True, return_inverse=True, return_counts=True), most=x.size)
    for result, expected in zip(found, expected_unique(x), strict=True):
        assert_equal(result, expected)
    assert_equal(*computed(lw.unique(lazy)), expected_unique(x)[0])


def test_arrays_with_no_element_or_no_axis():
    empty, one = da.from_array(X[:0], 20), da.from_array(X[0, 0, ...])
    assert lw.unique(empty, return_counts=True)[1].compute().shape == (0,) and lw.unique(one).compute() == [X[0, 0]]
    assert np.isnan(lw.median(empty).compute()) and lw.median(one).compute() == X[0, 0]


def test_sorts_take_no_axis_and_several_arrays_of_values():
    order = stable_order(X.ravel())
    assert_same_bits(lw.sort_with_indices(LAZY, None).indices.compute(), order)
    assert_same_bits(lw.topk(LAZY, 5, None, largest=False).indices.compute(), order[:5])
    for axis in (None, 1):
        _, (negated, doubled) = lw.sort_pairs(LAZY, (-LAZY, X.astype(float)), axis)
        assert_equal(negated.compute(), -np.sort(X, axis))
        assert_equal(doubled.compute(), np.sort(X, axis).astype(float))


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: lw.compress(LAZY[:, 0] > 0, LAZY), "dask.array.compress"),
        (lambda: lw.compress([True], LAZY), "dask.array.compress"),
        (lambda: lw.searchsorted(X[0], LAZY), "map_blocks"),
        (lambda: lw.lexsort((LAZY, LAZY)), "sort_pairs"),
        (lambda: lw.quantile(LAZY, LAZY[0]), "compute it first"),
    ],
)
def test_what_is_refused_says_what_to_do(call, remedy):
    with pytest.raises(lw.ArgumentError, match=remedy):
        call()


def test_a_length_beyond_its_row_is_an_error_once_it_is_known():
    with pytest.raises(lw.ArgumentError, match="lengths run from"):
        lw.topk(LAZY, 2, lengths=da.arange(40) * 2).values.compute()
