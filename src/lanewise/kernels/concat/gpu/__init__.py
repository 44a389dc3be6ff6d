"""Concat and split on a GPU: `staged` for dense pieces, `direct` for any others, `subgroups` for Intel's GPUs."""
