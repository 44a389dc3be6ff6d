"""Flips, rolls, pads and rearrangements, restated as copies between views."""
