"""Sorting and merging networks, as data.

A network is a sequence of comparators `(low, high)`, each of which leaves the lesser item in place `low`. Always
`low < high`, so places that hold the greatest item at the end of a list never change, and a network for fewer items is
the next power of two's without the comparators that reach past the end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TypeAlias, TypeVar

from lanewise.core.integers import ceil_power_of_two

Network: TypeAlias = tuple[tuple[int, int], ...]
Item = TypeVar("Item")

# Green's network sorts 16 items with 60 comparators, where Batcher's takes 63. These follow a hypercube's 32.
_GREEN_TAIL = (
    *((5, 10), (6, 9), (3, 12), (13, 14), (7, 11), (1, 2), (4, 8), (1, 4), (7, 13), (2, 8), (11, 14), (2, 4), (5, 6)),
    *((9, 10), (11, 13), (3, 8), (7, 12), (6, 8), (10, 12), (3, 5), (7, 9), (3, 4), (5, 6), (7, 8), (9, 10), (11, 12)),
    *((6, 7), (8, 9)),
)
# The shortest for any rotation of five items that fall and then rise, by exhaustive search. A sorter takes 9.
_CYCLIC_FIVE = (0, 1), (0, 2), (0, 3), (0, 4), (1, 3), (2, 4), (1, 2), (3, 4)


def apply(network: Network, items: Sequence[Item], order: Callable[[Item, Item], tuple[Item, Item]]) -> list[Item]:
    """Run a network, where `order` gives the lesser and the greater of two items."""
    result = list(items)
    for low, high in network:
        result[low], result[high] = order(result[low], result[high])
    return result


@cache
def sorter(size: int) -> Network:
    """Sorts any list."""
    if size <= 1:
        return ()
    half = ceil_power_of_two(size) // 2
    # Just past a power of two, a more even split is shorter: 40 items take 277 comparators as 16 and 24, not 289.
    splits = (half, half // 2) if half > 8 else (half,)
    merged = min((sorter(n) + _shifted(sorter(size - n), n) + merger(n, size - n) for n in splits), key=len)
    if half != 8:
        return merged
    hypercube = tuple((place, place + step) for step in (1, 2, 4, 8) for place in range(16) if not place & step)
    return min(merged, _within(hypercube + _GREEN_TAIL, size), key=len)


@cache
def merger(left: int, right: int) -> Network:
    """Sorts a sorted list of `left` items followed by one of `right`: Batcher's odd-even merge."""
    half = ceil_power_of_two(max(left, right))
    pairs = [(place, place + half) for place in range(half)]
    for step in _halvings(half):
        pairs += [(place, place + step) for place in range(2 * half - step) if place & step]
    # The left list is taken to begin with least items, which never move either.
    return _within(_shifted(pairs, left - half), left + right)


@cache
def bitonic_merger(size: int) -> Network:
    """Sorts a list that falls and then rises; if its size is a power of two, any rotation of such a list too."""
    full = ceil_power_of_two(size)
    return _within(
        ((place, place + step) for step in _halvings(full) for place in range(full) if not place & step), size
    )


@cache
def cyclic_merger(size: int) -> Network:
    """Sorts any rotation of a list that falls and then rises, of any size."""
    if size % 2:
        return _CYCLIC_FIVE if size == 5 else sorter(size)
    half = size // 2
    rest = cyclic_merger(half)
    return tuple((place, place + half) for place in range(half)) + rest + _shifted(rest, half)


@cache
def flip_merger(left: int, right: int) -> Network:
    """HotSort's merge of two sorted lists: each item meets its mirror image, and then each list is merged alone.

    `left` is a power of two, and `right` no greater. Unlike `merger`, it also serves as the first levels of a longer
    bitonic merge, on items that lie a stride apart.
    """
    flip = tuple((left - 1 - place, left + place) for place in range(right))
    return _within(flip + bitonic_merger(left) + _shifted(bitonic_merger(left), left), left + right)


def _halvings(size: int) -> list[int]:
    return [size >> level for level in range(1, size.bit_length())]


def _shifted(pairs: Iterable[tuple[int, int]], distance: int) -> Network:
    return tuple((low + distance, high + distance) for low, high in pairs)


def _within(pairs: Iterable[tuple[int, int]], size: int) -> Network:
    return tuple((low, high) for low, high in pairs if low >= 0 and high < size)
