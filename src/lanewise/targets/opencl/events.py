"""The events of pyopencl's arrays, which order their uses across queues."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import pyopencl as cl


class History:
    """What a call must wait for. Neighbouring arrays mostly have the same events, and are then treated together."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self._sharers = [(events[:], list(same)) for events, same in groupby(arrays, attrgetter("events"))]
        self.events = list({id(event): event for events, _ in self._sharers for event in events}.values())

    def add(self, latest: list[Any]) -> None:
        """`latest` holds the call's own event. It comes after all the others, and so takes their place.

        Lists that only grew would cost each call a dozen events an array, and `add_event` waits for the oldest. But an
        event that keeps a transfer's host memory alive waits when it is dropped, so such a one is left to pyopencl.
        """
        for awaited, arrays in self._sharers:
            may_drop = all([type(event) is cl.Event for event in awaited])
            for array in arrays:
                if may_drop and array.events == awaited:  # else another thread has added one, or a view shares them
                    array.events[:] = latest
                elif array.events != latest:
                    array.add_event(*latest)
