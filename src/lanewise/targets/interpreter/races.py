"""Finds pairs of accesses that nothing orders, whichever order the interpreter happened to run them in.

For each granule of memory and each kind of access, a stamp says when the last such access was, and by which thread.
If several threads made one with nothing to order them, the stamp's scope widens to the smallest unit that holds them.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from lanewise.core.integers import ceil_divide
from lanewise.targets.interpreter.arithmetic import Array
from lanewise.targets.interpreter.faults import Violation

Kind = Literal["read", "write", "coherent read", "coherent write"]

_CONFLICTS: dict[Kind, tuple[Kind, ...]] = {
    "read": ("write", "coherent write"),
    "write": ("read", "write", "coherent read", "coherent write"),
    "coherent read": ("write",),
    "coherent write": ("read", "write"),
}
_THREAD, _WARP, _BLOCK, _LAUNCH = range(4)
_THREAD_BITS = 32
_THREAD_MASK = (1 << _THREAD_BITS) - 1
_TIME_SHIFT = _THREAD_BITS + 2  # a stamp is time, scope, thread; 0 means never


class Order:
    """What orders a launch's accesses: the time at which each unit last passed each kind of synchronisation."""

    def __init__(self, blocks: int, threads: int, warp_size: int) -> None:
        self.threads, self.warp_size = threads, warp_size
        self.now = 1
        self.barrier, self.fence, self.acquired = np.zeros((3, blocks), np.int64)
        self.warp_barrier = np.zeros((blocks, ceil_divide(threads, warp_size)), np.int64)

    def tick(self) -> int:
        self.now += 1
        return self.now

    def scope(self, first: Array, second: Array) -> Any:
        """The smallest unit that holds both threads."""
        same_warp = first % self.threads // self.warp_size == second % self.threads // self.warp_size
        within_block = np.where(first == second, _THREAD, np.where(same_warp, _WARP, _BLOCK))
        return np.where(first // self.threads == second // self.threads, within_block, _LAUNCH)

    def unordered(self, stamps: Array, threads: Array) -> Any:
        """For each stamp, 0 if it comes before what the thread does now, and else the scope that holds both."""
        time, other = stamps >> _TIME_SHIFT, stamps & _THREAD_MASK
        block, place = np.divmod(threads, self.threads)
        is_before = (stamps == 0) | (
            (time < self.barrier[block]) & (other // self.threads == block) & (stamps >> _THREAD_BITS & 3 < _LAUNCH)
        )
        if is_before.all():
            return np.zeros_like(stamps)
        scope = np.maximum(self.scope(other, threads), stamps >> _THREAD_BITS & 3)
        is_before |= (scope == _WARP) & (time < self.warp_barrier[block, place // self.warp_size])
        # A block publishes by a fence, and another may rely on that once it has made an atomic or coherent access.
        is_before |= (scope == _LAUNCH) & (time < self.fence[other // self.threads]) & (time < self.acquired[block])
        return np.where(is_before, 0, scope)


class Shadow:
    """The stamps of one memory in one launch."""

    def __init__(self, size: int, granule: int, order: Order) -> None:
        self.granule, self.order = granule, order
        self._count = size // granule + 1
        self._stamps: dict[Kind, Array] = {}

    def granules(self, starts: Array, size: int, alignment: int) -> Array:
        """For each access, a row of the granules that it touches."""
        return (starts[:, None] + np.arange(0, size, min(self.granule, alignment))) // self.granule

    def record(self, kind: Kind, granules: Array, threads: Array, changes: Array | None = None) -> None:
        """Note an access, and fail if it races. Two threads may write the same value: see `changes`, one a granule."""
        threads, granules = np.repeat(threads, granules.shape[1]), granules.ravel()
        own = None
        for other in _CONFLICTS[kind]:
            if other in self._stamps and (stamps := self._stamps[other][granules]).any():
                scope = self.order.unordered(stamps, threads)
                if other == kind and changes is not None:
                    own, scope = scope, scope * changes.ravel()
                if scope.any():
                    first = np.flatnonzero(scope)[0]
                    raise Violation(f"race: this {kind} and {self._describe(other, stamps[first])}", threads[first])
        self._stamp(kind, granules, threads, own)

    def _stamp(self, kind: Kind, granules: Array, threads: Array, scope: Array | None) -> None:
        if kind not in self._stamps:
            self._stamps[kind] = np.zeros(self._count, np.int64)
        table, now = self._stamps[kind], self.order.now << _TIME_SHIFT
        if scope is None and (earlier := table[granules]).any():
            scope = self.order.unordered(earlier, threads)
        stamps = now | threads if scope is None else now | scope << _THREAD_BITS | threads
        table[granules] = stamps
        winners = table[granules]
        lost = np.flatnonzero(winners != stamps)
        if lost.size:
            rivals = self.order.scope(winners[lost] & _THREAD_MASK, threads[lost])
            widest = rivals if scope is None else np.maximum(rivals, scope[lost])
            np.maximum.at(table, granules[lost], now | widest << _THREAD_BITS | threads[lost])

    def _describe(self, kind: Kind, stamp: int) -> str:
        block, thread = divmod(int(stamp) & _THREAD_MASK, self.order.threads)
        others = " and others" if stamp >> _THREAD_BITS & 3 else ""
        return f"a {kind} by thread {thread} of block {block}{others} have no barrier between them"
