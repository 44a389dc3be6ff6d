"""Turns what kernels cannot read where it lies into an array that they can. All else is left as it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from lanewise.arrays import numpy_arrays
from lanewise.arrays.reading import READERS, Bundle, Entries, framework_of, is_from, read_array_like
from lanewise.arrays.tensor import Tensor
from lanewise.core.errors import ArrayError


def readable(operand: Any, like: Any = None) -> Any:
    """What belongs to no library, such as a list, joins the library and the device of the array `like`."""
    if operand is None or isinstance(operand, str):  # such as a post-op's name
        return operand
    if isinstance(operand, Bundle):
        return operand._with_arrays(lambda part: readable(part, like))
    if isinstance(operand, Entries):
        return Entries([readable(entry, like) for entry in operand])
    kind: type = type(operand)
    if READERS[kind] is not read_array_like:
        return _converter(kind)(operand)
    array = readable(_as_array(operand))
    return array if like is None else framework_of(type(like)).adopt(array, like)


def framework_arrays(operands: Sequence[Any]) -> Iterator[Any]:
    """Those of the operands' arrays whose library has devices."""
    for operand in operands:
        if isinstance(operand, Bundle):
            yield from framework_arrays(operand._parts)
        elif isinstance(operand, Entries):
            yield from framework_arrays(operand)
        elif framework_of(type(array := operand.buffer if isinstance(operand, Tensor) else operand)):
            yield array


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
def _converter(kind: type) -> Callable[[Any], Any]:
    if issubclass(kind, np.ndarray):
        return numpy_arrays.LIBRARY.readable
    if library := framework_of(kind):
        return library.readable  # type: ignore[no-any-return]
    if is_from(kind, "dask.array", "Array"):
        return lambda array: array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    return lambda operand: operand
