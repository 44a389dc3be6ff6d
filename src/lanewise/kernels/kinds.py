"""Each family of kernels has a module for each kind of device."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import Literal

from lanewise.core.traits import Traits


def kernels_for(family: Literal["map", "sort"], traits: Traits) -> ModuleType:
    """A process that uses one kind of device never imports the other's kernels."""
    return import_module(f"lanewise.kernels.{family}.{traits.kind}")
