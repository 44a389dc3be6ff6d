"""The sort family on a GPU."""

from lanewise.kernels.sort.gpu.planner import plan_grouping, plan_sort, plan_topk

__all__ = ["plan_grouping", "plan_sort", "plan_topk"]
