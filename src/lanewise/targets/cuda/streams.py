"""Ordering a call whose arrays are not all worked on in the stream that it is launched in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as api

from lanewise.targets.cuda.driver import call, inside
from lanewise.targets.device import OtherStreams, Runner

_NOT_CAPTURING = api.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


def ordered(runner: Runner, others: OtherStreams, context: Any) -> Runner:
    """The launches follow what the other streams have queued, and precede what they queue next."""

    def run(addresses: Sequence[Any], numbers: Sequence[float], stream: Any) -> None:
        streams = {find(None) for find in others.finders} - {stream}
        if not (streams or others.has_unknown):
            return runner(addresses, numbers, stream)
        with inside(context):
            # A capture may wait for nothing outside it. Whoever launches the graph orders it.
            if any(call("cuStreamIsCapturing", each) != _NOT_CAPTURING for each in (stream, *streams) if each):
                return runner(addresses, numbers, stream)
            for other in streams:
                _make_wait(stream, other)
            runner(addresses, numbers, stream)
            for other in streams:
                _make_wait(other, stream)
            if others.has_unknown:
                call("cuStreamSynchronize", stream)

    return run


def _make_wait(later: int, earlier: int) -> None:
    event = call("cuEventCreate", api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    try:
        call("cuEventRecord", event, earlier)
        call("cuStreamWaitEvent", later, event, 0)
    finally:
        api.cuEventDestroy(event)
