"""Makes a case's inputs, and looks into results."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
import torch

import lanewise as lw
from lanewise.bench.workload import Input

_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_POISON = 0x5A


def empty_bytes(size: int, place: str) -> torch.Tensor:
    if place != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=place)
    # NumPy asks for huge pages and torch does not; all contenders get the better memory.
    buffer = np.empty(size + 64, np.uint8)
    return torch.from_numpy(buffer[-buffer.ctypes.data % 64 :][:size])


def make(wanted: Input, place: str, offset: int = 0, *, is_filled: bool = True) -> torch.Tensor:
    dtype: torch.dtype = getattr(torch, wanted.dtype)
    flat = empty_bytes((prod(wanted.shape) + offset) * dtype.itemsize, place).view(dtype)
    x = flat[offset:].view(wanted.shape)
    if callable(wanted.fill):
        return x.copy_(wanted.fill(x))
    if not is_filled:
        return x
    if wanted.fill == "positive":
        return x.uniform_(0.01, 0.05)
    if dtype.is_floating_point:
        return x.normal_() if dtype.itemsize > 1 else x.copy_(torch.randn(x.shape, device=place))
    flat.view(torch.uint8).random_(0, 2 if dtype == torch.bool else 256)
    return x


def leaves(result: Any) -> Iterator[torch.Tensor]:
    """The torch tensors that hold a result."""
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, lw.Tensor):
        yield from leaves(result.data)
    elif isinstance(result, tuple | list):
        for part in result:
            yield from leaves(part)
    elif result is not None and hasattr(result, "scales"):
        yield from leaves((result.data, result.scales, result.tensor_scale))


def byte_count(result: Any) -> int:
    return sum(x.numel() * x.element_size() for x in leaves(result))


def bits(x: torch.Tensor) -> torch.Tensor:
    return x.view(_SAME_WIDTH[x.element_size()])


def poison(result: Any) -> None:
    for x in leaves(result):
        bits(x).fill_(_POISON)


def matches(result: Any, reference: Any, is_exact: bool) -> bool:
    ours, theirs = list(leaves(result)), list(leaves(reference))
    return len(ours) == len(theirs) and all(_matches(*pair, is_exact) for pair in zip(ours, theirs))


def _matches(ours: torch.Tensor, theirs: torch.Tensor, is_exact: bool) -> bool:
    if ours.dtype not in (theirs.dtype, torch.uint8) or byte_count(ours) != byte_count(theirs):
        return False
    ours, theirs = ours.reshape(-1).view(theirs.dtype), theirs.reshape(-1)
    if torch.equal(bits(ours), bits(theirs)):
        return True
    if is_exact:
        # Equal values may differ in the sign of a zero, which a sort may leave in either order.
        return theirs.is_floating_point() and torch.equal(ours.double(), theirs.double())
    if not theirs.is_floating_point():
        return torch.allclose(ours.float(), theirs.float(), rtol=0, atol=1)
    # The floor of 1e-5 is for the reference, which cancels in f32 in the tails of GELU.
    limits = torch.finfo(theirs.dtype)
    return torch.allclose(ours.float(), theirs.float(), max(limits.eps, 1e-5), max(limits.tiny * limits.eps, 1e-5))
