"""CUDA's kernels compile with no GPU, for the oldest and the newest architectures too."""

import re

import pytest
from support.sample import SAMPLE, kernels_of

from lanewise.targets.cuda.traits import H100, nvidia_traits

pytest.importorskip("cuda.bindings")
from lanewise.targets.cuda.compiler import compile_kernel


@pytest.mark.parametrize("name", SAMPLE)
def test_the_h100s_kernels_keep_their_values_in_registers(name):
    for kernel in kernels_of(name, H100):
        stack = int(re.search(r"(\d+) bytes stack frame", compile_kernel(kernel, H100).log)[1])
        # A kernel that caps its registers, so that more groups fit, may pay with a few words.
        assert stack <= (64 if kernel.resident_groups else 0)


@pytest.mark.parametrize("architecture", [75, 80, 89, 100, 120])
def test_other_architectures_get_only_instructions_that_they_have(architecture):
    traits = nvidia_traits(architecture, processors=40, local_bytes=64 << 10, cache_bytes=4 << 20)
    for name in ("aligned_transposition", "quantisation", "fp8_clamp", "slab_sort"):
        for kernel in kernels_of(name, traits):
            assert compile_kernel(kernel, traits).cubin.startswith(b"\x7fELF")
