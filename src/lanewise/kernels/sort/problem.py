"""What the operations ask of the sort family.

Every problem is a set of *rows* of one length, and every operand is a `Strip`: where its rows lie. Row number `r` is a
mixed-radix number over `Rows.extents`, lowest digit first, and element `i` of that row is at

    strip.address + (i * strip.step + sum(digit * stride for digit, stride in zip(digits of r, strip.strides))) elements

The planner has dealt with all that is awkward, so a kernel may rely on this:

  - there is at least one row and one key, and `extents` has at most MAX_MODES entries
  - keys are of a real type of 8 to 64 bits, or bool; payloads are U8, U16, U32 or U64; indices fit their type,
    which on a GPU is S32 or S64
  - steps and strides are any integers; an input's may be zero
  - an output is either the very strip that its input is (in place), or overlaps nothing
  - at least one output is present

A `plan_*` function lays out its scratch from byte 0 of slot SCRATCH, and never meets an operand in that slot: the
planner's own temporaries have ordinary slot numbers until the schedule is finished.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from lanewise.core.dtypes import DType
from lanewise.core.view import ALIGNMENT
from lanewise.ir import Address, Entry

MAX_MODES = 3
CACHED_LENGTH = 1 << 15  # the longest row that a thread of a CPU copies to its local memory
OPERANDS = ("keys", "values", "indices", "payload", "sorted_payload")  # the strips of a `Sort`


class Strip(NamedTuple):
    """One operand's rows."""

    dtype: DType
    address: Address  # of element 0 of row 0
    step: int = 1  # elements from one to the next along a row
    strides: tuple[int, ...] = ()  # elements, one for each of `Rows.extents`
    misalignment: int = 0  # `address` modulo ALIGNMENT

    @property
    def row_alignment(self) -> int:
        """The greatest power of two, up to ALIGNMENT, that divides the address of every row's first element."""
        bits = ALIGNMENT | self.misalignment
        for stride in self.strides:
            bits |= abs(stride) * self.dtype.bytes
        return bits & -bits


def strip_arguments(name: str, strip: Strip | None) -> dict[str, Sequence[Entry]]:
    if strip is None:
        return {}
    return {name: (strip.address,), f"{name}_step": (strip.step,), f"{name}_strides": strip.strides}


class Rows(NamedTuple):
    length: int
    extents: tuple[int, ...] = ()  # fused, each at least 2, in the order of the keys' strides; none for a single row

    @property
    def count(self) -> int:  # type: ignore[override]  # shadows tuple.count, which nothing calls
        return prod(self.extents)


class Segments(NamedTuple):
    """`count` (at least 1) ragged segments of a single row: segment s is from `offsets[s]` up to `offsets[s + 1]`.

    Indices count from the row's start. Outside every segment keys and payloads are copied, and an index is its own
    position. Offsets may be out of range or out of order: any result will do then, but no stray access.
    """

    offsets: Strip  # S32 or S64
    count: int  # type: ignore[assignment]  # shadows tuple.count, which nothing calls


class Sort(NamedTuple):
    """Sort each row in NumPy's order: every NaN is largest, and the zeros are equal. Values keep their bits.

    With `indices` or a payload the order is stable, when descending too, and `values` are the keys in just that order.
    Without, equal keys come in any order. `indices` and a payload never come together.
    """

    rows: Rows
    keys: Strip
    descending: bool = False
    values: Strip | None = None
    indices: Strip | None = None
    payload: Strip | None = None
    sorted_payload: Strip | None = None  # present exactly when `payload` is
    segments: Segments | None = None

    @property
    def is_stable(self) -> bool:
        return self.indices is not None or self.payload is not None


class TopK(NamedTuple):
    """The first `k` (1 to the length) of each row's stable order. No output is in place.

    `lengths` is clamped to the row. Slots that a short row cannot fill come last, with index -1 and the worst value:
    an infinity if the type has one, else its extreme.
    """

    rows: Rows
    keys: Strip
    k: int
    values: Strip
    indices: Strip
    descending: bool = True  # the largest
    is_sorted: bool = True  # if not, the filled slots may come in any order
    lengths: Strip | None = None  # S32 or S64, one a row; its step means nothing


class Grouping(NamedTuple):
    """An ascending sort of one row of integers, and where each run of equal `key >> shift` starts.

    `sort.values` is present, and no output is in place. `offsets` is dense S64. The shift is arithmetic on signed keys,
    and less than the keys' bits. With `group_count` E, `offsets[g]` for g from 0 to E is the number of keys whose
    `key >> shift` is less than g. Without, `offsets` has room for length + 1 entries and gets each run's start and then
    the length, and `run_count` (one S64) gets the number of runs.
    """

    sort: Sort
    shift: int
    offsets: Strip
    group_count: int | None = None
    run_count: Strip | None = None


def scratch_limit(count: int, keys: DType, indices: DType | None, payload: DType | None) -> int:
    """A copy of the keys, or two of keys and indices, plus 5 % and 16 MB. Pairs count as indices of 8 bytes or more."""
    carried = indices.bytes if indices else max(payload.bytes, 8) if payload else 0
    return count * (2 * (keys.bytes + carried) if carried else keys.bytes) * 21 // 20 + 16_000_000
