"""cuTENSOR's permutation. The loader must be able to find libcutensor.so.2."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import c_int32, c_int64, c_uint64, c_void_p
from functools import cache, partial
from math import gcd

import torch

from lanewise.bench.specialists.binding import Library, c_array
from lanewise.bench.workload import Rival

# cudaDataType_t, and the type to compute in. It has no permutation of bytes.
_TYPES = {torch.float32: (0, "32F"), torch.float16: (2, "16F"), torch.bfloat16: (14, "16BF")}
_IDENTITY, _DEFAULT_ALGORITHM, _NO_COMPILING = 1, -1, 0


@cache
def _open() -> tuple[Library, c_void_p]:
    library = Library("libcutensor.so.2", "cutensor")
    return library, library.create("Create")


def permutation(axes: Sequence[int], dtype: str) -> tuple[Rival, ...]:
    rival = Rival("cutensor", partial(_prepare, axes), "gpu", is_compiled=True, is_checked=True)
    return (rival,) if getattr(torch, dtype) in _TYPES else ()


def _prepare(axes: Sequence[int], x: torch.Tensor) -> Callable[[], object]:
    (library, handle), (code, arithmetic) = _open(), _TYPES[x.dtype]
    out = x.new_empty([x.shape[axis] for axis in axes])

    def create(name: str, *arguments: object) -> c_void_p:
        return library.create(f"Create{name}", handle, *arguments, position=1)

    def described(array: torch.Tensor, modes: Sequence[int]) -> tuple[object, object]:
        # Its habit is the fastest mode first.
        extents, strides = (c_array(c_int64, entries[::-1]) for entries in (array.shape, array.stride()))
        descriptor = create("TensorDescriptor", array.ndim, extents, strides, code, gcd(array.data_ptr(), 256))
        return descriptor, c_array(c_int32, modes[::-1])

    compute = c_void_p.in_dll(library.symbols, f"CUTENSOR_COMPUTE_DESC_{arithmetic}")
    operation = create("Permutation", *described(x, range(x.ndim)), _IDENTITY, *described(out, axes), compute)
    plan = create("Plan", operation, create("PlanPreference", _DEFAULT_ALGORITHM, _NO_COMPILING), c_uint64(0))
    arrays = torch.ones(1, dtype=x.dtype), x, out  # the factor is on the host, in the type that it computes in
    pointers = [c_void_p(each) for each in (*(a.data_ptr() for a in arrays), torch.cuda.current_stream().cuda_stream)]

    def call() -> object:
        library.call("Permute", handle, plan, *pointers)
        return arrays[-1]

    return call
