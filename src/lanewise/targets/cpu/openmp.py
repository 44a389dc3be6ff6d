"""Borrowing torch's OpenMP threads.

They spin for milliseconds after each of torch's operations, so threads of our own would have to fight them for the
cores. On 16 cores of a Xeon, a copy of 4 MB between two of them took 66 us on torch's threads and 220 us on ours.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

_ENTRY_POINTS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads")
_SOFT_PAUSE = 1
_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process


class Team(ctypes.Structure):
    """The `%OpenMp` of openmp.ll. Only the main thread leads: each other would get a whole team of its own."""

    _fields_ = (("entry_points", ctypes.c_void_p * 3), ("leader", ctypes.c_uint64), ("largest", ctypes.c_uint64))
    _was_sought = False

    def borrow(self) -> None:
        """Look for the threads, once torch has been imported."""
        if self._was_sought or sys.platform != "linux" or "torch" not in sys.modules:
            return
        self._was_sought = True
        with suppress(AttributeError, OSError):  # torch was built with another runtime, or there is no /proc
            process = ctypes.CDLL(None)
            dismiss = process.omp_pause_resource_all
            self.entry_points[:] = [ctypes.cast(process[name], ctypes.c_void_p).value for name in _ENTRY_POINTS]
            # GNU's runtime waits for ever for threads that a fork has left behind. So no child uses it, and the team is
            # dismissed before a fork, lest torch's operations hang in the child on our account.
            if not _is_forked():
                os.register_at_fork(before=lambda: dismiss(_SOFT_PAUSE), after_in_child=self._leave)
                self.leader = threading.main_thread().ident

    def _leave(self) -> None:
        self.leader = 0


def _is_forked() -> bool:
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)
