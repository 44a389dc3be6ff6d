"""CUB's sorts as rivals. nvcc builds each the first time that it is timed, which takes about ten seconds."""

from __future__ import annotations

import ctypes
import subprocess
from collections.abc import Callable
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch
from platformdirs import user_cache_path

from lanewise.bench.workload import Rival

Algorithm = Literal["radix", "merge", "segmented", "segmented_pairs"]
_C_TYPES = {torch.float32: "float", torch.int32: "int", torch.int64: "int64_t"}


@cache
def library(algorithm: Algorithm, dtype: torch.dtype) -> ctypes.CDLL:
    """nvcc takes a quarter of a minute over each, so what it builds is kept."""
    source, (major, minor) = Path(__file__).with_suffix(".cu"), torch.cuda.get_device_capability()
    options = ["-O3", f"-arch=sm_{major}{minor}", "-shared", "-Xcompiler=-fPIC", f"-DLANEWISE_{algorithm.upper()}"]
    options.append(f"-DLANEWISE_KEY={_C_TYPES[dtype]}")
    version = subprocess.run(["nvcc", "--version"], check=True, capture_output=True).stdout
    digest = sha256(source.read_bytes() + version + " ".join(options).encode()).hexdigest()
    kept = user_cache_path("lanewise-bench", ensure_exists=True) / f"cub-{digest[:32]}.so"
    if not kept.exists():
        with TemporaryDirectory(dir=kept.parent) as folder:
            subprocess.run(["nvcc", *options, source, "-o", built := Path(folder, "cub.so")], check=True)
            built.replace(kept)
    return ctypes.CDLL(str(kept))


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
