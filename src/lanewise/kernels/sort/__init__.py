"""Sorts, top-k and grouping. `planner` finds the rows, and `gpu` or `cpu` chooses the algorithm."""
