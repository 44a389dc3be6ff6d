"""A sort of f32 at each row length (L), from a few keys to one array, which is drawn as keys per second."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from lanewise.bench.workload import Case, Kind, Sizes, Target, Workload
from lanewise.bench.workloads.sort import rows

KEYS: dict[Kind, int] = {"gpu": 1 << 25, "cpu": 1 << 22}
# Powers of two suit a network best, and the lengths just past them worst.
LENGTHS = [(1 << power) + power % 2 for power in range(2, 18)] + [1 << 18, 1 << 20, 1 << 22, 1 << 25]


def _build(keys: int, length: int, n: Sizes) -> Case:
    return replace(rows("sort", keys, length)(n), peers=("torch", "numpy", "cupy"), rivals=())


WORKLOADS = [
    Workload(f"L{length}", f"sort, rows of {length}", kind, partial(_build, keys, length), Target(faster=1))
    for kind, keys in KEYS.items()
    for length in LENGTHS
    if length <= keys
]
