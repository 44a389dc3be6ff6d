"""Sorts of ragged segments on a GPU."""
