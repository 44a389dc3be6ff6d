"""Devices: each prints the IR, compiles it and launches it."""
