"""Neither a thread's floating-point modes nor a fork at an awkward moment changes what a call does."""

import ctypes
import os
import platform
import subprocess
import sys
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lanewise as lw

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets the modes through the C library, and forks")
TOWARDS_ZERO = 0xC00 if platform.machine() == "x86_64" else 0xC00000
TINY, THIRD = np.float32(1e-39), np.float32(1) / np.float32(3)


@contextmanager
def flushing():
    torch = pytest.importorskip("torch")
    assert torch.set_flush_denormal(True)
    try:
        yield
        assert (TINY * np.float32(2)).view("u4") == 0, "the caller's modes must be put back"
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def truncating():
    set_rounding = ctypes.CDLL("libm.so.6").fesetround
    assert set_rounding(TOWARDS_ZERO) == 0
    try:
        yield
        assert np.float32(1) / np.float32(3) < THIRD, "the caller's modes must be put back"
    finally:
        set_rounding(0)


def in_new_process(script, *arguments, **variables):
    command = [sys.executable, "-W", "ignore", "-c", script, *map(str, arguments)]
    finished = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=100)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.parametrize("modes", [flushing, truncating])
def test_results_ignore_the_callers_modes(device, modes):
    x = np.random.default_rng(0).uniform(1, 2, 1 << (18 if device == "cpu" else 8)).astype("f")
    small, constant = x * TINY, {flushing: 3e-39, truncating: 0.1}[modes]
    codes = np.arange(120, dtype="u1").view(ml_dtypes.float8_e4m3fn)
    expected = [small * x, x * TINY, x * np.float32(1e-40), x * np.float32(0.1), x * np.float32(constant)]
    with modes():
        found = [lw.binary("mul", *pair) for pair in ((small, x), (x, TINY), (x, 1e-40), (x, 0.1))]
        found += [lw.fuse(lambda x: x * constant)(x), lw.reorder(codes, dtype="f32")]
    for result, right in zip(found, [*expected, codes.astype("f")], strict=True):
        assert_array_equal(result, right)


SOURCES = f"""
import ctypes, sys, numpy as np
x = np.ones((8, 128), "f")
if sys.argv[1] == "changed":
    library, modes = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    library.fegetenv(modes)
    modes[7] |= 0x8040  # MXCSR: flush results and operands
    library.fesetenv(modes)
import lanewise as lw
if sys.argv[1] == "changed":
    library.fesetround({TOWARDS_ZERO})
with lw.use("cpu"):
    for dtype in ("f16", "bf16", "f8_e4m3", "f64"):
        print(lw.plan(lw.eltwise, "gelu", x, dtype=dtype).source)
    print(lw.plan(lw.fuse(lambda x: lw.math.log(x) + 1e-39), x.astype("f8")).source)
    print(lw.plan(lw.quantize, x, "mxfp8").source)
    print(lw.plan(lw.dequantize, lw.quantize(x, "nvfp4")).source)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets the modes in x86's own way")
def test_the_same_kernels_are_stored_whatever_the_modes(tmp_path):
    sources, stored = [], []
    for modes in ("default", "changed"):
        sources.append(in_new_process(SOURCES, modes, LANEWISE_CACHE_DIR=str(tmp_path / modes)))
        stored.append({file.name: file.read_bytes() for file in (tmp_path / modes).rglob("*.kernel")})
    assert sources[0] == sources[1]
    assert stored[0] == stored[1] and len(stored[0]) > 7


def test_threads_that_start_under_jit_keep_subnormals_later():
    pytest.importorskip("jax")
    script = """
import jax, numpy as np, lanewise as lw
x = np.full(1 << 22, 1e-39, "f")
assert np.array_equal(jax.jit(lambda x: lw.binary("mul", x, 2.0))(x), x * 2)
assert all(np.array_equal(lw.binary("mul", x, 2.0), x * 2) for _ in range(5))
"""
    in_new_process(script, LANEWISE_THREADS="3", JAX_PLATFORMS="cpu")


def test_torchs_threads_neither_lend_nor_inherit_modes():
    pytest.importorskip("torch")
    script = """
import numpy as np, torch, lanewise as lw
x = np.full(1 << 22, 1e-39, "f")
doubled = (x * 2).view("u4")
for starts_the_team in (lambda: lw.binary("mul", x, 2.0), lambda: torch.ones(1 << 22)):
    torch.set_num_threads(torch.get_num_threads() + 1)
    torch.set_flush_denormal(True)
    starts_the_team()
    torch.set_flush_denormal(False)
    assert np.array_equal(lw.binary("mul", x, 2.0).view("u4"), doubled)
    if torch.get_num_threads() == 2:
        assert np.array_equal((torch.from_numpy(x) * 2).numpy().view("u4"), doubled)
"""
    in_new_process(script, LANEWISE_THREADS="3", OMP_NUM_THREADS="1")


def test_a_child_works_whenever_it_was_forked_in_another_threads_first_calls():
    script = """
import os, signal, threading, time, numpy as np, lanewise as lw
x = np.arange(1 << 18, dtype="f").reshape(512, -1)
is_right = lambda dtype: np.array_equal(lw.permute(x, (1, 0), dtype=dtype), x.T)
worker = threading.Thread(target=lambda: [is_right(dtype) for dtype in ("f32", "f64", "s32", "s64")])
worker.start()
children = []
while worker.is_alive() and len(children) < 8:
    time.sleep(0.004)
    if (child := os.fork()) == 0:
        signal.alarm(40)
        os._exit(0 if is_right("f32") and is_right("f64") else 1)
    children.append(child)
assert children and not any([os.waitpid(child, 0)[1] for child in children])
"""
    in_new_process(script)
