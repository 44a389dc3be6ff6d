"""Calls made inside a fused function, while it is traced."""

from __future__ import annotations

from typing import Any

from lanewise.core.errors import ArgumentError, ArrayError


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Another fused function becomes part of the formula."""
    if not hasattr(function, "_unbind"):
        raise ArrayError(f"lw.{function.__name__} works on arrays; inside a fused function, use operators and lw.math")
    formula, args, keywords = function._unbind(args, kwargs)
    if keywords:
        raise ArgumentError(f"inside a fused function, another makes no array, so it takes no {next(iter(keywords))}=")
    results = formula(*args)
    return results if formula.returns_tuple else results[0]
