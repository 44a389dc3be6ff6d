"""What the operations ask of the map family."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from lanewise.core.dtypes import DType
from lanewise.core.view import View
from lanewise.ir import Value


class Computation(Protocol):
    """A formula with its types: all that a kernel needs to know of it. Frozen and hashable, with a complete `repr`."""

    @property
    def number_types(self) -> tuple[DType, ...]:
        """The register type in which each number is passed."""

    @property
    def cost(self) -> int:
        """Roughly how many instructions an element takes; 0 for a pure move."""

    def __hash__(self) -> int: ...

    def apply(self, inputs: Sequence[Value], numbers: Sequence[Value]) -> list[Value]:
        """The raw bits (`DType.raw`) of each output, from those of each input.

        An input that is the same for a whole vector has width 1, as numbers have, and so may an output. 4-bit elements
        come and go in the low half of a `u8` whose high half is 0.
        """


class Problem(NamedTuple):
    """For every index, the outputs there are the computation of the inputs there; an output's padding is zeros.

    All views have one shape (see `View.spread`), and elements of 64 bits at most. An output may be the very view that
    an input is, and overlaps nothing otherwise.
    """

    computation: Computation
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    numbers: tuple[int, ...] = ()  # for each of the computation's numbers, its position among the call's
    among: int = 0  # the elements of all the problems that share a launch with this one, if there are others
