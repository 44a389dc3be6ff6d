"""Maps on a GPU. `kernel` says how they run; `tiling` picks a tile by the costs in `shape`; `plan` derives the rest."""

from lanewise.kernels.copy.gpu.merging import merge_launches
from lanewise.kernels.copy.gpu.plan import plan_launches

__all__ = ["merge_launches", "plan_launches"]
