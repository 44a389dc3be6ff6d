"""Running out of memory is a clean error, and long use leaks nothing."""

import gc

import numpy as np
import psutil
import pytest
from support.libraries import open_library

import lanewise as lw

CALLS = {
    "reorder": lambda x: lw.reorder(x, dtype="f16"),
    "concat": lambda x: lw.concat([x, x]),
    "binary": lambda x: lw.binary("add", x, x),
    "sort": lw.sort,
    "topk": lambda x: lw.topk(x, 3)[0],
}
BEYOND_ANY_MEMORY = (1 << 38, 64)


@pytest.mark.parametrize("name", CALLS)
def test_a_host_result_beyond_memory_is_an_error_and_the_next_call_works(name, device):
    row = np.arange(64, dtype=np.float32)
    with pytest.raises((lw.OutOfMemoryError, lw.LimitError)):
        CALLS[name](np.broadcast_to(row, BEYOND_ANY_MEMORY))
    assert CALLS[name](row).max() >= 63


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch-cuda", "cupy-cuda"])
@pytest.mark.parametrize("name", CALLS)
def test_a_device_result_beyond_memory_is_an_error_and_the_next_call_works(name, library):
    put, get, *_ = open_library(library)
    row, shape = put(np.arange(64, dtype=np.float32)), (1 << 34, 64)
    huge = row.expand(shape) if library == "torch-cuda" else pytest.importorskip("cupy").broadcast_to(row, shape)
    with pytest.raises(lw.OutOfMemoryError):
        CALLS[name](huge)
    assert get(CALLS[name](row)).max() >= 63


@pytest.mark.large
@pytest.mark.parametrize("library", ["numpy", pytest.param("torch-cuda", marks=pytest.mark.gpu)])
def test_a_million_calls_over_changing_shapes_leak_nothing(library):
    source = open_library(library).put(np.ones((250, 202), np.float32))
    calls = list(CALLS.values())

    def resident_after(first, stop):
        """Fifty thousand different calls in all, far more than any cache keeps, and twenty of each."""
        for step in range(first, stop):
            # The stride spreads each stretch over all sizes, so that the warm-up meets every kernel.
            rows, columns = divmod(step * 7919 % 50_000, 200)
            x = source[:: rows // 10 + 1, : columns + 3][: rows % 10 + 1]
            for _ in range(20):
                calls[step // 7 % len(calls)](x)
        gc.collect()
        return psutil.Process().memory_info().rss

    warm = resident_after(0, 25_000)
    assert resident_after(25_000, 50_000) - warm < 8 << 20  # 16 bytes a call
