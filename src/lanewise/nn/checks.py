"""Checks of shapes that broadcasting alone would let pass."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import lanewise as lw


def shape_of(array: Any, name: str, axes: str = "") -> tuple[int, ...]:
    """`axes` has a letter for each axis that the array must have, if their number is fixed."""
    if not hasattr(array, "shape"):
        raise lw.ArrayError(f"{name} must be an array, not {type(array).__name__}")
    if axes and len(array.shape) != len(axes):
        raise lw.ShapeError(f"{name} has shape {tuple(array.shape)}, but must have the axes ({', '.join(axes)})")
    return tuple(array.shape)


def check_shape(array: Any, name: str, wanted: tuple[int, ...], reason: str) -> None:
    if array is not None and shape_of(array, name) != wanted:
        raise lw.ShapeError(f"{name} has shape {tuple(array.shape)}, but must have {wanted}: {reason}")


def check_count(value: Any, name: str, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise lw.ArrayError(f"{name} must be an integer, not {type(value).__name__}")
    if not 1 <= int(value) <= most:
        raise lw.ArgumentError(f"{name} is {value}, but must be from 1 to {most}")
