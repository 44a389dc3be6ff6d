"""Threads, forks, and a process that must not compile once it serves."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lanewise as lw
from lanewise.runtime import call


def test_threads_share_calls_and_plans_while_the_cache_turns_over(monkeypatch):
    monkeypatch.setattr(call, "MAX_CACHED_ARRAYS", 20)
    plan = lw.plan(lw.binary, "add", np.zeros(64, "f"), 0.0, out=np.zeros(64, "f"))

    def work(seed):
        for size in range(64, 200):
            x = np.full(size, seed, "f")
            assert (lw.binary("mul", x, size) == seed * size).all()
            assert (plan(x[:64], size + 0.5, out=np.empty(64, "f")) == seed + size + 0.5).all()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(call._cache) < 40


def _transposes_rightly(x):
    return np.array_equal(lw.permute(x, (1, 0)), x.T)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
def test_a_child_forked_after_a_threaded_call_finishes():
    x = np.arange(1 << 20, dtype="f").reshape(1024, 1024)
    assert _transposes_rightly(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(not _transposes_rightly(x)), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """A function whose kernels no cache has yet."""
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path))
    constant = float(np.random.default_rng().integers(1 << 23))
    return lw.fuse(lambda x, bias: lw.math.minimum(x + bias, constant + 100))


def test_a_forbidden_compile_is_an_error_before_any_write(kernels):
    x = np.ones(9, "f")
    with lw.forbid_compiles(), pytest.raises(lw.CompileError, match="warm"):
        kernels(x, x, out=x)
    assert (x == 1).all() and (kernels(x, x) == 2).all()


@pytest.mark.parametrize("layout", ["ab", "ba"])
def test_after_a_warmup_no_extent_or_alignment_compiles(device, kernels, layout):
    memory, bias, launches = np.ones(70 * 96 + 4, "f"), np.ones(96, "f"), lw.stats().launches
    assert lw.warmup(kernels, memory[: 7 * 96].reshape(7, 96), bias, layout=layout, vary={0: range(1, 71)}) > 0
    assert lw.stats().launches == launches
    with lw.forbid_compiles():
        for rows in range(1, 71):
            x = memory[rows % 4 :][: rows * 96].reshape(rows, 96)
            assert (kernels(x, bias, layout=layout) == 2).all()


def test_a_warmup_covers_a_growing_slice_and_its_out(kernels):
    cache, out = np.ones((4, 40, 8), "f"), np.zeros((4, 40, 8), "f2")
    lw.warmup(kernels, cache[:, :5], 1.0, out=out[:, :5], vary={1: range(41)})
    with lw.forbid_compiles():
        for length in range(41):
            kernels(cache[:, :length], 1.0, out=out[:, :length])
    assert (out == 2).all()


def test_by_default_a_warmup_varies_the_first_axis(kernels):
    lw.warmup(kernels, np.ones((2, 512), "f"), 1.0)
    with lw.forbid_compiles():
        assert all((kernels(np.ones((rows, 512), "f"), 1.0) == 2).all() for rows in (1, 3, 1000, 20_011))


@pytest.mark.parametrize("vary", [{2: [1]}, {0: [-1]}, {0: [1.5]}, [1, 2], {0: range(10**12)}])
def test_a_warmup_refuses_extents_that_it_cannot_cover(vary):
    with pytest.raises(lw.LanewiseError):
        lw.warmup(lw.reorder, np.ones((2, 2)), vary=vary)


def test_a_thousand_batch_sizes_share_a_few_kernels(device, kernels):
    x, before = np.empty((1000, 4096), "f"), lw.stats().compiles
    for rows in range(1, 1001, 7):
        lw.plan(kernels, x[:rows], x[0])
    assert lw.stats().compiles - before <= 6


_SORT = """
import atexit, threading
import lanewise as lw, numpy as np

def sort():  # of two kernels
    print(*lw.sort(np.arange(3)[::-1], out=lw.empty((3,), "A2a", "s64")).data.view("i8"))
"""


def printed_by(script, *flags):
    done = subprocess.run([sys.executable, *flags, "-c", script], capture_output=True, text=True, check=True)
    return done.stdout or done.stderr


def test_nothing_depends_on_an_assertion(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    assert printed_by(_SORT + "sort()", "-OO") == "0 1 2 0\n"


@pytest.mark.parametrize(
    "start",
    ["threading.Thread(target=lambda: threading.main_thread().join() or sort()).start()", "atexit.register(sort)"],
)
def test_kernels_are_loaded_after_the_main_thread_has_ended(start):
    assert printed_by(_SORT + start) == "0 1 2 0\n"
