"""Shields the steps that make a kernel from the state of the process that they run in.

A thread's floating-point modes belong to whoever set them last: XLA flushes subnormals to zero while it runs a
callback, and so does `torch.set_flush_denormal(True)`. Python, NumPy and the compilers all obey them, so a constant
that was worked out under them would be wrong, and would stay so in the caches.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps

from lanewise.core.forks import Parameters, Result, delays_forks
from lanewise.targets import native


@cache
def mode_switches() -> tuple[Callable[[], int], Callable[[int], None]]:
    """The first gives this thread IEEE's default modes. The second takes its result, and puts the earlier ones back."""
    return native.builtin("enter_modes"), native.builtin("leave_modes")


def in_default_float_modes(step: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Threads that the step starts inherit the default modes."""

    @wraps(step)
    def shielded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        enter, leave = mode_switches()
        earlier = enter()
        try:
            return step(*args, **kwargs)
        finally:
            leave(earlier)

    return shielded


def isolated(step: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For what traces, plans, compiles or loads: it runs in the default modes, and no fork cuts it short."""
    return delays_forks(in_default_float_modes(step))
