"""Concat and split on a CPU."""
