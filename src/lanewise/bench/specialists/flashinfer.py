"""FlashInfer's top-k, in order like ours. The targets of top-k are set against the frameworks, so it decides none."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch

from lanewise.bench.workload import Rival

_LONGEST_ROW = 1 << 22  # with 0.7.8, runs that gave it a row of 2^26 did not end


def topk(k: int, length: int) -> tuple[Rival, ...]:
    """Its deterministic mode orders the winners in its own kernel, and the other has torch do it."""
    return tuple(
        Rival(name, partial(_prepare, k, mode), "gpu", is_compiled=True, is_checked=True, sets_target=False)
        for name, mode in (("flashinfer", False), ("flashinfer deterministic", True))
        if length <= _LONGEST_ROW
    )


def _prepare(k: int, is_deterministic: bool, x: torch.Tensor) -> Callable[[], object]:
    return partial(import_module("flashinfer").top_k, x, k, sorted=True, deterministic=is_deterministic)
