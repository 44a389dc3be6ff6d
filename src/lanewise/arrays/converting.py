"""Turns what kernels cannot read where it lies into an array that they can. All else is left as it is."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from lanewise.arrays import numpy_arrays
from lanewise.arrays.reading import READERS, Bundle, is_from, library_named, read_array_like
from lanewise.core.errors import ArrayError

Adopter = Callable[[Any], Any]  # from a NumPy array to an array of the library that a call needs


def readable(operand: Any, adopt: Adopter | None = None) -> Any:
    """`adopt` is given the arrays that are made of what belongs to no library, such as a list."""
    if operand is None or isinstance(operand, str):  # such as a post-op's name
        return operand
    if isinstance(operand, Bundle):
        return operand._with_arrays(lambda part: readable(part, adopt))
    if READERS[type(operand)] is read_array_like:
        array = readable(_as_array(operand))
        return adopt(array) if adopt else array
    convert = _converter(type(operand))  # type: ignore[arg-type]
    return convert(operand) if convert else operand


def _as_array(value: Any) -> Any:
    kind = type(value).__name__
    try:
        array = np.asanyarray(value)  # not `asarray`, which would drop the mask or the unit of what `__array__` gives
    except (TypeError, ValueError, RuntimeError, OverflowError, MemoryError) as error:
        raise ArrayError(f"NumPy cannot make an array of this {kind}: {error!s:.300}") from None
    if array.dtype.hasobject:
        raise ArrayError(f"expected a real number or an array, but NumPy finds no numbers in this {kind}")
    return array


@lru_cache(maxsize=256)
def _converter(kind: type) -> Callable[[Any], Any] | None:
    if issubclass(kind, np.ndarray):
        return numpy_arrays.LIBRARY.readable
    if is_from(kind, "torch", "Tensor"):
        return library_named("torch").readable  # type: ignore[no-any-return]
    if is_from(kind, "dask.array", "Array"):
        return lambda array: array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    return None
