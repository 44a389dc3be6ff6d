"""An output may be the very view that an input is, or share no byte with it. Anything between has no one meaning."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lanewise.arrays.numpy_arrays import array_at
from lanewise.core.errors import OverlapError
from lanewise.core.view import APART, Aliases, View
from lanewise.ops.job import Result, placement
from lanewise.runtime.separation import Separation

# Whether two strided views meet is NP-hard in general. Slices of real arrays take a few steps; this many take 10 ms.
MAX_WORK = 100_000
# Up to this many pairs of an output and another array are each tested. Beyond, sorting the spans is cheaper.
MOST_PAIRS = 256
REMEMBERED_PAIRS = 4096
_ORIGIN = 1 << 60  # where the stand-ins of `_stand_in` pretend to lie

# An output's slot, another slot, and between which distances of the second address from the first their spans meet.
Pair = tuple[int, int, int, int]


class OverlapCheck:
    """The check for one signature, to be called with each call's addresses."""

    def __init__(
        self, views: Sequence[View], spans: Sequence[tuple[int, int]], names: Sequence[str], outputs: Sequence[Result]
    ) -> None:
        self._views, self._spans, self._names = views, spans, names
        self._outputs = {output.view.slot: output for output in outputs}
        self._cleared: dict[tuple[int, int, int], Aliases] = {}
        self._slots = [view.slot for view in views if spans[view.slot][0] < spans[view.slot][1]]
        written = [slot for slot in self._slots if slot in self._outputs]
        for slot in written:
            if _meets_itself(views[slot]):
                raise OverlapError(f"elements of {names[slot]} share memory with each other, as a broadcast view's do")
        self.pairs = None
        self._separation: Separation | None = None
        if len(written) * len(self._slots) <= MOST_PAIRS:
            self.pairs = [self._pair(slot, other) for slot in written for other in self._slots if other != slot]

    def check(self, addresses: Sequence[int]) -> Aliases:
        """Each (output slot, input slot) that are one view."""
        if (separation := self._separation) and separation.holds(addresses):
            return separation.aliases
        in_place: list[tuple[int, int]] = []
        for slot, other, low, high in self._neighbours(addresses) if self.pairs is None else self.pairs:
            if low < addresses[other] - addresses[slot] < high:
                case = slot, other, addresses[other] - addresses[slot]
                found = self._cleared.get(case)
                in_place += self._clear(*case) if found is None else found
        aliases = frozenset(in_place) if in_place else APART
        if self.pairs is None:
            self._separation = Separation(addresses, self._spans, self._outputs, aliases)
        return aliases

    def _pair(self, slot: int, other: int) -> Pair:
        (start, stop), (other_start, other_stop) = self._spans[slot], self._spans[other]
        return slot, other, start - other_stop, stop - other_start

    def _neighbours(self, addresses: Sequence[int]) -> Iterator[Pair]:
        """Each output with each other array whose span meets its own."""
        # The ends and slots of earlier spans. Inputs are kept apart, since any number of them may meet each other.
        inputs: list[tuple[int, int]] = []
        outputs: list[tuple[int, int]] = []
        for start, slot in sorted([(addresses[slot] + self._spans[slot][0], slot) for slot in self._slots]):
            outputs = [earlier for earlier in outputs if earlier[0] > start]
            if slot in self._outputs:
                inputs = [earlier for earlier in inputs if earlier[0] > start]
                yield from [self._pair(slot, other) for _, other in inputs + outputs]
            else:
                yield from [self._pair(other, slot) for _, other in outputs]
            (outputs if slot in self._outputs else inputs).append((addresses[slot] + self._spans[slot][1], slot))

    def _clear(self, slot: int, other: int, distance: int) -> Aliases:
        """The exact test, for two arrays whose spans meet."""
        output = self._outputs[slot]
        is_in_place = distance == 0 and any(
            view.slot == other and view.dtype is output.view.dtype and placement(view) == placement(output.view)
            for view in output.in_place
        )
        if not is_in_place and _meet(self._stand_in(slot, 0), self._stand_in(other, distance)):
            raise OverlapError(
                f"{self._names[slot]} overlaps {self._names[other]}; an output must share no memory with another "
                "array, unless it is the very view that the operation reads"
            )
        if len(self._cleared) >= REMEMBERED_PAIRS:
            self._cleared.clear()
        aliases = self._cleared[slot, other, distance] = frozenset([(slot, other)]) if is_in_place else APART
        return aliases

    def _stand_in(self, slot: int, address: int) -> Any:
        view, (start, stop) = self._views[slot], self._spans[slot]
        if view.strides is None or view.dtype.bits < 8 or (start, stop) != view.span():  # an lw.Tensor, so dense
            return _stand_in(address + start, 1, (stop - start,), (1,))
        return _stand_in(address, view.dtype.bytes, view.shape, view.strides)


def _stand_in(address: int, itemsize: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """A NumPy array over memory that is never touched, for NumPy to solve the overlap equation."""
    return array_at(_ORIGIN + address, np.dtype((np.void, itemsize)), shape, strides)


def _meet(first: Any, second: Any) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=MAX_WORK))  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _meets_itself(view: View) -> bool:
    if view.strides is None:
        return False
    reach = 0
    for stride, extent in sorted(zip(map(abs, view.strides), view.shape)):
        if extent > 1 and stride <= reach:
            break
        reach += stride * (extent - 1)
    else:
        return False
    # Two indices first differ on some axis, and moving both alike keeps their distance.
    whole = _stand_in(0, 1, view.shape, view.strides)
    return any(_meet(whole[(0,) * axis][:1], whole[(0,) * axis][1:]) for axis in range(whole.ndim))
