"""Checks of shapes that broadcasting alone would let pass."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

import lanewise as lw


def shape_of(array: Any, name: str, axes: str = "") -> tuple[int, ...]:
    """`axes` has a letter for each axis that the array must have, if their number is fixed."""
    if not hasattr(array, "shape"):
        raise lw.ArrayError(f"{name} must be an array, not {type(array).__name__}")
    if axes and isinstance(array, lw.Tensor):
        raise lw.ArrayError(f"{name} must be an ordinary array, not an lw.Tensor")
    if axes and len(array.shape) != len(axes):
        raise lw.ShapeError(f"{name} has shape {tuple(array.shape)}, but must have the axes ({', '.join(axes)})")
    return tuple(array.shape)


def check_shape(array: Any, name: str, wanted: tuple[int, ...], reason: str) -> None:
    if array is not None and shape_of(array, name) != wanted:
        raise lw.ShapeError(f"{name} has shape {tuple(array.shape)}, but must have {wanted}: {reason}")


def check_count(value: Any, name: str, most: int) -> None:
    if type(value) is not int and not isinstance(value, np.integer):
        raise lw.ArrayError(f"{name} must be an integer, not {type(value).__name__}")
    if not 1 <= int(value) <= most:
        error = lw.LimitError if value > most else lw.ArgumentError
        raise error(f"{name} is {value}, but must be from 1 to {most}")


def check_floats(array: Any, name: str) -> None:
    if "int" in str(array.dtype) or "bool" in str(array.dtype):
        raise lw.DTypeError(f"{name} must hold floats, not {array.dtype}")


def check_integers(array: Any, name: str, what: str) -> None:
    if "int" not in str(array.dtype):
        raise lw.DTypeError(f"{name} must hold integer {what}, not {array.dtype}")


def on_host(array: Any) -> np.ndarray[Any, Any] | None:
    """Its values, if looking at them costs no wait."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(array, torch.Tensor):
        is_readable = not torch.compiler.is_compiling() and type(array) is torch.Tensor and array.is_cpu
        if is_readable and not array.is_floating_point():  # under torch.func, a tensor's own way to NumPy is closed
            return np.from_dlpack(torch.func.debug_unwrap(array))
    elif jax and isinstance(array, jax.Array):
        is_readable = not isinstance(array, jax.core.Tracer) and array.__dlpack_device__()[0] == 1
    else:
        is_readable = isinstance(array, (np.ndarray, np.generic))
    return np.asarray(array) if is_readable else None
