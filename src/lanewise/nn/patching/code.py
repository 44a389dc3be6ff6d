"""A test that a function of transformers is the one that a replacement was written for."""

from __future__ import annotations

from functools import cache
from types import FunctionType
from typing import Any

# transformers decorates with `torch.no_grad`, and with the kernels package where that is installed.
_OWN = ("transformers.", "kernels.", "torch.utils._contextlib")


def uses_only(function: Any, names: str) -> bool:
    """Whether it and its decorators are transformers' own, and it uses just these globals and attributes.

    A release that adds a step uses another name, while one that rewords a comment or renames a variable does not.
    """
    while isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith(_OWN):
        if not hasattr(function, "__wrapped__"):
            return _are_same(function.__code__.co_names, names)
        function = function.__wrapped__
    return False


@cache
def _are_same(used: tuple[str, ...], names: str) -> bool:
    return set(used) == set(names.split())
