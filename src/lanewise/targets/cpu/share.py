"""This process's share of the machine: the cores that it may run on, and how many threads it should keep busy."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_int
from math import ceil
from pathlib import Path, PurePosixPath

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def default_threads() -> int:
    """The least of the cores, the container's quota and OMP_NUM_THREADS, which Dask sets for its workers."""
    loading = sys.modules.get("torch.utils.data")
    if loading and loading.get_worker_info():
        return 1  # as for torch's own operations there
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    asked = int(outermost) if outermost.isdecimal() else 0
    return min(filter(None, [len(usable_cores()), asked, *_quotas()]))


def usable_cores() -> set[int]:
    """Those of the main thread, since the calling one may have been pinned."""
    if sys.platform != "linux":
        return set(range(os.cpu_count() or 1))
    return os.sched_getaffinity(os.getpid()).union(_openmp_cores())


@contextmanager
def on_all_cores() -> Iterator[None]:
    """A thread inherits the cores of the one that starts it."""
    if sys.platform != "linux":
        yield
        return
    own = os.sched_getaffinity(0)
    with suppress(OSError):  # a sandbox may forbid it
        os.sched_setaffinity(0, usable_cores())
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, own)


def _openmp_cores() -> Iterator[int]:
    """An OpenMP runtime that is told to bind its threads pins the main one. Its *places* are the cores from before."""
    if not any(map(os.environ.get, _BINDING_VARIABLES)):
        return
    from threadpoolctl import ThreadpoolController

    for controller in ThreadpoolController().select(user_api="openmp").lib_controllers:
        runtime = controller.dynlib
        for place in range(runtime.omp_get_num_places()):
            cores = (c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, cores)
            yield from cores


def _quotas() -> Iterator[int]:
    """The cores' worth of time that the process's control group, and each one above it, may use.

    A container sees its own group as the root of the tree, whatever path it is told.
    """
    for line in _words(_MEMBERSHIP, "\n"):
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # versions 1 and 2
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            match [word for name in names for word in _words(_CGROUPS / controllers / level / name, " ")]:
                case [quota, period] if quota.isdecimal():  # else "max" or -1
                    yield ceil(int(quota) / int(period))


def _words(file: Path, separator: str) -> list[str]:
    try:
        return [word for word in os.fsdecode(file.read_bytes()).strip().split(separator) if word]
    except OSError:
        return []
