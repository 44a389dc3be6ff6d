"""How time and memory grow on a Dask cluster of this machine, from one size to ten times that."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np
import psutil

import lanewise as lw
from lanewise.bench.report import Cost

_WORKERS = 2
_WORKER_MEMORY = "1GB"  # less than the larger array, so that it must spill
_CHUNKS = 4  # at the smaller size
_SIDE = 2896  # a square chunk of f32 of this side has 32 MiB
_GROWTH = 10


def _ends(chunk: Any) -> Any:
    is_ascending = (chunk[:-1] <= chunk[1:]).all()
    return np.array([chunk[0], chunk[-1] if is_ascending else np.nan])


def _sort(x: Any) -> bool:
    ends = lw.sort(x.ravel()).map_blocks(_ends, chunks=(2,), dtype=x.dtype).compute()
    return bool((np.diff(ends) >= 0).all())


def _topk(x: Any) -> bool:
    best = lw.topk(x.ravel(), 1000)[0]
    return bool((best[0] == x.max()).compute())


def _transpose(x: Any) -> bool:
    return bool((lw.permute(x, (1, 0))[-1] == x[:, -1]).all().compute())


def _measure(job: Callable[[Any], bool], x: Any, workers: list[psutil.Process]) -> tuple[float, int]:
    """The seconds, making the data and checking the result included, and the most that one worker held."""
    peak, start = 0, perf_counter()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(job, x)
        while not running.done():
            peak = max(peak, *(worker.memory_info().rss for worker in workers))
            wait([running], 0.01)
    if not running.result():
        raise SystemExit(f"lanewise: Dask's {job.__name__.strip('_')} gave a wrong result")
    return perf_counter() - start, peak


def scaling_costs(*, is_tiny: bool = False) -> list[Cost]:
    arrays, distributed = import_module("dask.array"), import_module("distributed")
    side, costs = 64 if is_tiny else _SIDE, []
    small, large = (
        arrays.random.default_rng(0).random((count * side, side), np.float32, chunks=side)
        for count in (_CHUNKS, _GROWTH * _CHUNKS)
    )
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": _WORKER_MEMORY}
    with (
        distributed.LocalCluster(n_workers=_WORKERS, threads_per_worker=1, **options) as cluster,
        cluster.get_client() as client,
    ):
        client.run(lw.set_num_threads, 1)
        workers = [psutil.Process(worker.pid) for worker in cluster.workers.values()]
        family = (
            f"Dask on {_WORKERS} workers of {_WORKER_MEMORY}, from {small.nbytes >> 20} to {large.nbytes >> 20} MiB"
        )
        # The sort goes last: a process does not give back all that it has used.
        for name, job in (("top 1000", _topk), ("transposition", _transpose), ("sort", _sort)):
            _measure(job, small, workers)  # compiles
            (time, peak), (later_time, later_peak) = (_measure(job, x, workers) for x in (small, large))
            times, peaks = f"{time:.2f} to {later_time:.1f} s", f"{peak >> 20} to {later_peak >> 20} MiB"
            costs.append(Cost(f"{name}, time: {times}", "x", later_time / time, 1.5 * _GROWTH, _GROWTH, family))
            costs.append(Cost(f"{name}, a worker's peak memory: {peaks}", "x", later_peak / peak, _GROWTH, 2, family))
    return costs
