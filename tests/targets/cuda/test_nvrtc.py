"""CUDA's kernels compile with no GPU, for the oldest and the newest architectures too."""

import re

import pytest
from support.kinds import KINDS
from support.sample import SAMPLE, check, kernels_of

import lanewise as lw
from lanewise import ir
from lanewise.core.dtypes import POINTER
from lanewise.targets.cuda.traits import H100, nvidia_traits

pytest.importorskip("cuda.bindings")
from lanewise.targets.cuda import compiler, driver
from lanewise.targets.cuda.compiler import compile_kernel
from lanewise.targets.cuda.dialect import source


@pytest.mark.parametrize("name", SAMPLE)
def test_the_h100s_kernels_keep_their_values_in_registers(name):
    for kernel in kernels_of(name, H100):
        stack = int(re.search(r"(\d+) bytes stack frame", compile_kernel(kernel, H100).log)[1])
        # A kernel that caps its registers, so that more blocks fit, may pay with a few words.
        assert stack <= (64 if kernel.resident_blocks else 0)


@pytest.mark.parametrize("architecture", [75, 80, 89, 100, 120])
def test_other_architectures_get_only_instructions_that_they_have(architecture):
    traits = nvidia_traits(architecture, processors=40, shared_bytes=64 << 10, cache_bytes=4 << 20)
    for name in ("aligned_transposition", "quantisation", "fp8_clamp", "slab_sort"):
        for kernel in kernels_of(name, traits):
            assert compile_kernel(kernel, traits).code.startswith(b"\x7fELF")


def test_nvrtc_has_the_major_version_of_the_bindings():
    assert compiler.version()[0] == driver.MAJOR_VERSION


@pytest.mark.skipif(driver.MAJOR_VERSION != 12, reason="`make test-cuda12` runs it")
@pytest.mark.parametrize("name", KINDS)
def test_cuda12_compiles_each_kind_of_kernel(name):
    for kernel in kernels_of(name, H100, KINDS):
        assert compile_kernel(kernel, H100).code.startswith(b"\x7fELF")


@pytest.mark.parametrize(("architecture", "target"), [(99, b"sm_90"), (129, b"sm_120")])
def test_a_gpu_that_nvrtc_does_not_know_gets_the_ptx_of_its_generation(architecture, target):
    traits = nvidia_traits(architecture, processors=40, shared_bytes=64 << 10, cache_bytes=4 << 20)
    for kernel in kernels_of("fp8_clamp", traits):
        assert re.search(rb"^\.target (\w+)$", compile_kernel(kernel, traits).code, re.MULTILINE)[1] == target


@pytest.mark.gpu
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_kernel_runs(name):
    with lw.use("cuda"):
        check(name, KINDS)


@pytest.mark.parametrize("name", SAMPLE)
def test_every_thread_waits_for_the_kernel_before_it_and_only_then_touches_global_memory(name):
    for kernel in kernels_of(name, H100):
        has_waited = [False]  # for each open block
        for line in source(kernel, H100).partition("releases_early) {")[2].splitlines()[:-1]:
            has_waited[-1] |= "griddepcontrol.wait" in line
            assert has_waited[-1] or not re.search(r"\.global|fence\.", line), line
            if line.endswith("{"):
                has_waited.append(has_waited[-1])
            elif line.strip() == "}":
                has_waited.pop()
        assert has_waited == [True]


def test_the_largest_table_leaves_room_for_the_flag_of_an_early_release():
    with ir.building("table", H100) as builder:
        pointer = ir.parameter("pointers", POINTER, H100.argument_bytes // 8, ir.block_index())
        ir.store(pointer, 0, ir.thread_index())
    assert "@p griddepcontrol.launch_dependents" in compile_kernel(builder.finish(), H100).source
