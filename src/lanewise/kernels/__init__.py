"""Algorithms, as Python that builds IR. Planning is pure: a problem and traits in, a schedule out."""
