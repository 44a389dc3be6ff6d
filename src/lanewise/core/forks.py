"""Keeps a fork out of the slow steps of a call: importing, planning, compiling and loading.

A child has only the thread that forked. A lock that another thread held at that moment, such as LLVM's or that of a
half-imported module, stays held for ever. So a fork waits until no other thread is in such a step.
"""

from __future__ import annotations

# Handlers run before a fork in the reverse order of their registration. That of `logging` takes a lock which a step may
# need, so it must be registered first.
import logging  # noqa: F401
import os
import sys
import time
from collections.abc import Callable
from functools import wraps
from threading import RLock, get_ident
from typing import ParamSpec, TypeVar

# A step may be waiting for the very thread that forks, so the wait has an end. It is longer than the slowest compile.
LONGEST_WAIT_SECONDS = 30

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_busy_threads: set[int] = set()
_entrance = RLock()  # a fork holds it, so that no new step begins


def delays_forks(step: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Any number of threads may be in such functions at once. One must not wait for another thread to enter one."""

    @wraps(step)
    def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        thread = get_ident()
        if thread in _busy_threads:
            return step(*args, **kwargs)
        try:
            with _entrance:
                _busy_threads.add(thread)
            return step(*args, **kwargs)
        finally:
            _busy_threads.discard(thread)

    return guarded


def _before_fork() -> None:
    _entrance.acquire()
    deadline = time.monotonic() + LONGEST_WAIT_SECONDS
    while _busy_threads - {get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)


def _in_child() -> None:
    _busy_threads.intersection_update({get_ident()})
    _entrance.release()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_entrance.release, after_in_child=_in_child)
