"""The frameworks that Lanewise is timed against, behind the few verbs in which a workload's formula is written."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module
from typing import Any

import ml_dtypes
import numpy as np
import torch

from lanewise.bench.workload import Case


class Peer:
    """The verbs in NumPy's spelling. What all frameworks spell alike is taken from `xp`, the framework's module."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    def prepare(self, case: Case, inputs: Sequence[torch.Tensor]) -> Callable[[], object]:
        """The call to time, on the same memory."""
        return partial(case.formula, self, *map(self.adopt, inputs))

    def adopt(self, x: torch.Tensor) -> Any:
        return self.xp.from_dlpack(x)

    def dense(self, x: Any) -> Any:
        return self.xp.array(x, order="C")

    def transposed(self, x: Any, axes: Sequence[int]) -> Any:
        return x.transpose(axes)

    def permute(self, x: Any, axes: Sequence[int]) -> Any:
        return self.dense(self.transposed(x, axes))

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(getattr(ml_dtypes, dtype, dtype))

    def pad(self, x: Any, axis: int, count: int) -> Any:
        return self.xp.pad(x, [(0, count * (each == axis)) for each in range(x.ndim)]) if count else x

    def function(self, name: str, x: Any) -> Any:
        """One of torch.nn.functional's, with its defaults."""
        return {"relu": lambda: self.xp.maximum(x, 0), "tanh": lambda: self.xp.tanh(x)}[name]()

    def gelu_tanh_backward(self, gradient: Any, x: Any) -> Any:
        raise NotImplementedError

    def softmax(self, x: Any) -> Any:
        powers = self.xp.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    def dropout(self, x: Any, p: float) -> Any:
        return x * (self.xp.random.default_rng(0).random(x.shape, "float32") >= p) * x.dtype.type(1 / (1 - p))

    def reduce(self, name: str, x: Any, axes: Any) -> Any:
        """One of NumPy's, by its name."""
        return getattr(self.xp, name)(x, axes)

    def sort(self, x: Any) -> Any:
        return self.xp.sort(x, axis=-1)

    def argsort(self, x: Any) -> Any:
        return self.xp.argsort(x, axis=-1, kind="stable")

    def sort_with_indices(self, x: Any) -> Any:
        indices = self.argsort(x)
        return self.xp.take_along_axis(x, indices, -1), indices

    def topk(self, x: Any, k: int) -> Any:
        chosen = self.xp.argpartition(x, -k, axis=-1)[..., -k:]
        values, order = self.sort_with_indices(self.xp.take_along_axis(x, chosen, -1))
        return values[..., ::-1], self.xp.take_along_axis(chosen, order, -1)[..., ::-1]


@cache
def thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(torch.get_num_threads())


class NumPy(Peer):
    def adopt(self, x: torch.Tensor) -> Any:
        name = str(x.dtype).removeprefix("torch.")
        return x.view(torch.uint8).numpy().view(getattr(ml_dtypes, name, name))

    def prepare(self, case: Case, inputs: Sequence[torch.Tensor]) -> Callable[[], object]:
        """The pieces' results are not even joined, so this flatters NumPy."""
        arrays = [self.adopt(x) for x in inputs]
        count = min(torch.get_num_threads(), len(arrays[0]))
        if not case.splits or count == 1:
            return partial(case.formula, self, *arrays)
        pieces = [np.array_split(x, count) if len(x) == len(arrays[0]) else [x] * count for x in arrays]
        return lambda: list(thread_pool().map(partial(case.formula, self), *pieces))


class CuPy(Peer):
    def adopt(self, x: torch.Tensor) -> Any:
        """CuPy lacks bfloat16, and is a peer only where float16 makes the same work."""
        return self.xp.from_dlpack(x.view(torch.float16) if x.dtype == torch.bfloat16 else x)

    def argsort(self, x: Any) -> Any:
        return self.xp.argsort(x, axis=-1)  # always stable


class Torch(Peer):
    def adopt(self, x: torch.Tensor) -> Any:
        return x

    def dense(self, x: Any) -> Any:
        return x.clone(memory_format=torch.contiguous_format)

    def transposed(self, x: Any, axes: Sequence[int]) -> Any:
        return x.permute(axes)

    def cast(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(torch, dtype))

    def pad(self, x: Any, axis: int, count: int) -> Any:
        return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, count)) if count else x

    def function(self, name: str, x: Any) -> Any:
        return getattr(torch.nn.functional, name)(x)

    def gelu_tanh_backward(self, gradient: Any, x: Any) -> Any:
        return torch.ops.aten.gelu_backward(gradient, x, approximate="tanh")

    def softmax(self, x: Any) -> Any:
        return x.softmax(-1)

    def dropout(self, x: Any, p: float) -> Any:
        return torch.nn.functional.dropout(x, p)

    def reduce(self, name: str, x: Any, axes: Any) -> Any:
        return getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))(x, axes)

    def sort(self, x: Any) -> Any:
        return torch.sort(x).values

    def argsort(self, x: Any) -> Any:
        return torch.argsort(x, stable=True)

    def sort_with_indices(self, x: Any) -> Any:
        return tuple(torch.sort(x, stable=True))

    def topk(self, x: Any, k: int) -> Any:
        return tuple(torch.topk(x, k))


class CompiledTorch(Torch):
    def prepare(self, case: Case, inputs: Sequence[torch.Tensor]) -> Callable[[], object]:
        torch.compiler.reset()
        return partial(torch.compile(lambda *arrays: case.formula(self, *arrays), dynamic=False), *inputs)


class Jax(Peer):
    def __init__(self, xp: Any) -> None:
        super().__init__(xp)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of the GPU from torch
        self.jax = import_module("jax")
        self.jax.config.update("jax_enable_x64", True)  # or it would sort 64-bit keys as 32-bit ones

    def prepare(self, case: Case, inputs: Sequence[torch.Tensor]) -> Callable[[], object]:
        # A copy, since XLA takes only aligned memory.
        arrays = [self.adopt(x.clone()) for x in inputs]
        return partial(self.jax.jit(partial(case.formula, self)), *arrays)

    def dense(self, x: Any) -> Any:
        return x

    def function(self, name: str, x: Any) -> Any:
        return self.jax.nn.gelu(x, approximate=False) if name == "gelu" else getattr(self.jax.nn, name)(x)

    def gelu_tanh_backward(self, gradient: Any, x: Any) -> Any:
        return self.jax.vjp(self.jax.nn.gelu, x)[1](gradient)[0]

    def sort(self, x: Any) -> Any:
        return self.xp.sort(x, axis=-1, stable=False)

    def argsort(self, x: Any) -> Any:
        return self.sort_with_indices(x)[1]

    def sort_with_indices(self, x: Any) -> Any:
        return self.jax.lax.sort_key_val(x, self.jax.lax.broadcasted_iota("int32", x.shape, x.ndim - 1))

    def topk(self, x: Any, k: int) -> Any:
        return self.jax.lax.top_k(x, k)


_PEERS = {
    "numpy": (NumPy, "numpy"),
    "cupy": (CuPy, "cupy"),
    "torch": (Torch, "torch"),
    "compile": (CompiledTorch, "torch"),
    "jax": (Jax, "jax.numpy"),
}
EAGER = {"cpu": ("numpy", "torch"), "cuda": ("torch", "cupy")}
COMPILED = {"cpu": (), "cuda": ("compile", "jax")}


@cache
def peer(name: str) -> Peer:
    kind, module = _PEERS[name]
    return kind(import_module(module))
