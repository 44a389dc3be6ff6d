"""Medians and quantiles, by selection."""
