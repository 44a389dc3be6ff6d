"""The path of every call: read the operands, look the signature up, run."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from lanewise.arrays.library import Signature
from lanewise.arrays.reading import read_all
from lanewise.core.errors import ArrayError
from lanewise.ops.choice import host_device_name
from lanewise.ops.job import Operation
from lanewise.ops.prepared import Prepared

# The operation, its options and its operands. Options shape the plan: they are hashable, and compared at each call.
# Operands are arrays, numbers, None, and lists, tuples and Bundles of these. Results follow the first array's library.
# `out`, if the operation takes it, is the last.
Call: TypeAlias = tuple[Operation, tuple[Hashable, ...], tuple[Any, ...]]

# The cache is bounded by the arrays in its signatures, since a prepared call holds about 3 KB for each.
MAX_CACHED_ARRAYS = 1 << 14


class _Cache(dict[Hashable, Prepared]):
    """The oldest entries go first, so that a hit has nothing to update. Each step is atomic, so there is no lock."""

    def __init__(self) -> None:
        self.arrays = 0
        self._order: deque[Hashable] = deque()

    def __missing__(self, key: Any) -> Prepared:
        prepared = Prepared(*key)
        with suppress(IndexError):  # another thread took the last
            while self.arrays > MAX_CACHED_ARRAYS:
                self._count(-len(self.pop(self._order.popleft()).job.geometries))
        kept = self.setdefault(key, prepared)
        if kept is prepared:
            self._order.append(key)
            self._count(len(prepared.job.geometries))
        return kept

    def clear(self) -> None:
        super().clear()
        self._order.clear()
        self.arrays = 0

    def _count(self, change: int) -> None:
        self.arrays += change


_cache = _Cache()


def run(call: Call) -> Any:
    operation, options, operands = call
    addresses: list[Any] = []
    numbers: list[Any] = []
    try:
        signature = read_all(operands, addresses, numbers)
    except RecursionError:
        raise ArrayError("an operand is a list that contains itself, or is nested too deeply") from None
    if not addresses and any(isinstance(operand, np.generic) for operand in operands):
        return run((operation, options, tuple([np.asarray(x) if isinstance(x, np.generic) else x for x in operands])))
    try:
        prepared = _cache[operation, options, signature]
    except TypeError:
        _check_hashable(options)
        raise
    name = host_device_name() if prepared.is_host else None
    return prepared.run(name, prepared.find_first(operands), operands[-1], addresses, numbers)


def prepare(operation: Operation, options: tuple[Hashable, ...], signature: Signature) -> Prepared:
    _check_hashable(options)
    return _cache[operation, options, signature]


def _check_hashable(options: tuple[Hashable, ...]) -> None:
    for option in options:
        try:
            hash(option)
        except TypeError:
            raise ArrayError(f"{option!r:.60} is not a valid name, type, layout or flag") from None
