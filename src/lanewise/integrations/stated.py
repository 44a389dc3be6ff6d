"""A call with its arrays set aside. It is a value, so it can be hashed, changed, and made on other arrays."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lanewise.arrays.reading import Bundle, Entries, Static
from lanewise.arrays.tensor import Geometry, Tensor
from lanewise.integrations.namespace import Array
from lanewise.ops.job import Call, Operation
from lanewise.runtime.operands import Path


@dataclass(frozen=True)
class Slot:
    """Stands for an array, or with a geometry, for an lw.Tensor over one."""

    position: int
    geometry: Geometry | None = None


@dataclass(frozen=True)
class Number:
    value: Any = field(compare=False)
    text: str  # tells apart numbers that are equal, as the two zeros are


class Stated(NamedTuple):
    """Its operands are tuples, slots, numbers, Static values and None. Slots count as those of its problem do."""

    operation: Operation
    options: tuple[Hashable, ...]
    operands: tuple[Any, ...]

    @classmethod
    def of(cls, call: Call) -> tuple[Stated, list[Array]]:
        arrays: list[Array] = []

        def frozen(operand: Any) -> Any:
            if operand is None or isinstance(operand, Static):
                return operand
            if isinstance(operand, (list, tuple, Bundle)) and not isinstance(operand, Tensor):
                return tuple(map(frozen, operand._parts if isinstance(operand, Bundle) else operand))
            if not hasattr(operand, "shape") or isinstance(operand, np.generic):
                return Number(operand, repr(operand))
            arrays.append(operand.buffer if isinstance(operand, Tensor) else operand)
            return Slot(len(arrays) - 1, operand._geometry if isinstance(operand, Tensor) else None)

        operation, options, operands = call
        return cls(operation, options, frozen(operands)), arrays

    def on(self, arrays: Sequence[Array]) -> Call:
        def thawed(operand: Any) -> Any:
            if isinstance(operand, Slot):
                array = arrays[operand.position]
                return Tensor._over(array, operand.geometry) if operand.geometry else array
            if isinstance(operand, Number):
                return operand.value
            return Entries(map(thawed, operand)) if type(operand) is tuple else operand

        return self.operation, self.options, tuple(map(thawed, self.operands))

    @property
    def named_options(self) -> dict[str, Any]:
        return dict(zip(self.operation.__code__.co_varnames[1:], self.options))

    def with_options(self, **changed: Hashable) -> Stated:
        return self._replace(options=tuple([changed.get(name, own) for name, own in self.named_options.items()]))

    def with_operand(self, path: Path, operand: Any) -> Stated:
        def replaced(parts: tuple[Any, ...], at: int, *rest: int) -> tuple[Any, ...]:
            return *parts[:at], replaced(parts[at], *rest) if rest else operand, *parts[at + 1 :]

        return self._replace(operands=replaced(self.operands, *path))
