"""The map family on a CPU."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.ir import Launch
from lanewise.kernels.map.cpu.planner import plan_launches
from lanewise.kernels.map.problem import Problem

__all__ = ["plan_join", "plan_launches", "plan_part"]


def plan_join(pieces: Sequence[Problem], whole: View, axis: int, traits: Traits) -> list[Launch] | None:
    return None


def plan_part(pieces: Sequence[Problem], whole: View, axis: int, traits: Traits) -> list[Launch] | None:
    return None
