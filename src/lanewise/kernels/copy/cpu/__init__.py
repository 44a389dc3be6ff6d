"""Maps on a CPU. `kernel` says how they run."""

from lanewise.kernels.copy.cpu.planner import plan_launches

__all__ = ["plan_launches"]
