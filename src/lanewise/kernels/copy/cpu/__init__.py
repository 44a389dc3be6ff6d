"""The map family on a CPU."""

from lanewise.kernels.copy.cpu.join_planner import plan_join, plan_part
from lanewise.kernels.copy.cpu.planner import plan_launches

__all__ = ["plan_join", "plan_launches", "plan_part"]
