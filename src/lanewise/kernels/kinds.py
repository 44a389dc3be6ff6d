"""Each family of kernels has a module for each kind of device."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Literal

from lanewise.core.traits import Traits

_imported = cache(import_module)  # which takes 4 us to find a module again


def kernels_for(family: Literal["copy", "concat", "sort"], traits: Traits) -> ModuleType:
    """A process that uses one kind of device never imports the other's kernels."""
    return _imported(f"lanewise.kernels.{family}.{traits.kind}")
