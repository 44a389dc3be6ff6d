"""Rows that many groups of a GPU share: radix sorts, top-k by selection, and grouping."""
