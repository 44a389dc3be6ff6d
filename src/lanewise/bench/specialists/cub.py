"""CUB's sorts as rivals. nvcc builds each the first time that it is timed, which takes about ten seconds."""

from __future__ import annotations

import ctypes
import subprocess
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch

from lanewise.bench.workload import Rival

Algorithm = Literal["radix", "merge", "segmented", "segmented_pairs"]
_C_TYPES = {torch.float32: "float", torch.int32: "int", torch.int64: "int64_t"}


@cache
def library(algorithm: Algorithm, dtype: torch.dtype) -> ctypes.CDLL:
    with TemporaryDirectory() as folder:
        options = ["-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC", f"-DLANEWISE_{algorithm.upper()}"]
        source, built = Path(__file__).with_suffix(".cu"), Path(folder, "cub.so")
        subprocess.run(["nvcc", *options, f"-DLANEWISE_KEY={_C_TYPES[dtype]}", source, "-o", built], check=True)
        return ctypes.CDLL(str(built))


def rival(algorithm: Algorithm) -> Rival:
    return Rival(f"cub {algorithm.replace('_', ' ')}", partial(_prepare, algorithm), "gpu", is_compiled=True)


def _prepare(algorithm: Algorithm, keys: torch.Tensor, offsets: torch.Tensor | None = None) -> Callable[[], object]:
    """All memory is allocated beforehand. Indices are int32, and are given rather than counted."""
    run, count = library(algorithm, keys.dtype).run, keys.numel()
    offsets = (torch.arange(0, count + 1, keys.shape[-1], device=keys.device) if offsets is None else offsets).int()
    payload = torch.arange(count * (algorithm == "segmented_pairs"), dtype=torch.int32, device=keys.device)
    arrays, size = (keys, torch.empty_like(keys), payload, torch.empty_like(payload), offsets), ctypes.c_size_t()
    pointers, segments = [ctypes.c_void_p(array.data_ptr()) for array in arrays], len(offsets) - 1
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)

    def call(scratch: torch.Tensor | None) -> object:
        address = ctypes.c_void_p(None if scratch is None else scratch.data_ptr())
        if error := run(address, ctypes.byref(size), *pointers, count, segments, stream):
            raise RuntimeError(f"CUB's {algorithm} sort failed with CUDA error {error}")
        return arrays  # naming them here keeps them alive

    call(None)
    return partial(call, torch.empty(size.value, dtype=torch.uint8, device=keys.device))
