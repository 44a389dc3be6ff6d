"""Concat and split on a CPU."""

from lanewise.kernels.concat.cpu.planner import plan_join, plan_part

__all__ = ["plan_join", "plan_part"]
