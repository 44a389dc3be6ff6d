"""Indexed writes that combine with what the target holds: `put(reduce=)`, and so the gradient of an indexed read."""
