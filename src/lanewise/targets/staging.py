"""Which bytes of host arrays a device with memory of its own must fetch and give back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lanewise.core.integers import round_up
from lanewise.targets.device import Footprint

Span = tuple[int, int]  # host addresses, from and up to


class Region(NamedTuple):
    """A stretch of host memory that gets one allocation, so that slots which overlap on the host still do."""

    start: int  # rounded outwards to the alignment, like `stop`; only the spans may be copied
    stop: int
    slots: list[int]  # the address of each on the device is the allocation's, plus its own less `start`
    uploads: list[Span]
    downloads: list[Span]

    @property
    def size(self) -> int:
        return self.stop - self.start


def regions(addresses: Sequence[int], footprints: Sequence[Footprint], alignment: int = 64) -> list[Region]:
    """Group the slots of one call. Those that touch nothing are in no region. A kernel sees an address modulo 64."""
    spans = {
        slot: (address + footprint.start, address + footprint.stop)
        for slot, (address, footprint) in enumerate(zip(addresses, footprints))
        if footprint.stop > footprint.start
    }
    groups: list[tuple[int, int, list[int]]] = []
    for slot in sorted(spans, key=spans.__getitem__):
        start, stop = spans[slot][0] & -alignment, round_up(spans[slot][1], alignment)
        slots: list[int] = []
        if groups and start < groups[-1][1]:
            start, earlier_stop, slots = groups.pop()
            stop = max(stop, earlier_stop)
        slots.append(slot)
        groups.append((start, stop, slots))
    return [
        Region(
            start,
            stop,
            slots,
            # An output with gaps comes back whole, so its gaps must make the trip too.
            _merged(spans[slot] for slot in slots if footprints[slot].is_read or not footprints[slot].is_filled),
            _merged(spans[slot] for slot in slots if footprints[slot].is_written),
        )
        for start, stop, slots in groups
    ]


def _merged(spans: Iterable[Span]) -> list[Span]:
    """The union of spans that come in order of their starts."""
    merged: list[Span] = []
    for start, stop in spans:
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return merged
