"""Names for the public and the fused functions, for graphs that can hold a string but not a function."""

from __future__ import annotations

import itertools
from typing import Any
from weakref import WeakValueDictionary

_functions: WeakValueDictionary[str, Any] = WeakValueDictionary()
_numbers = itertools.count()


def register(function: Any) -> str:
    key = f"{function.__name__}#{next(_numbers)}"
    _functions[key] = function
    return key


def function_for(key: str) -> Any:
    return _functions[key]
