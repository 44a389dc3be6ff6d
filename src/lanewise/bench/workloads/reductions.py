"""Reductions (T1, T2 and T5), scans (T3), dropout (T4) and softmax (M1 and M2), as a user would write them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import lanewise as lw
from lanewise.bench.workload import Call, Case, Input, Sizes, Target, Workload, with_cpu_twin

Shape = tuple[int, ...]
_PEERS = ("torch", "compile", "numpy")
_SEED, _DROPPED = 0x1234_5678_9ABC, 0.1
_CHECKED_DRAWS = 1 << 16


def _is_near(result: Any, exact: Any, slack: Any) -> bool:
    """Within a step of the result's type, and the slack."""
    import torch

    if not result.is_floating_point():
        return bool(result.equal(exact))
    limits = torch.finfo(result.dtype)
    allowed = limits.eps * (exact.abs() + limits.tiny) + slack
    return result.shape == exact.shape and bool(((result - exact).abs() <= allowed).all())


def _widest(x: Any) -> Any:
    return x.double() if x.is_floating_point() else x.long()


def reduction(name: str, shape: Shape, axes: Shape, dtype: str) -> Case:
    axis = axes[0] if len(axes) == 1 else axes

    def is_right(result: Any, _: Any, x: Any) -> bool:
        """Terms that cancel leave an error that goes with their size, not with the sum's."""
        reduce = partial(getattr(type(x), name), dim=axis)
        return _is_near(result, reduce(_widest(x)), 2**-21 * reduce(x.abs().float()))

    return Case(
        [Input(shape, dtype)],
        lambda x: Call(getattr(lw, name), x, axis=axis),
        lambda peer, x: peer.reduce(name, x, axis),
        _PEERS,
        check=is_right if name in ("sum", "mean") else "exact",
        splits=0 not in axes,
    )


def scan(shape: Shape, axis: int, dtype: str) -> Case:
    def is_right(result: Any, _: Any, x: Any) -> bool:
        exact = _widest(x).movedim(axis, -1).contiguous().cumsum(-1).movedim(-1, axis)
        return _is_near(result, exact, 1e-4)

    return Case(
        [Input(shape, dtype)],
        lambda x: Call(lw.cumsum, x, axis=axis),
        lambda _, x: x.cumsum(axis),
        _PEERS,
        check=is_right,
        splits=axis != 0,
    )


@lw.fuse
def _softmax(x: Any) -> Any:
    powers = lw.math.exp(x - lw.math.max(x))
    return powers / lw.math.sum(powers)


def softmax(shape: Shape, dtype: str) -> Case:
    def is_right(result: Any, _: Any, x: Any) -> bool:
        exact = x.float().softmax(-1)
        return _is_near(result, exact, 1e-5 * exact)

    return Case(
        [Input(shape, dtype)],
        partial(Call, _softmax),
        lambda peer, x: peer.softmax(x),
        _PEERS,
        check=is_right,
        splits=True,
    )


@lw.fuse
def _dropout(x: Any, seed: Any, p: Any) -> Any:
    return lw.math.where(lw.math.uniform(seed) < p, 0, x * (1 / (1 - p)))


def _uniform(positions: Any) -> Any:
    """What docs/reductions.md says that `uniform` draws."""
    low = (1 << 32) - 1
    key = [_SEED & low, _SEED >> 32]
    block = positions.astype(np.uint64) // 4
    words = [block & low, block >> 32, block * 0, block * 0]
    for _ in range(10):
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [second >> 32 ^ words[1] ^ key[0], second & low, first >> 32 ^ words[3] ^ key[1], first & low]
        key = [(key[0] + 0x9E3779B9) & low, (key[1] + 0xBB67AE85) & low]
    return ((np.choose(positions % 4, words) >> 9) + 0.5) / 2**23


def _is_dropped_as_drawn(result: Any, _: Any, x: Any) -> bool:
    """Each element is scaled or zero, and a sample of them is whichever its number says."""
    result, scaled = result.flatten(), x.flatten().float() / (1 - _DROPPED)
    sample = np.random.default_rng(0).integers(0, len(result), _CHECKED_DRAWS)
    is_kept = result.new_tensor(_uniform(sample) >= np.float32(_DROPPED))
    return _is_near(result, scaled * (result != 0), 1e-6) and _is_near(result[sample], scaled[sample] * is_kept, 1e-6)


def _sizes(n: Sizes, listed: Shape) -> Shape:
    return n.batch(listed[0]), *map(n, listed[1:])


def _reducing(name: str, listed: Shape, *axes: int) -> Callable[[Sizes], Case]:
    return lambda n: reduction(name, _sizes(n, listed), axes, n.float_type())


def _scanning(listed: Shape, axis: int) -> Callable[[Sizes], Case]:
    return lambda n: scan(_sizes(n, listed), axis, n.dtype("float32", ("bfloat16", "int32")))


def _dropping(n: Sizes) -> Case:
    return Case(
        [Input(_sizes(n, (16384, 8192)), n.float_type())],
        lambda x: Call(_dropout, x, _SEED, _DROPPED),
        lambda peer, x: peer.dropout(x, _DROPPED),
        _PEERS,
        check=_is_dropped_as_drawn,
        splits=True,
    )


def _softmax_rows(id: str, rows: int, length: int, must: float, goal: float) -> list[Workload]:
    def build(n: Sizes) -> Case:
        return softmax(_sizes(n, (rows, length)), n.float_type())

    return with_cpu_twin(id, f"softmax, rows of {length}", build, must, goal)


WORKLOADS = [
    *with_cpu_twin("T1a", "sum of columns", _reducing("sum", (16384, 4096), 0), 1.1, 1),
    *with_cpu_twin("T1b", "sum of rows", _reducing("sum", (16384, 4096), 1), 1.1, 1),
    *with_cpu_twin("T2a", "sum of NCHW by channel", _reducing("sum", (256, 64, 56, 56), 0, 2, 3), 1.3, 1.1),
    *with_cpu_twin("T2b", "sum of 17 columns", _reducing("sum", (1 << 22, 17), 0), 1.3, 1.1),
    *with_cpu_twin("T2c", "sum of rows of 17", _reducing("sum", (1 << 22, 17), 1), 1.3, 1.1),
    *with_cpu_twin("T3a", "cumsum of one array", _scanning((1 << 26,), 0), 1.3, 1.1),
    *with_cpu_twin("T3b", "cumsum of long rows", _scanning((512, 128256), 1), 1.3, 1.1),
    *with_cpu_twin("T3c", "cumsum of columns", _scanning((16384, 4096), 0), 1.3, 1.1),
    *with_cpu_twin("T4", "dropout", _dropping, 1.2, 1.05),
    *with_cpu_twin("T5", "argmax of a batch of logits", _reducing("argmax", (64, 151936), 1), Target(faster=1), 1.5),
    *_softmax_rows("M1a", 262144, 128, 1.12, 1.03),
    *_softmax_rows("M1b", 16384, 4096, 1.12, 1.03),
    *_softmax_rows("M2a", 4096, 32768, 1.3, 1.1),
    *_softmax_rows("M2b", 2048, 50257, 1.3, 1.1),
    *_softmax_rows("M2c", 1024, 128256, 1.3, 1.1),
]
