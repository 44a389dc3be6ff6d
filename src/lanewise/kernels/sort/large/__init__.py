"""Rows that many groups of a GPU share: radix sorts, bytes by counting, and top-k by selection."""
