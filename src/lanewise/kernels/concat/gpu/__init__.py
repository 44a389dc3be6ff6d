"""Concat and split on a GPU: `staged` for dense pieces, `direct` for any others, `subgroups` for Intel's GPUs."""

from lanewise.kernels.concat.gpu.planner import plan_join, plan_part

__all__ = ["plan_join", "plan_part"]
