"""How the function inside a fused function is found again after pickling."""

from __future__ import annotations

import sys
from functools import reduce
from types import FunctionType
from typing import Any

_SUFFIX = ".__wrapped__"


def findable(fused: Any) -> Any:
    """The function that was fused, under a name by which pickle finds it.

    As a decorator, `lw.fuse` takes the function's name for its result. A copy that shares the function's globals and
    closure is then known as `name.__wrapped__`. pickle stores that name, and cloudpickle chooses as for any function.
    """
    function = fused.__wrapped__
    if isinstance(function, FunctionType) and _named(function.__module__, function.__qualname__) is fused:
        copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
        for attribute in ("__module__", "__name__", "__doc__", "__kwdefaults__", "__dict__"):
            setattr(copy, attribute, getattr(function, attribute))
        copy.__qualname__ = function.__qualname__ + _SUFFIX
        fused.__wrapped__ = copy
    return fused.__wrapped__


def owner_of(function: Any) -> Any:
    """The fused function through whose name pickle has found this function, or None."""
    if not isinstance(function, FunctionType):
        return None
    owner = _named(function.__module__, function.__qualname__.removesuffix(_SUFFIX))
    return owner if hasattr(owner, "_unbind") and owner.__wrapped__ is function else None


def _named(module: str, name: str) -> Any:
    return reduce(lambda holder, part: getattr(holder, part, None), name.split("."), sys.modules.get(module))
