"""What a planner hands to a device: launches in order, with arguments that do not name an address yet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.ir.program import Kernel


class Spec(Protocol):
    """All that shapes a kernel's code, as a frozen value whose `repr` is complete: it is the cache key."""

    def __hash__(self) -> int: ...

    def build(self, traits: Traits) -> Kernel: ...


class Address(NamedTuple):
    """The address that a call gives in `slot` (or the scratch's, in slot SCRATCH), plus `offset` bytes."""

    slot: int
    offset: int = 0

    @staticmethod
    def of(view: View, index: int | None = None) -> Address:
        """Of the element so far from the slot's address; by default, of the one whose digits are all 0."""
        return Address(view.slot, (view.offset if index is None else index) * view.dtype.bits // 8)


class Number(NamedTuple):
    """The number that a call gives at `position`: a scale, an alpha. It may differ from call to call."""

    position: int


Entry: TypeAlias = int | float | Address | Number


class Launch(NamedTuple):
    spec: Spec
    blocks: int  # 1 to MAX_BLOCKS
    # For each parameter's name, its entries. Missing entries at the end are zeros (pointers: not to be used), integers
    # wrap into the parameter's type, and names that the kernel never declared are ignored.
    arguments: Mapping[str, Sequence[Entry]]
    shared_bytes: int = 0  # behind `dynamic_shared_memory`
    work: int = 0  # about how many bytes a copy would move in the same time; a CPU starts threads only if they pay
    detail: object = ""  # its `str` tells a user what was chosen; built only when a plan is printed


class Schedule(NamedTuple):
    """Each launch sees all that earlier ones wrote. Scratch holds junk at first."""

    launches: tuple[Launch, ...] = ()
    scratch_bytes: int = 0

    def then(self, other: Schedule) -> Schedule:
        """This schedule and then the other, with one scratch for both."""
        return Schedule(self.launches + other.launches, max(self.scratch_bytes, other.scratch_bytes))
