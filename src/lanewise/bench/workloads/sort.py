"""Rows (S), with indices (A), segments and groups (G), one array (N, U) and top-k (K) on a GPU; H11 to H15 on a CPU.

The D rows repeat some of them on skewed keys. Their only rival is Lanewise itself on random keys.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import lanewise as lw
from lanewise.bench import tensors
from lanewise.bench.specialists import cub, flashinfer
from lanewise.bench.workload import Call, Case, Input, Kind, Rival, Sizes, Target, Workload

Build = Callable[[Sizes], Case]
PEERS = ("torch", "numpy", "cupy", "jax")
COMPILED_LENGTH = 128  # torch.compile generates a sort of its own up to here, and beyond calls the eager one
OTHER_LENGTH_ALLOWANCE = 1.5  # times the time a key that the next longer listed row may take


def rows(verb: str, keys: int, listed: int) -> Build:
    def build(n: Sizes) -> Case:
        length = n(listed) if n.is_listed else min(n(listed * 4 // 5), listed)
        return Case(
            [Input((n(keys // listed), length), n.dtype("float32", ["int32"]))],
            lambda x: Call(getattr(lw, verb), x),
            lambda peer, x: getattr(peer, verb)(x),
            (*PEERS, "compile") if length <= COMPILED_LENGTH else PEERS,
            (cub.rival("segmented" if verb == "sort" else "segmented_pairs"),),
            splits=True,
        )

    return build


def _one_array(power: int, dtype: str) -> Build:
    """Signed keys, since torch sorts no wide unsigned ones. They make the same work."""
    return lambda n: Case(
        [Input((n(1 << power),), dtype)],
        lambda x: Call(lw.sort, x),
        lambda peer, x: peer.sort(x),
        PEERS,
        (cub.rival("radix"), cub.rival("merge")),
    )


def _segments(n: Sizes) -> Case:
    count = n(1 << 25)
    lengths = (
        torch.empty(count // 64 + 64).log_normal_(4, 1.5, generator=torch.Generator().manual_seed(count)).long() + 1
    )
    ends = lengths.cumsum(0)
    offsets = torch.cat([torch.tensor([0]), ends[ends < count], torch.tensor([count])])

    def reference(_: object, x: Any, offsets: Any) -> Any:
        segments = torch.repeat_interleave(offsets.diff()).long()
        return x[torch.argsort((segments << 32) + x)]

    return Case(
        [Input((count,), "int32"), Input((len(offsets),), "int32", lambda _: offsets)],
        lambda x, offsets: Call(lw.sort, x, offsets=offsets),
        reference,
        (),
        (cub.rival("segmented"),),
    )


def _groups(power: int, count: int = 256, shift: int = 23) -> Build:
    def formula(peer: Any, x: torch.Tensor) -> Any:
        values, indices = peer.sort_with_indices(x)
        groups = torch.arange(count + 1, dtype=x.dtype, device=x.device)
        return values, indices, torch.searchsorted(values >> shift, groups)

    return lambda n: Case(
        [Input((n(1 << power),), "int32")],
        lambda x: Call(lw.sort_and_group, x, shift=shift, num_groups=count),
        formula,
        ("torch",),
        takes_out=False,
    )


def _top(k: int, count: int, length: int) -> Build:
    def build(n: Sizes) -> Case:
        shape = (n(count), n(length))
        wanted = min(n(k), shape[1])
        return Case(
            [Input(shape)],
            lambda x: Call(lw.topk, x, wanted),
            lambda peer, x: peer.topk(x, wanted),
            ("torch", "numpy", "jax"),
            flashinfer.topk(wanted, shape[1]),
            check=_is_stable_head,
            splits=True,
        )

    return build


def _is_stable_head(result: Any, reference: Any, x: torch.Tensor) -> bool:
    """torch.topk breaks ties as it pleases."""
    order = torch.argsort(x, stable=True, descending=True)[..., : reference[1].shape[-1]]
    return torch.equal(result[0], reference[0]) and torch.equal(result[1], order)


def _random_like(x: torch.Tensor) -> torch.Tensor:
    return tensors.make(Input(tuple(x.shape), str(x.dtype).removeprefix("torch.")), str(x.device))


def _clustered(x: torch.Tensor) -> torch.Tensor:
    """Neighbours that share all but their low 12 bits, and one key in a thousand from anywhere."""
    near = tensors.bits(torch.ones_like(x)) + torch.randint_like(tensors.bits(x), 1 << 12)
    return torch.where(torch.rand(x.shape, device=x.device) < 0.001, _random_like(x), near.view(x.dtype))


SKEWS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "equal": torch.ones_like,
    "five": lambda x: _random_like(x).flatten()[:5][torch.randint(5, x.shape, device=x.device)],
    "sorted": lambda x: _random_like(x).sort().values,
    "reversed": lambda x: _random_like(x).sort(descending=True).values,
    "clustered": _clustered,
}


def _skewed(build: Build, skew: str, n: Sizes) -> Case:
    case = build(n)

    def on_random_keys(keys: torch.Tensor, *others: torch.Tensor) -> Callable[[], object]:
        call = case.call(_random_like(keys), *others)
        out = call.function(*call.arguments, **call.keywords)
        return partial(lw.plan(call.function, *call.arguments, **call.keywords, out=out), call.arguments[0], out=out)

    inputs = [case.inputs[0]._replace(fill=SKEWS[skew]), *case.inputs[1:]]
    return replace(case, inputs=inputs, peers=(), rivals=(Rival("random keys", on_random_keys),))


def _row_workloads() -> Iterator[Workload]:
    # The length; how many times faster than the best peer, and what that comes to in copies on an H100; the goal.
    plain = ((32, 1.5, 1.07, 1.05), (128, 3, 1.14, 1.05), (1024, 5, 2.07, 1.5), (8192, 4.5, 3.56, 2.5))
    indexed = ((32, 1.8, 1.07, 1.05), (128, 3, 1.54, 1.1), (1024, 2.3, 2.75, 1.7), (8192, 2, 5.48, 3))
    for letter, verb, table in (("S", "sort", plain), ("A", "sort_with_indices", indexed)):
        for number, (length, faster, copies, goal) in enumerate(table, 1):
            title, build = f"{verb.replace('_', ' ')}, rows of {length}", rows(verb, 1 << 25, length)
            targets = Target(faster=faster), Target(goal), Target(OTHER_LENGTH_ALLOWANCE * copies)
            yield Workload(f"{letter}{number}", title, "gpu", build, *targets)
    for id, length, must, goal in ("S5", 600, 1.8, 1.4), ("S6", 5000, 3.3, 2.5):  # between powers of two
        targets = Target(must), Target(goal), Target(OTHER_LENGTH_ALLOWANCE * must)
        yield Workload(id, f"sort, rows of {length}", "gpu", rows("sort", 1 << 25, length), *targets)


def _workload(id: str, title: str, build: Build, must: float, goal: float | Target) -> Workload:
    """The numbers are times the best peer's speed."""
    kind: Kind = "cpu" if id.startswith("H") else "gpu"
    goal = goal if isinstance(goal, Target) else Target(faster=goal)
    return Workload(id, title, kind, build, Target(faster=must), goal)


_ON_RANDOM_KEYS = [
    *_row_workloads(),
    _workload("A5", "sort with indices, 64 long rows", rows("sort_with_indices", 64 * 128256, 128256), 1.5, 3),
    _workload("G1", "ragged segments", _segments, 5, 15),
    _workload("G2", "2^16 keys into 256 groups", _groups(16), 1, 5),
    _workload("G3", "2^24 keys into 256 groups", _groups(24), 1, 2),
    _workload("N12", "2^12 32-bit integers", _one_array(12, "int32"), 1, 1.5),
    _workload("N16", "2^16 32-bit integers", _one_array(16, "int32"), 1.5, 2.5),
    _workload("N20", "2^20 32-bit integers", _one_array(20, "int32"), 1, 1.5),
    _workload("N24", "2^24 32-bit integers", _one_array(24, "int32"), 0.85, 1.25),
    _workload("N28", "2^28 32-bit integers", _one_array(28, "int32"), 0.85, 1.25),
    _workload("U16", "2^16 64-bit integers", _one_array(16, "int64"), 2, 3),
    _workload("U24", "2^24 64-bit integers", _one_array(24, "int64"), 1, 2),
    _workload("K1", "top 50 of a batch of logits", _top(50, 64, 128256), 4, 8),
    _workload("K2", "top 50 of one row of logits", _top(50, 1, 128256), 5, 10),
    _workload("K3", "top 8 experts of 256", _top(8, 65536, 256), 8, Target(1.3)),
    _workload("K4", "top 2048 of 65536", _top(2048, 1024, 65536), 3, Target(1.7)),
    _workload("K5", "top 1024 of 2^26", _top(1024, 1, 1 << 26), 6, Target(1.3)),
    _workload("H11", "sort, rows of 32", rows("sort", 1 << 22, 32), 3.5, 6),
    _workload("H12", "sort, rows of 1024", rows("sort", 1 << 22, 1024), 1.2, 2.5),
    _workload("H13a", "stable argsort, rows of 32", rows("argsort", 1 << 22, 32), 4, 10),
    _workload("H13b", "stable argsort, rows of 1024", rows("argsort", 1 << 22, 1024), 4, 10),
    _workload("H14", "2^24 32-bit integers", _one_array(24, "int32"), 1, 2),
    _workload("H15", "top 50 of a batch of logits", _top(50, 64, 128256), 2.5, Target(2)),
]
# A network does the same work on any keys, so one row stands for all that use nothing else.
_SKEWED_IDS = ("A4", "A5", "G1", "N20", "N24", "U24", "K1", "K2", "K3", "K4", "K5", "H12", "H14", "H15")

WORKLOADS = _ON_RANDOM_KEYS + [
    Workload(
        f"D-{each.id}-{skew}", f"{each.id}, {skew}", each.kind, partial(_skewed, each.build, skew), Target(faster=0.5)
    )
    for each in _ON_RANDOM_KEYS
    if each.id in _SKEWED_IDS
    for skew in SKEWS
]
