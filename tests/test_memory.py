"""Running out of memory is a clean error, and long use leaks nothing."""

import gc
from contextlib import contextmanager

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
    row, shape = put(np.arange(64, dtype=np.float32)), (1 << 33, 64)
    huge = row.expand(shape) if library == "torch-cuda" else pytest.importorskip("cupy").broadcast_to(row, shape)
    with pytest.raises(lw.OutOfMemoryError):
        CALLS[name](huge)
    assert get(CALLS[name](row)).max() >= 63


@contextmanager
def device_room(library, size):
    """Lets the library's pool take only so many more bytes."""
    if library == "torch-cuda":
        cuda = pytest.importorskip("torch").cuda
        cuda.empty_cache()
        limit, no_limit = cuda.set_per_process_memory_fraction, 1.0
        limit((cuda.memory_reserved() + size) / cuda.get_device_properties(0).total_memory)
    else:
        pool = pytest.importorskip("cupy").get_default_memory_pool()
        pool.free_all_blocks()
        limit, no_limit = pool.set_limit, 0
        limit(pool.total_bytes() + size)
    try:
        yield
    finally:
        limit(no_limit)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch-cuda", "cupy-cuda"])
def test_scratch_beyond_memory_is_an_error_before_any_write_and_the_next_call_works(library):
    put, get, *_ = open_library(library)
    keys = np.arange(1 << 25, 0, -1, dtype=np.int32)
    x, out = put(keys), put(np.zeros_like(keys))
    with device_room(library, 1 << 20), pytest.raises(lw.OutOfMemoryError):
        lw.sort(x, out=out)
    assert not get(out).any()
    assert np.array_equal(get(lw.sort(x, out=out)), keys[::-1])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1 << 22,), (64, 1 << 16), (1 << 14, 256)])
@pytest.mark.parametrize("name", [*CALLS, "argsort", "quantize"])
def test_ten_times_the_job_takes_at_most_ten_times_the_device_memory(name, shape):
    torch = pytest.importorskip("torch")
    call = {**CALLS, "argsort": lw.argsort, "quantize": lambda x: lw.quantize(x, "nvfp4")}[name]

    def peak(times):
        x = torch.rand(times * shape[0], *shape[1:], device="cuda")
        torch.cuda.reset_peak_memory_stats()
        call(x)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert peak(10) <= 10.5 * peak(1) + (16 << 20)  # the margins of scratch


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
        on_device = 0 if library == "numpy" else pytest.importorskip("torch").cuda.memory_allocated()
        return psutil.Process().memory_info().rss, on_device

    (warm, warm_on_device), (later, later_on_device) = resident_after(0, 25_000), resident_after(25_000, 50_000)
    assert later - warm < 8 << 20 and later_on_device == warm_on_device  # 16 bytes a call
