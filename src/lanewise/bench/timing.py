"""Times a call: back to back after a warm-up, the median of five batches, in microseconds."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Any

import torch

BATCHES = 5
_MOST_CALLS = 2000
_CALLS_IN_A_GRAPH = 20
_SLOW_BATCHES = 50  # a call as long as this many batches gets the better of two runs, since slow peers fill a sweep


def _typical(batch: Callable[[int], float], batch_seconds: float) -> float:
    """`batch` takes a number of calls and gives their seconds."""
    calls = max(min(round(batch_seconds / max(batch(1), 1e-7)), _MOST_CALLS), 1)
    return median(batch(calls) for _ in range(BATCHES)) / calls * 1e6


def wall_time(call: Callable[[], object], batch_seconds: float, wait: Callable[[Any], object] = id) -> float:
    """`wait` takes a batch's last result, and returns when it is ready."""

    def batch(calls: int) -> float:
        start = perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        return perf_counter() - start

    warm_up = batch(1)
    if batch_seconds and warm_up > _SLOW_BATCHES * batch_seconds:
        return min(warm_up, batch(1)) * 1e6
    return _typical(batch, batch_seconds)


def stream_time(call: Callable[[], object], batch_seconds: float) -> float:
    """Between two events on the current CUDA stream. One call goes ahead, so that the GPU is busy from the first."""
    start, stop = (torch.Event("cuda", enable_timing=True) for _ in range(2))

    def batch(calls: int) -> float:
        call()
        start.record()
        for _ in range(calls):
            call()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3

    return _typical(batch, batch_seconds)


def graph_time(call: Callable[[], object], batch_seconds: float) -> float:
    """Of the kernels alone, replayed from a CUDA graph."""
    calls = _CALLS_IN_A_GRAPH if host_time(call) < 100 else 2
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache for each capture.
    with torch.Stream("cuda"):
        graph.capture_begin()
        try:
            for _ in range(calls):
                call()
        finally:
            graph.capture_end()
    return stream_time(graph.replay, batch_seconds) / calls


def host_time(call: Callable[[], object]) -> float:
    """What enqueueing on a GPU costs the caller."""
    times = []
    for _ in range(BATCHES):
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    torch.cuda.synchronize()
    return median(times) * 1e6


def keep_freed_pages() -> None:
    """Have glibc reuse large blocks. Peers that allocate their results would else be timed on page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(most_mappings, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, (1 << 31) - 1)
