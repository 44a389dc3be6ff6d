"""The versions of what is pickled and exported.

A pickle is a call of `lanewise.unpickle` with a version, a kind and plain fields, so it names nothing that may move.
To change a kind's fields, raise `VERSION`, and keep reading the earlier ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from lanewise.core.errors import ArgumentError

VERSION = 1

Builder = TypeVar("Builder", bound=Callable[..., Any])
_builders: dict[str, Callable[..., Any]] = {}


def restores(kind: str) -> Callable[[Builder], Builder]:
    """Registers the function from a kind's fields to its object.

    It must check them, and call none of them: `torch.load` lets a file that nobody trusts reach it.
    """
    return lambda builder: _builders.setdefault(kind, builder)  # type: ignore[return-value]


def reduced(kind: str, *fields: Any) -> tuple[Any, ...]:
    """What a `__reduce__` returns."""
    return unpickle, (VERSION, kind, *fields)


def check_version(version: object, what: str) -> None:
    if type(version) is not int or version < 1:
        raise ArgumentError(f"{what} is damaged: its format version is {version!r:.40}")
    if version > VERSION:
        raise ArgumentError(
            f"{what} has format version {version}, but this Lanewise reads versions up to {VERSION}; upgrade Lanewise"
        )


def unpickle(version: int, kind: str, *fields: Any) -> Any:
    """What a pickle of one of Lanewise's objects calls. An unpickler with a list of allowed names needs only this."""
    check_version(version, f"the stored {kind!s:.40}")
    if kind not in _builders:
        raise ArgumentError(f"the stored {kind!s:.40} is no kind of object that this Lanewise knows; upgrade Lanewise")
    return _builders[kind](*fields)


unpickle.__module__ = "lanewise"
