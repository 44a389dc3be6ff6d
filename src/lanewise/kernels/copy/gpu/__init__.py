"""Maps on a GPU. `kernel` says how they run; `tiling` picks a tile by the costs in `shape`; `plan` derives the rest."""
