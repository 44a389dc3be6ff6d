"""Calls into C libraries whose functions give a status, and make objects through a pointer."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any


class Library:
    def __init__(self, file_name: str, prefix: str) -> None:
        self.symbols, self._prefix = ctypes.CDLL(file_name), prefix

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.symbols[self._prefix + name](*arguments):
            raise RuntimeError(f"{self._prefix}{name} gave status {status}")

    def create(self, name: str, *arguments: Any, position: int = 0) -> ctypes.c_void_p:
        """The object that a function writes through its argument at `position`. It is never freed."""
        made = ctypes.c_void_p()
        self.call(name, *arguments[:position], ctypes.byref(made), *arguments[position:])
        return made


def c_array(kind: Any, entries: Sequence[Any]) -> Any:
    return (kind * len(entries))(*entries)
