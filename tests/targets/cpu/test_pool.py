"""The threads that run a launch's tasks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.schedules import FunctionSpec, open_device

import lanewise as lw
from lanewise import ir
from lanewise.core.dtypes import U32
from lanewise.core.view import SCRATCH
from lanewise.targets.cpu import share
from lanewise.targets.cpu.device import WORK_PER_THREAD

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
PRELUDE = """
import os, signal, numpy as np, lanewise as lw
threads = lambda: len(os.listdir("/proc/self/task"))
small, large = np.ones(1000, "f4"), np.arange(1 << 21, dtype="f4").reshape(1024, -1)
is_right = lambda: np.array_equal(lw.permute(large, (1, 0)), large.T)
"""


def in_new_process(code, threads="", **variables):
    environment = {**os.environ, "LANEWISE_THREADS": threads, "OMP_NUM_THREADS": "", **variables}
    return subprocess.run([sys.executable, "-c", PRELUDE + code], env=environment, capture_output=True, timeout=60)


@pytest.fixture
def five_threads():
    lw.set_num_threads(5)
    yield
    lw.set_num_threads(int(os.environ["LANEWISE_THREADS"]))


def visit(counts):
    """Counts the task's visit, by way of shared memory, so that a buffer shared by two threads would show."""
    shared = ir.shared_memory(4)
    ir.store(shared, 0, ir.block_index(), coherent=True)
    with ir.count(0, 50):
        ir.fence()
    ir.atomic("add", counts, ir.load(shared, 0, U32, coherent=True), ir.constant(1, U32))


VISIT = FunctionSpec(visit, 1)


def visiting(tasks, shared_bytes=0, work=1 << 30):
    launch = ir.Launch(VISIT, tasks, {"pointers": [ir.Address(0)]}, shared_bytes, work)
    return open_device("cpu").bind(ir.Schedule((launch,)), [])


@pytest.mark.parametrize("callers", [1, 4])
@pytest.mark.parametrize("tasks", [1, 2, 7, 1000])
def test_every_task_runs_once_and_before_the_call_returns(five_threads, tasks, callers):
    run = visiting(tasks)

    def call_often(_):
        counts = np.zeros(tasks, np.uint32)
        for turn in range(1, 100):
            run([counts.ctypes.data], (), None)
            assert (counts == turn).all()

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(call_often, range(callers)))


def test_a_worker_that_was_woken_for_a_wide_launch_may_arrive_in_a_narrow_one(five_threads):
    wide, narrow = visiting(5), visiting(3000, work=2 * WORK_PER_THREAD)
    counts = np.zeros(10_000, np.uint32)
    for _ in range(50):
        wide([counts.ctypes.data], (), None)
        narrow([counts.ctypes.data], (), None)
    assert counts.tolist() == [100] * 5 + [50] * 2995 + [0] * 7000


def test_no_memory_for_a_buffer_is_an_error_and_the_next_call_works(five_threads):
    counts = np.zeros(9, np.uint32)
    with pytest.raises(MemoryError):
        visiting(9, shared_bytes=1 << 60)([counts.ctypes.data], (), None)
    visiting(9)([counts.ctypes.data], (), None)
    assert (counts == 1).all()


def test_calls_at_the_same_time_never_share_scratch():
    def through_scratch(source, scratch, destination):
        ir.store(scratch, 0, ir.load(source, 0, U32), coherent=True)
        with ir.count(0, 20_000):
            ir.fence()
        ir.store(destination, 0, ir.load(scratch, 0, U32, coherent=True))

    pointers = {"pointers": [ir.Address(0), ir.Address(SCRATCH), ir.Address(1)]}
    run = open_device("cpu").bind(ir.Schedule((ir.Launch(FunctionSpec(through_scratch, 3), 1, pointers),), 4), [])

    def copied(number):
        cells = np.array([number, 0], np.uint32)
        run([cells.ctypes.data, cells.ctypes.data + 4], (), None)
        return cells[1]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(copied, range(300))) == list(range(300))


@on_linux
def test_threads_start_only_for_large_calls_up_to_the_limit_and_again_after_a_fork():
    code = """
before = threads()
lw.eltwise("relu", small)
assert threads() == before
assert is_right() and threads() == before + 2
lw.set_num_threads(4)
assert is_right() and threads() == before + 3
if (child := os.fork()) == 0:
    os._exit(0 if is_right() and threads() == 4 else 1)
assert os.waitpid(child, 0)[1] == 0 and is_right()
"""
    finished = in_new_process(code, "3")
    assert finished.returncode == 0, finished.stderr.decode()


@on_linux
def test_workers_stay_on_the_cores_that_the_process_was_given():
    code = """
os.sched_setaffinity(0, given := {min(os.sched_getaffinity(0))})
before = set(os.listdir("/proc/self/task"))
assert all(is_right() for _ in range(5))
workers = set(os.listdir("/proc/self/task")) - before
assert len(workers) == 2 and all(os.sched_getaffinity(int(worker)) == given for worker in workers)
"""
    finished = in_new_process(code, "3")
    assert finished.returncode == 0, finished.stderr.decode()


@on_linux
def test_torchs_threads_are_borrowed_within_the_limit_and_never_across_a_fork():
    pytest.importorskip("torch")
    code = """
import torch
def holds_in_a_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1] == 0
torch_is_right = lambda: torch.from_numpy(large).add(1)[0, 1] == 2

torch.set_num_threads(3)
# A child that has never called Lanewise must not wait for the team that torch had in its parent.
assert holds_in_a_child(lambda: torch_is_right() and holds_in_a_child(is_right))
lw.set_num_threads(2)
before = threads()
assert is_right() and threads() == before + 1  # torch's team would be too large
lw.set_num_threads(3)
assert is_right() and threads() == before + 2 + 2  # ours, and the team
assert holds_in_a_child(lambda: is_right() and torch_is_right()) and is_right()
"""
    finished = in_new_process(code, "3")
    assert finished.returncode == 0, finished.stderr.decode()


@on_linux
@pytest.mark.parametrize(("threads", "openmp", "workers"), [("", "1", 0), ("", "1,4", 0), ("3", "1", 2)])
def test_openmps_number_of_threads_holds_unless_ours_is_given(threads, openmp, workers):
    code = f"before = threads(); assert is_right() and threads() == before + {workers}"
    finished = in_new_process(code, threads, OMP_NUM_THREADS=openmp)
    assert finished.returncode == 0, finished.stderr.decode()


@on_linux
@pytest.mark.skipif(len(share.usable_cores()) < 2, reason="needs two cores")
def test_a_thread_that_openmp_has_pinned_gets_help_and_a_loaders_worker_gets_none():
    pytest.importorskip("torch")
    code = """
from lanewise.targets.cpu import share
share._quotas = tuple
cores = os.sched_getaffinity(0)
import torch
pinned = os.sched_getaffinity(0)
assert len(pinned) == 1
torch.set_num_threads(1)
before = set(os.listdir("/proc/self/task"))
assert is_right() and os.sched_getaffinity(0) == pinned
workers = set(os.listdir("/proc/self/task")) - before
assert workers and all(len(os.sched_getaffinity(int(worker))) >= len(cores) - 1 for worker in workers)
assert all(os.sched_getaffinity(int(worker)) - pinned for worker in workers)

def threads_started(batch):
    before = threads()
    assert is_right()
    return threads() - before

assert list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=threads_started)) == [0]
"""
    finished = in_new_process(code, OMP_PROC_BIND="true")
    assert finished.returncode == 0, finished.stderr.decode()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "800000 100000"}, 4),
        ("3:cpu,cpuacct:/out/of/sight", {"cpu,cpuacct/cpu.cfs_quota_us": "5", "cpu,cpuacct/cpu.cfs_period_us": "9"}, 1),
        ("4:memory:/\n3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_a_containers_quota_bounds_the_threads(tmp_path, monkeypatch, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(share, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(share, "_CGROUPS", tmp_path)
    monkeypatch.setattr(share, "usable_cores", lambda: set(range(64)))
    assert share.default_threads() == expected


@pytest.mark.parametrize("count", [0, -1, 1025, 2.0, "2", None, True])
def test_a_bad_number_of_threads_is_refused(count):
    with pytest.raises(ValueError, match="from 1 to 1024"):
        lw.set_num_threads(count)


def test_a_bad_number_in_the_environment_is_named():
    assert b"LANEWISE_THREADS must be" in in_new_process("is_right()", "many").stderr
