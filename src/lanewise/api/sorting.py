"""Sorting, top-k and grouping, all in NumPy's order: every NaN or NaT is largest, and -0.0 equals 0.0."""

from __future__ import annotations

from typing import Any

from lanewise.api.dispatch import operation
from lanewise.arrays.reading import Entries
from lanewise.core.checks import flag, integer
from lanewise.ops import sorting
from lanewise.ops.job import Call


class _Default(str):
    """A type that the caller did not name, and so yields to the type of `out`."""


INT64: Any = _Default("int64")


def named_type(index_dtype: object) -> Any:
    return None if index_dtype is INT64 else index_dtype


def _axis(axis: int | None) -> int | None:
    return axis if axis is None else integer(axis, "axis")


def _are_arrays(values: Any) -> bool:
    """Whether a list or a tuple holds arrays, and so does not stand for one itself."""
    return isinstance(values, (list, tuple)) and any([len(getattr(entry, "shape", ())) for entry in values[:1]])


@operation
def sort(x: Any, axis: int | None = -1, *, descending: bool = False, offsets: Any = None, out: Any = None) -> Call:
    """The elements of `x` in order along an axis.

    Values keep their bits. Equal values (the two zeros, NaNs) come in any order among themselves.

    Args:
        x: An array of bool, of real numbers of 8 to 64 bits, or of NumPy's datetime64 or timedelta64.
        axis: The axis to sort along, or None to sort all elements as one row.
        descending: Put the largest first, and so NaNs before all else.
        offsets: For a 1-D `x`, n + 1 non-decreasing int32 or int64 positions that cut it into n segments, each of
            which is sorted alone. Elements outside every segment stay where they are.
        out: Where to write. `out=x` sorts in place.
    """
    return sorting.sort(_axis(axis), flag(descending, "descending"), x, offsets, out)


@operation
def argsort(
    x: Any,
    axis: int | None = -1,
    *,
    descending: bool = False,
    offsets: Any = None,
    index_dtype: Any = INT64,
    out: Any = None,
) -> Call:
    """The indices that sort `x` along an axis. The order is stable, when descending too.

    Takes the arguments of `sort`. With `offsets`, indices count from the array's start. `index_dtype` is any integer
    type that holds the axis's last index.
    """
    return sorting.argsort(_axis(axis), flag(descending, "descending"), named_type(index_dtype), x, offsets, out)


@operation
def sort_with_indices(
    x: Any,
    axis: int | None = -1,
    *,
    descending: bool = False,
    offsets: Any = None,
    index_dtype: Any = INT64,
    out: Any = None,
) -> Call:
    """The named tuple `(values, indices)`: the sorted elements, and what `argsort` gives. `out` is a pair."""
    return sorting.sort_with_indices(
        _axis(axis), flag(descending, "descending"), named_type(index_dtype), x, offsets, out
    )


@operation
def sort_pairs(
    keys: Any, values: Any, axis: int | None = -1, *, descending: bool = False, offsets: Any = None, out: Any = None
) -> Call:
    """`(keys, values)`, both in the stable order of `keys`.

    Takes the arguments of `sort`. `values` has the shape of `keys` and any type of a fixed size. It may be a
    tuple or a list of such arrays, which come back as a tuple. `out` is a pair, and `out=(keys, values)` sorts in
    place.
    """
    if _are_arrays(values):
        values = Entries(values)
        if isinstance(out, (list, tuple)) and len(out) == 2 and isinstance(out[1], (list, tuple)):
            out = out[0], Entries(out[1])
    return sorting.sort_pairs(_axis(axis), flag(descending, "descending"), keys, values, offsets, out)


@operation
def topk(
    x: Any,
    k: int,
    axis: int | None = -1,
    *,
    largest: bool = True,
    sorted: bool = True,
    lengths: Any = None,
    index_dtype: Any = INT64,
    out: Any = None,
) -> Call:
    """The named tuple `(values, indices)` of the `k` largest along an axis. Of equal elements the lower index wins.

    Args:
        x: An array of bool, of real numbers of 8 to 64 bits, or of NumPy's datetime64 or timedelta64.
        k: From 0 to the axis's length.
        axis: The axis to choose along, or None to choose among all elements, counted in row-major order.
        largest: If false, choose the smallest.
        sorted: If false, the chosen elements may come in any order.
        lengths: int32 or int64, of the shape of `x` without `axis`: how many elements of each row count. Slots that a
            short row cannot fill come last, with index -1 and the worst value (an infinity, else the type's extreme).
        index_dtype: Any integer type that holds the axis's last index.
        out: A pair of arrays to write to.
    """
    return sorting.topk(
        integer(k, "k"),
        _axis(axis),
        flag(largest, "largest"),
        flag(sorted, "sorted"),
        named_type(index_dtype),
        x,
        lengths,
        out,
    )


@operation
def sort_and_group(keys: Any, *, shift: int = 0, num_groups: int | None = None, indices: bool = True) -> Call:
    """`(sorted keys, indices or None, offsets)`, where a group is a run of equal `key >> shift`.

    Args:
        keys: A 1-D array of integers.
        shift: How many low bits of a key do not tell groups apart. They are still sorted.
        num_groups: With E, the int64 offsets have E + 1 entries and group g is `offsets[g]:offsets[g + 1]`, even if it
            is empty; keys of other groups lie before the first offset or after the last. Without, the offsets are each
            run's start and then the number of keys, and the call waits for the device to learn how many runs there are.
        indices: Whether to give the stable int64 indices of the sort.
    """
    count = None if num_groups is None else integer(num_groups, "num_groups")
    return sorting.sort_and_group(integer(shift, "shift"), count, flag(indices, "indices"), keys)


@operation
def place_in_groups(keys: Any, num_groups: int, *, align: int = 1) -> Call:
    """`(sources, offsets, places)`, all int32: a counting sort of small integers, with room for padding.

    The keys that equal g take places in row-major order from `offsets[g]` on, which is a multiple of `align`.

    Args:
        keys: Integers, with at least one axis. `places` has their shape, and -1 where a key names no group.
        num_groups: Up to 2^16. There is one more offset, which is where the last group's padding ends.
        align: `sources` is long enough for any padding. It has for each place the index of its key along the first
            axis, or -1, and so suits `lw.take(x, sources, masked=True)`.
    """
    return sorting.place_in_groups(integer(num_groups, "num_groups"), integer(align, "align"), keys)
