"""How a broken kernel is reported."""

from __future__ import annotations

from lanewise.core.errors import LanewiseError


class KernelError(LanewiseError, RuntimeError):
    """A kernel did something to which the IR gives no meaning. That is a fault in Lanewise, not in the call."""


class Violation(Exception):
    """A broken rule, before the kernel and the instruction are known. `thread` counts through the whole launch."""

    def __init__(self, reason: str, thread: int) -> None:
        super().__init__(reason)
        self.thread = int(thread)
