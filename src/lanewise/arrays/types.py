"""From the ways in which users and frameworks name an element type to ours, and back to NumPy's."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from lanewise.arrays.library import NATIVE_OF_OPAQUE, Unreadable, opaque
from lanewise.core.dtypes import ELEMENT_TYPES, UNPACKED, DType, named
from lanewise.core.errors import DTypeError
from lanewise.core.stored import reduced, restores

BY_LONG_NAME = {dtype.long_name: dtype for dtype in ELEMENT_TYPES}


def element_type(given: object) -> DType:
    """The type that a `dtype=` argument names."""
    if isinstance(given, DType):
        return given
    if isinstance(given, (str, TypeName)):
        return named(str(given))
    if (type(given).__module__, type(given).__name__) == ("torch", "dtype"):
        return named(str(given).removeprefix("torch.").removesuffix("_x2"))
    try:
        native = np.dtype(given) if isinstance(given, (type, np.dtype)) else None
    except TypeError:
        native = None
    if native is None or not native.isnative or (isinstance(given, type) and _is_abstract(given, native)):
        raise DTypeError(f"{given!r:.60} is not an element type; give a name such as 'float32' or a framework's dtype")
    return named(native.name)


def _is_abstract(given: type, native: np.dtype[Any]) -> bool:
    """Before 2.3, NumPy takes `np.floating` for float64."""
    return issubclass(given, np.generic) and not issubclass(given, native.type)


@lru_cache(maxsize=256)
def from_numpy(native: np.dtype[Any]) -> DType:
    """The type of the elements of an array that has a NumPy dtype."""
    if native.hasobject or not native.itemsize:
        raise DTypeError(f"its elements ({native}) are not plain values of a fixed size")
    if not native.isnative:
        raise Unreadable(f"its bytes are swapped ({native}), so it cannot be used in place; pass a native array")
    dtype = BY_LONG_NAME.get(native.name)
    return opaque(native, native.itemsize, native.kind in "mM") if dtype is None else UNPACKED.get(dtype, dtype)


@lru_cache(maxsize=256)
def to_numpy(dtype: DType) -> np.dtype[Any]:
    if dtype in NATIVE_OF_OPAQUE:
        native = NATIVE_OF_OPAQUE[dtype]
        return native if isinstance(native, np.dtype) else np.dtype((np.void, dtype.bytes))
    if hasattr(np, dtype.long_name):
        return np.dtype(dtype.long_name)
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, dtype.long_name)
    return np.dtype(scalar)


@restores("type name")
class TypeName:
    """Prints as a type's short name, and equals its long name and the frameworks' dtypes too.

    It is no string, since NumPy counts bytes and would take "u8" for uint64.
    """

    __slots__ = ("_type",)

    def __init__(self, dtype: DType) -> None:
        self._type = dtype

    def __str__(self) -> str:
        return self._type.name

    def __repr__(self) -> str:
        return repr(self._type.name)

    def __reduce__(self) -> tuple[object, ...]:
        return reduced("type name", self._type)

    def __hash__(self) -> int:
        return hash(self._type.name)

    def __eq__(self, other: object) -> bool:
        try:
            return element_type(other) is self._type
        except DTypeError:
            return False

    @property
    def dtype(self) -> np.dtype[Any]:
        """What NumPy takes this for."""
        return to_numpy(self._type)
