"""Counts what a GPU's memories would have to do, so that a kernel's access pattern can be tested without one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from lanewise.core.traits import SECTOR_BYTES
from lanewise.targets.interpreter.arithmetic import Array

_BANKS = 32
_BANK_BYTES = 4


@dataclass
class Traffic:
    """Totals over all requests. A request is one instruction of one warp."""

    bytes_read: int = 0  # of global memory, as the threads asked
    bytes_written: int = 0
    sectors_read: int = 0  # the different sectors of each request, summed
    sectors_written: int = 0
    shared_passes: int = 0  # what shared memory would need if no two words shared a bank
    bank_conflicts: int = 0  # the passes beyond those

    def add_global(self, starts: Array, size: int, requests: Array, is_write: bool) -> None:
        offsets = np.array([*range(0, size, SECTOR_BYTES), size - 1])
        sectors = np.unique(requests[:, None] << 32 | (starts[:, None] + offsets) // SECTOR_BYTES).size
        if is_write:
            self.bytes_written += starts.size * size
            self.sectors_written += sectors
        else:
            self.bytes_read += starts.size * size
            self.sectors_read += sectors

    def add_shared(self, starts: Array, size: int, requests: Array, lanes: Array) -> None:
        """Wide accesses are served as many lanes at a time as fill the banks once."""
        words_each = max(size // _BANK_BYTES, 1)
        passes = requests * _BANKS + lanes // max(_BANKS // words_each, 1)
        words = np.unique(passes[:, None] << 32 | starts[:, None] // _BANK_BYTES + np.arange(words_each))
        banks, loads = np.unique((words >> 32) * _BANKS + words % _BANKS, return_counts=True)
        _, firsts = np.unique(banks // _BANKS, return_index=True)
        self.shared_passes += firsts.size
        self.bank_conflicts += int(np.maximum.reduceat(loads, firsts).sum()) - firsts.size


current_traffic: ContextVar[Traffic | None] = ContextVar("traffic", default=None)


@contextmanager
def counting() -> Iterator[Traffic]:
    """Count the accesses of all that the interpreter runs inside."""
    traffic = Traffic()
    token = current_traffic.set(traffic)
    try:
        yield traffic
    finally:
        current_traffic.reset(token)
