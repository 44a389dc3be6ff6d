"""Ordering a call whose arrays are not all worked on in the stream that it is launched in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lanewise.core.errors import DeviceError
from lanewise.targets.cuda.driver import CU, ask, call, inside
from lanewise.targets.device import OtherStreams, Runner


def ordered(runner: Runner, others: OtherStreams, context: int) -> Runner:
    """The launches follow what the other streams have queued, and precede what they queue next."""

    def run(addresses: Sequence[Any], numbers: Sequence[float], stream: Any) -> None:
        streams = {find(None) for find in others.finders} - {stream}
        if not (streams or others.has_unknown):
            return runner(addresses, numbers, stream)
        with inside(context):
            captured = {each for each in (stream, *streams) if each and ask("cuStreamIsCapturing", each, at=1)}
            if captured and stream not in captured:
                raise DeviceError(
                    "a graph is being captured, but not in the stream of the first array's library, so it would lack "
                    "this call; make the capturing stream the current one of both libraries"
                )
            if captured:  # work outside a capture runs now, and so before any replay
                streams &= captured
            for other in streams:
                _make_wait(stream, other)
            runner(addresses, numbers, stream)
            for other in streams:
                _make_wait(other, stream)
            if others.has_unknown and not captured:
                call("cuStreamSynchronize", stream)

    return run


def _make_wait(later: int, earlier: int) -> None:
    event = ask("cuEventCreate", CU.EVENT_DISABLE_TIMING)
    try:
        call("cuEventRecord", event, earlier)
        call("cuStreamWaitEvent", later, event, 0)
    finally:
        call("cuEventDestroy", event)
